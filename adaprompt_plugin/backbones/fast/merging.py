"""Merging tokens in a ViT's later blocks, where many are similar and few get much attention.

After Bolya et al., "Token Merging: Your ViT but Faster" (ICLR 2023), with another choice of tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# Merging runs between these relative depths, down to this share of the tokens. Earlier blocks still
# need each patch's detail: merging there harms accuracy on satellite images.
START, END, LAST_SHARE = 0.46, 0.7, 0.35
FEWEST = 50  # We never merge down to fewer tokens than this.
FAR = 4  # This is larger than any cosine distance.


def token_counts(tokens: int, blocks: int) -> list[int]:
    """The number of tokens left after each of a tower's blocks."""
    depths = (torch.arange(blocks) + 0.5) / blocks
    shares = 1 - (1 - LAST_SHARE) * ((depths - START) / (END - START)).clamp(0, 1)
    return (tokens * shares).round().clamp(min(FEWEST, tokens)).long().tolist()


@torch.autocast('cpu', enabled=False)
def merge_by_class_token(
    x: Tensor, sizes: Tensor, query: Tensor, key: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Merge `x` into `count` tokens, and return their sizes too. The class token stays as is."""
    weights = _importance(query[:, :, :1], key, sizes)
    groups = F.pad(1 + _groups(x[:, 1:], weights[:, 1:], count - 1), (1, 0))
    return _averaged(x, sizes, groups, count)


@torch.autocast('cpu', enabled=False)
def merge_by_keys(
    x: Tensor, sizes: Tensor, query: Tensor, key: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The same without a class token. The mean query takes its place, and keys are compared."""
    weights = _importance(query.float().mean(dim=2, keepdim=True), key, sizes)
    groups = _groups(key.transpose(1, 2).flatten(2).float(), weights, count)
    return _averaged(x, sizes, groups, count)


def _importance(query: Tensor, key: Tensor, sizes: Tensor) -> Tensor:
    """One query's attention to each token, in the mean over the heads."""
    scores = (query * key).sum(dim=-1, dtype=sizes.dtype) / query.shape[-1] ** 0.5
    attention = (scores + sizes.log()[:, None]).softmax(dim=-1).mean(dim=1)
    # Later blocks may attend to other patches, so we add the median attention to each patch.
    return attention + sizes * (attention / sizes).median(dim=-1, keepdim=True).values


def _averaged(x: Tensor, sizes: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    def summed(values: Tensor) -> Tensor:
        total = values.new_zeros(len(x), count, values.shape[-1])
        return total.scatter_add_(1, groups[..., None].expand_as(values), sizes[..., None] * values)

    # Averaging shortens a token, which would overweight later residuals. We restore its length.
    lengths, totals = summed(x.norm(dim=-1, keepdim=True)), summed(torch.ones_like(x[..., :1]))
    return F.normalize(summed(x), dim=-1) * (lengths / totals), totals[..., 0]


def _groups(x: Tensor, weights: Tensor, count: int) -> Tensor:
    """Assign each token to one of `count` groups.

    We keep the tokens with the largest weights, skipping near-duplicates. Every other token joins
    the most similar kept one.
    """
    distances = 1 - (unit := F.normalize(x, dim=-1)) @ unit.mT
    ranks = weights.argsort(stable=True).argsort()  # Equal tokens may have equal weights.
    apart = distances.masked_fill(ranks[:, None] <= ranks[..., None], FAR).amin(dim=-1)
    kept = (weights * apart).topk(count).indices
    groups = distances.take_along_dim(kept[:, None], dim=-1).argmin(dim=-1)
    # Among equal tokens, rounding could leave a group empty.
    return groups.scatter_(1, kept, torch.arange(count).expand_as(kept))
