"""Fewer tokens in a ViT's later blocks, after Bolya et al., "Token Merging" (ICLR 2023).

In CLIP, merging in the first half of the tower moves the features several times as far as merging
in the second, where attention tells which patches matter.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The share of the patches that is left at each depth, in twelfths of the tower.
SHARES = {5: 1.0, 6: 0.7, 7: 0.55, 8: 0.4, 9: 0.3, 10: 0.25}
FEWEST = 49  # ViT-B/32 has no more, and would lose too much for the time that it saved.
ASKING = 8  # One token in so many is asked which others it attends to.


def patches_kept(patches: int, depth: float) -> int:
    share = np.interp(12 * depth, list(SHARES), list(SHARES.values()))
    return min(patches, max(FEWEST, round(share * patches)))


def attention_paid(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    """To each token (batch, tokens): half of it the class token's, and half a sample of all's."""
    paid = (q[:, :, ::ASKING] @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(dim=-1).mean(dim=1)
    return (paid[:, 0] + paid.mean(dim=1)) / 2


def merge(
    x: Tensor, sizes: Tensor, looks: Tensor, attention: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The `count` tokens that would cost most to lose, each averaged with those that look like it.

    Args:
        x, looks: (batch, patches, width). Likeness is judged on the second.
        sizes, attention: (batch, patches). How many patches a token stands for, and how much
            it is heeded.
    """
    looks = F.normalize(looks - looks.mean(dim=1, keepdim=True), dim=-1)
    likeness = looks @ looks.mT
    # Of two that are alike one must stay, so only a more heeded token can stand in for another.
    rank = attention.argsort(stable=True).argsort()
    stand_in = likeness.masked_fill(rank[:, None] <= rank[..., None], -torch.inf).amax(dim=-1)
    kept = ((1 - stand_in) * (attention + 1e-12)).topk(count).indices
    homes = likeness.take_along_dim(kept[..., None], dim=1).argmax(dim=1)
    homes.scatter_(1, kept, torch.arange(count, device=x.device).expand_as(kept))
    members = F.one_hot(homes, count).mT * sizes[:, None]
    sizes = members.sum(dim=-1)
    # The mean of unlike tokens is shorter than they are, and would be overwritten too easily.
    lengths = members @ x.norm(dim=-1, keepdim=True) / sizes[..., None]
    return lengths * F.normalize(members @ x, dim=-1), sizes
