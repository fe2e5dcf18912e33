"""Small images reach a method upscaled, but a filter must work at their original resolution."""

from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST = 8
DIP = 0.95  # A ratio of residuals below this shows upscaling. Other images stay above 1.


def own_height(images: Tensor) -> int:
    """The height from which these images were upscaled, or else their current height.

    We fit the columns as upscaled vectors of each length. The residual dips at the true one.
    """
    height = images.shape[2]
    columns = images[:, 1, :, ::4].mT.flatten(0, 1).cpu()
    candidates = range(SMALLEST, max(SMALLEST, height // 2) + 2)
    bases = (torch.linalg.qr(_enlargement(size, height)).Q for size in candidates)
    residuals = torch.stack([(columns - columns @ q @ q.T).abs().mean() for q in bases]) + 1e-3
    ratio, index = (residuals[:-1] / residuals[1:]).min(dim=0)
    return candidates[int(index)] if ratio < DIP else height


def reduced(height: int, images: Tensor) -> Tensor:
    """The images as they were before they were upscaled from `height`."""
    if height == images.shape[2]:
        return images
    (_, fewer_rows), (_, fewer_columns) = _matrices(height, images)
    return fewer_rows @ images @ fewer_columns.T


def at_height(height: int, repair: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply `repair` at the resolution `height`, and add the upscaled change to `images`."""
    repaired = repair(small := reduced(height, images)).clamp(0, 255)
    if small is images:
        return repaired
    (rows, _), (columns, _) = _matrices(height, images)
    return (images + rows @ (repaired - small) @ columns.T).clamp(0, 255)


def _matrices(height: int, images: Tensor) -> list[list[Tensor]]:
    """For the rows and for the columns, the matrix that upscales them and its inverse."""
    tall, _ = sides = images.shape[2:]
    return [[m.to(images) for m in _both_ways(round(side * height / tall), side)] for side in sides]


@lru_cache(maxsize=4)
def _both_ways(small: int, large: int) -> tuple[Tensor, Tensor]:
    return (matrix := _enlargement(small, large)), torch.linalg.pinv(matrix)


def _enlargement(small: int, large: int) -> Tensor:
    """Pillow's bicubic resizing along one axis, as a matrix (large, small)."""
    identity = torch.eye(small)[None, None]
    return F.interpolate(identity, (large, small), mode='bicubic', antialias=True)[0, 0]
