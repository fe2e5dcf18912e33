"""open_clip's ViT with merged tokens and, if it is given their weights, int8 layers."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from .fast_blocks import FastBlock, Quantised
from .merging import attention_paid, merge, patches_kept


class FastViT:
    def __init__(self, tower: Any, quantised: Sequence[Quantised] = ()) -> None:
        pairs = zip_longest(tower.transformer.resblocks, quantised)
        self.tower, self.blocks = tower, [FastBlock(*pair) for pair in pairs]

    def __call__(self, images: Tensor) -> Tensor:
        x = self.tower._embeds(images)
        patches, sizes = x.shape[1] - 1, x.new_ones(x.shape[:2])
        for depth, block in enumerate(self.blocks, 1):
            q, k, v = block.heads(x)
            if block is self.blocks[-1]:  # Only the class token is read.
                x, q = x[:, :1], q[:, :, :1]
            # A merged token draws the attention of all the patches that it stands for.
            bias = sizes.log()[:, None, None]
            x = block.attend(x, q, k, v, bias if k.shape[2] <= patches else None)

            if (count := patches_kept(patches, depth / len(self.blocks))) < x.shape[1] - 1:
                heed, looks = attention_paid(q, k, bias), block.block.ln_2(x)
                rest, rest_sizes = merge(*(t[:, 1:] for t in (x, sizes, looks, heed)), count)
                x, sizes = torch.cat([x[:, :1], rest], 1), torch.cat([sizes[:, :1], rest_sizes], 1)
            x = block.transform(x)
        pooled = self.tower.ln_post(x[:, 0])
        return pooled if self.tower.proj is None else pooled @ self.tower.proj
