"""Merging tokens in a ViT's later blocks, where many are similar and few get much attention.

After Bolya et al., "Token Merging: Your ViT but Faster" (ICLR 2023), with another choice of tokens.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..blocks import Layer
from ..onednn import linear

FEWEST = 50  # We never merge down to fewer tokens than this.
FAR = 4  # This is larger than any cosine distance.

# From tokens, their sizes, and a block's queries and keys, to fewer tokens and their sizes.
Merge = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Schedule(NamedTuple):
    """The share of the tokens that is left at some relative depths. It is linear between them."""

    depths: tuple[float, ...]
    shares: tuple[float, ...]

    def counts(self, tokens: int, blocks: int) -> dict[int, int]:
        """For each block that merges, the number of tokens that it leaves."""
        shares = np.interp((np.arange(blocks) + 0.5) / blocks, *self)
        left = [tokens, *(max(round(tokens * share), min(FEWEST, tokens)) for share in shares)]
        return {index: new for index, (old, new) in enumerate(pairwise(left)) if new < old}


# Earlier blocks still need each patch's detail: merging there harms accuracy on satellite images.
WITH_CLASS_TOKEN = Schedule((0.46, 0.7), (1, 0.35))
WITH_POOLING = Schedule((0.21, 0.54, 0.7, 0.88), (1, 0.49, 0.34, 0.25))


@torch.autocast('cpu', enabled=False)
def merge_by_class_token(
    x: Tensor, sizes: Tensor, query: Tensor, key: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Merge `x` into `count` tokens, and return their sizes too. The class token stays as is."""
    scores = (query[:, :, :1] * key).sum(dim=-1, dtype=sizes.dtype) / query.shape[-1] ** 0.5
    weights = _hedged((scores + sizes.log()[:, None]).softmax(dim=-1).mean(dim=1), sizes)
    groups = F.pad(1 + _groups(x[:, 1:], weights[:, 1:], count - 1), (1, 0))
    return _averaged(x, sizes, sizes, groups, count)


@torch.autocast('cpu', enabled=False)
def merge_by_registers(
    x: Tensor, sizes: Tensor, query: Tensor, key: Tensor, count: int, registers: int, norm: Layer
) -> tuple[Tensor, Tensor]:
    """The same for a tower without a class token. Its first `registers` tokens stay as they are.

    Their attention says which tokens matter, or the mean query's if there are none. We compare
    tokens after `norm`, as the next layer sees them.
    """
    guides = query[:, :, :registers] if registers else query.mean(dim=2, keepdim=True)
    # A float32 product's rounding may depend on the batch, and int8 would magnify the difference.
    key = key[:, :, registers:].to(torch.float64, memory_format=torch.contiguous_format)
    patches, counted = x[:, registers:], sizes[:, registers:]
    scores = guides.double() @ key.mT / key.shape[-1] ** 0.5 + counted.log()[:, None, None]
    weights = _hedged(scores.softmax(dim=-1).mean(dim=(1, 2)).float(), counted)
    groups = _groups(norm(patches), weights, count - registers)
    patches, counted = _averaged(patches, counted, weights, groups, count - registers)
    return torch.cat([x[:, :registers], patches], 1), torch.cat([sizes[:, :registers], counted], 1)


def _hedged(attention: Tensor, sizes: Tensor) -> Tensor:
    """Later blocks may attend to other patches, so we add the median attention to each patch."""
    return attention + sizes * (attention / sizes).median(dim=-1, keepdim=True).values


def _averaged(
    x: Tensor, sizes: Tensor, weights: Tensor, groups: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The weighted mean of each group's tokens, and the sum of their sizes."""

    places = (groups + count * torch.arange(len(x))[:, None]).flatten()

    def summed(values: Tensor) -> Tensor:
        total = values.new_zeros(len(x) * count, values.shape[-1])
        return total.index_add_(0, places, values.flatten(0, 1)).unflatten(0, (-1, count))

    # Averaging shortens a token, which would overweight later residuals. We restore its length.
    weights = weights[..., None]
    lengths = summed(weights * x.norm(dim=-1, keepdim=True)) / summed(weights)
    return F.normalize(summed(weights * x), dim=-1) * lengths, summed(sizes[..., None])[..., 0]


def _groups(x: Tensor, weights: Tensor, count: int) -> Tensor:
    """Assign each token to one of `count` groups.

    We keep the tokens with the largest weights, skipping near-duplicates. Every other token joins
    the most similar kept one.
    """
    distances = 1 - torch.stack([linear(unit, unit) for unit in F.normalize(x, dim=-1)])
    ranks = weights.argsort(stable=True).argsort()  # Equal tokens may have equal weights.
    apart = distances.masked_fill(ranks[:, None] <= ranks[..., None], FAR).amin(dim=-1)
    kept = (weights * apart).topk(count).indices
    groups = distances.take_along_dim(kept[:, None], dim=-1).argmin(dim=-1)
    # Among equal tokens, rounding could leave a group empty.
    return groups.scatter_(1, kept, torch.arange(count).expand_as(kept))
