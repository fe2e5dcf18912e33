"""The gradient of many texts' features, estimated from the few that carry most of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SAMPLE = 192  # The number of sampled texts. For up to twice as many, exact gradients are as cheap.


class SampledGradient(torch.autograd.Function):
    """Runs `encode(context)` and keeps no activations. The backward pass re-encodes a sample."""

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
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if not 0 < (sizes := upstream.norm(dim=-1)).sum() < torch.inf:
            return torch.zeros_like(ctx.context) * sizes.sum(), None, None
        rows, weights = draw(sizes.cpu(), SAMPLE)
        with torch.enable_grad():
            features = ctx.encoder_of(rows)(context := ctx.context.detach().requires_grad_())
        (gradient,) = torch.autograd.grad(features, context, upstream[rows] * weights.to(upstream))
        return gradient, None, None


def draw(sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sample about `count` rows in proportion to `sizes`. Return them with their weights.

    All large rows are taken. Dropping the small ones would bias the sum, since they all push their
    texts away from the images. So we sample them at even steps of their cumulative sum.
    """
    probabilities = sizes.double()
    for _ in range(8):  # Probability above 1 is redistributed to the other rows.
        probabilities = (probabilities * count / probabilities.sum()).clamp(max=1)
    taken = probabilities.cumsum(dim=0).round()
    rows = taken.diff(prepend=taken.new_zeros(1)).nonzero()[:, 0]
    return rows, 1 / probabilities[rows, None]
