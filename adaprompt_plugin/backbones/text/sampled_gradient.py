"""The gradient of many texts' features, estimated from the few that carry most of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SAMPLE = 192  # Texts. Up to twice as many, the exact gradient costs no more.


class SampledGradient(torch.autograd.Function):
    """`encode(context)` without activations. The backward pass encodes a sample of rows again."""

    @staticmethod
    def forward(
        ctx: Any,
        context: Tensor,
        encode: Callable[[Tensor], Tensor],
        encoder_of: Callable[[Tensor], Callable[[Tensor], Tensor]],
    ) -> Tensor:
        ctx.context, ctx.encoder_of = context.detach().clone(), encoder_of
        return encode(context.detach())

    @staticmethod
    def backward(ctx: Any, pulls: Tensor) -> tuple[Tensor, None, None]:
        if not 0 < (sizes := pulls.norm(dim=-1)).sum() < torch.inf:
            return torch.zeros_like(ctx.context) * sizes.sum(), None, None
        rows, weights = draw(sizes.cpu(), SAMPLE)
        with torch.enable_grad():
            features = ctx.encoder_of(rows)(context := ctx.context.detach().requires_grad_())
        (gradient,) = torch.autograd.grad(features, context, pulls[rows] * weights.to(pulls))
        return gradient, None, None


def draw(sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """About `count` rows, and how many each stands for.

    Large rows are all taken. Leaving out the small ones would bias the sum, since they all push
    their texts away from the images, so they are taken at even steps of their running total.
    """
    chances = sizes.double()
    for _ in range(8):  # What the certain rows cannot use goes to the others.
        chances = (chances * count / chances.sum()).clamp(max=1)
    taken = chances.cumsum(dim=0).round()
    rows = taken.diff(prepend=taken.new_zeros(1)).nonzero()[:, 0]
    return rows, 1 / chances[rows, None]
