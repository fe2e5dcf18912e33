"""A linear classifier that imitates the taught one, for new images and for export."""

import torch
from torch import Tensor

from ..discriminant import whitener

DEVIATION = 10.0  # The prior deviation of what the weights add to a logit.
ITERATIONS, MOST_ROWS = 30, 2048


def imitate(features: Tensor, logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that, added to `logits`, give about the probabilities of `wanted`."""
    rows = slice(None, None, 1 + (len(features) - 1) // MOST_ROWS)
    centred, logits = features[rows] - (mean := features.mean(dim=0)), logits[rows]
    whitening, target = whitener(centred), wanted[rows].softmax(dim=-1)
    whitening *= DEVIATION / ((centred @ whitening.T).norm(dim=-1).mean() + 1)
    white = centred @ whitening.T
    weight, bias = logits.new_zeros(logits.shape[1], white.shape[1]), torch.zeros_like(logits[0])

    def loss() -> Tensor:
        found = (logits + white @ weight.T + bias).log_softmax(dim=-1)
        slopes = found.exp() - target
        weight.grad, bias.grad = weight + slopes.T @ white, bias + slopes.sum(dim=0)
        return (weight.square().sum() + bias @ bias) / 2 - (target * found).sum()

    torch.optim.LBFGS(
        [weight, bias], max_iter=ITERATIONS, history_size=5, line_search_fn='strong_wolfe'
    ).step(loss)
    return weight @ whitening, bias - weight @ whitening @ mean
