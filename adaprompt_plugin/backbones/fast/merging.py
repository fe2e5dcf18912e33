"""Fewer tokens in a ViT's later blocks, where the class token heeds few and many are alike.

After Bolya et al., "Token Merging: Your ViT but Faster" (ICLR 2023), with another choice of tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# By depth. Earlier blocks still work on each patch's detail: merging there loses satellite tiles.
START, END, LAST_SHARE = 0.46, 0.7, 0.35
FEWEST = 50  # Tokens. A tower with no more than these merges none.
FAR = 4  # Beyond any cosine distance.


def token_counts(tokens: int, blocks: int) -> list[int]:
    """How many are left after each attention of `blocks`, which are all but a tower's last."""
    depths = (torch.arange(blocks) + 0.5) / (blocks + 1)
    shares = 1 - (1 - LAST_SHARE) * ((depths - START) / (END - START)).clamp(0, 1)
    return (tokens * shares).round().clamp(min(FEWEST, tokens)).long().tolist()


def class_attention(query: Tensor, key: Tensor, sizes: Tensor) -> Tensor:
    """The class token's attention to each token, in the mean over the heads."""
    scores = (query[:, :, :1] * key).sum(dim=-1, dtype=sizes.dtype) / query.shape[-1] ** 0.5
    return (scores + sizes.log()[:, None]).softmax(dim=-1).mean(dim=1)


@torch.autocast('cpu', enabled=False)
def merge(x: Tensor, sizes: Tensor, attention: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` tokens and their sizes. The class token stays first, and alone."""
    # Later blocks may heed what this one does not, so every patch gets the median besides.
    weights = attention + sizes * (attention / sizes).median(dim=-1, keepdim=True).values
    groups = F.pad(1 + _groups(x[:, 1:], weights[:, 1:], count - 1), (1, 0))

    def summed(values: Tensor) -> Tensor:
        total = values.new_zeros(len(x), count, values.shape[-1])
        return total.scatter_add_(1, groups[..., None].expand_as(values), sizes[..., None] * values)

    # A mean is shorter than its parts, and the next block's additions would count for too much.
    lengths, totals = summed(x.norm(dim=-1, keepdim=True)), summed(torch.ones_like(x[..., :1]))
    return F.normalize(summed(x), dim=-1) * (lengths / totals), totals[..., 0]


def _groups(x: Tensor, weights: Tensor, count: int) -> Tensor:
    """Tokens stay by their weight times their distance from any weightier one. Others join them."""
    distances = 1 - (unit := F.normalize(x, dim=-1)) @ unit.mT
    apart = distances.masked_fill(weights[:, None] <= weights[..., None], FAR).amin(dim=-1)
    staying = (weights * apart).topk(count).indices
    groups = distances.take_along_dim(staying[:, None], dim=-1).argmin(dim=-1)
    # Among equal tokens, rounding could leave a group empty.
    return groups.scatter_(1, staying, torch.arange(count).expand_as(staying))
