"""Nearest-neighbour search, duplicate detection, and the neighbour graph."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_PAIRS = 2**24  # The number of similarities that are in memory at once.
STRIP = 512  # Rows of a symmetric product that are computed at once.
MOST_EXACT = 30_000  # The exact search takes quadratic time, so more images are clustered first.
PROBED_CELLS = 16
KMEANS_ROUNDS, KMEANS_POINTS_PER_CELL = 10, 256
COPY_TOLERANCE = 1e-3  # This exceeds rounding errors, but separates different images.
SAME_IMAGE = 0.99995  # Two encodings of one image have at least this cosine.


@torch.no_grad()
def nearest(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and rows (points, count) of each unit vector's neighbours, nearest first."""
    count = min(count, len(points) - 1)
    if len(points) > MOST_EXACT:
        return _approximate(points, count)
    cosines = points.new_empty(len(points), count)
    rows = torch.empty_like(cosines, dtype=torch.long)
    step = max(1, MOST_PAIRS // len(points))
    for start in range(0, len(points), step):
        part = slice(start, start + step)
        similarity = points[part] @ points.T if step < len(points) else _gram(points)
        similarity.diagonal(start).fill_(-math.inf)
        cosines[part], rows[part] = similarity.topk(count)
    return cosines, rows


def last_copies(points: Tensor) -> Tensor:
    """For each point, the row of its last copy, or else its own.

    Two encodings of one image differ in their last digits, so a few projections are compared.
    """
    axes = torch.randn(points.shape[1], 8, generator=torch.Generator().manual_seed(0))
    projections = points @ axes.to(points) / COPY_TOLERANCE
    rows = torch.arange(len(points), device=points.device)
    # We use two grids, since a cell boundary may separate two copies.
    for rounded in (projections.round(), projections.floor()):
        cells = rounded.unique(dim=0, return_inverse=True)[1]
        rows = rows.scatter_reduce(0, cells, rows, 'amax', include_self=False)[cells]
    return rows[rows]


def distinct(points: Tensor) -> tuple[Tensor, Tensor]:
    """The points, sorted and without copies, and each point's row among them."""
    points, rows = points.unique(dim=0, return_inverse=True)
    kept, indices = last_copies(points).unique(return_inverse=True)
    return points[kept], indices[rows]


def copies_among(points: Tensor, others: Tensor) -> Tensor:
    """For each unit vector, the row of the one among `others` that is the same image, or -1."""
    if not len(others):
        return torch.full((len(points),), -1, device=points.device)
    best = [(part @ others.T).max(dim=-1) for part in points.split(MOST_PAIRS // len(others) + 1)]
    return torch.cat([rows.masked_fill(cosines < SAME_IMAGE, -1) for cosines, rows in best])


def undirected(weights: Tensor, rows: Tensor) -> Tensor:
    """The sparse matrix W + W', where W links point i to `rows[i]` with `weights[i]`."""
    own = torch.arange(len(rows), device=rows.device)[:, None].expand_as(rows)
    links = torch.stack([own.flatten(), rows.flatten()])
    links, size = torch.cat([links, links.flip(0)], dim=1), (len(rows), len(rows))
    values = weights.flatten().repeat(2)
    return torch.sparse_coo_tensor(links, values, size, check_invariants=False).coalesce()


def _gram(points: Tensor) -> Tensor:
    """`points @ points.T`. Only about half is computed, since the result is symmetric."""
    gram = points.new_empty(len(points), len(points))
    for start in range(0, len(points), STRIP):
        strip, later = slice(start, start + STRIP), slice(start + STRIP, None)
        torch.mm(points[start:], points[strip].T, out=gram[start:, strip])
        gram[strip, later] = gram[later, strip].T
    return gram


def _approximate(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An inverted-file search: each point is compared with those of its nearest k-means cells."""
    centres = _kmeans(points, math.isqrt(len(points)))
    probed = _nearest_centres(points, centres, min(PROBED_CELLS, len(centres)))
    cosines = points.new_full((len(points), count), -math.inf)
    # If the probed cells have too few points, the remaining links go to the point itself.
    own = torch.arange(len(points), device=points.device)[:, None]
    rows = own.repeat(1, count)
    held, probing = _by_cell(probed[:, :1], len(centres)), _by_cell(probed, len(centres))
    for members, queries in zip(held, probing, strict=True):
        candidates = points[members].T
        for part in queries.split(MOST_PAIRS // max(len(members), points.shape[1]) + 1):
            similarity = (points[part] @ candidates).masked_fill_(own[part] == members, -math.inf)
            best, indices = similarity.topk(min(count, len(members)))
            cosines[part], kept = torch.cat([cosines[part], best], dim=1).topk(count)
            rows[part] = torch.cat([rows[part], members[indices]], dim=1).gather(1, kept)
    return cosines.nan_to_num(neginf=0), rows


def _kmeans(points: Tensor, cells: int) -> Tensor:
    """Unit centres, fitted to a sample that is the same in every run."""
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    sample = points[order[: cells * KMEANS_POINTS_PER_CELL].to(points.device)]
    centres = sample[:cells]
    for _ in range(KMEANS_ROUNDS):
        chosen = _nearest_centres(sample, centres, 1)[:, 0]
        centres = F.normalize(centres.index_add(0, chosen, sample))  # An empty cell stays put.
    return centres


def _nearest_centres(points: Tensor, centres: Tensor, count: int) -> Tensor:
    parts = points.split(MOST_PAIRS // len(centres))
    return torch.cat([(part @ centres.T).topk(count).indices for part in parts])


def _by_cell(cells: Tensor, total: int) -> tuple[Tensor, ...]:
    """For each cell, the rows of `cells` (points, any number) that contain its index."""
    flat = cells.flatten()
    return (flat.argsort() // cells.shape[1]).split(flat.bincount(minlength=total).tolist())
