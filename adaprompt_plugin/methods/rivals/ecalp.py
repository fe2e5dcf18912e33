"""ECALP: Li et al., efficient and context-aware label propagation (ICLR 2025)."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import TINY, mean_text
from ...registry import MODELS
from ...utils.errors import require_count
from ..core.base import Cfg, Method

TEXTS, IMAGES = 3, 8  # How many text and image neighbours an image has.
POWER, ROUNDS = 10, 3
CARRIED = 0.2  # This fraction of an image's largest entry starts the next propagation.
SCALE = 10_000  # The factor from a propagated label to a logit.


@MODELS.register_module()
class ECALP(Method):
    """Propagates the texts' labels over a graph of the images, which grows by one at a time.

    Args:
        nodes: The maximum number of images in the graph. A new image replaces the oldest.
    """

    remembered = ('keys', 'links', 'edges', 'labels', 'degrees', 'seen')
    saved_options = ('nodes',)

    def __init__(self, backbone: Cfg, nodes: int = 2048, **kwargs: Any) -> None:
        require_count('nodes', nodes, least=IMAGES)
        super().__init__(backbone, **kwargs)
        self.nodes = nodes

    def start(self) -> None:
        """The graph's first rows are the texts, which link to nothing. An edge of 0 is no link."""
        self.text = mean_text(self.prompts.untouched)
        self.context, classes = self.text.var(dim=0), len(self.text)
        rows = classes + self.nodes
        self.keys = self.text.new_zeros(self.nodes, self.backbone.dim)
        self.edges = self.text.new_zeros(rows, IMAGES + min(TEXTS, classes))
        self.links = torch.zeros_like(self.edges, dtype=torch.long)
        self.labels = torch.eye(rows, classes, device=self.text.device)
        self.degrees, self.seen = self.text.new_zeros(rows), 0

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        logits = []
        for feature in features:
            row = self._link(feature)
            self._propagate()
            logits.append(SCALE * self.labels[row])
        self.updates += len(features)
        return torch.stack(logits)

    def classify(self, features: Tensor) -> Tensor:
        """The labels that one round of propagation would give to each image if it were added."""
        edges, links = self._neighbours(features, _edge(features @ self.keys.T))
        own, theirs = edges.sum(dim=-1, keepdim=True), self.degrees[links] + edges
        edges = _inverse_root(own) * edges * _inverse_root(theirs)
        return SCALE * F.embedding_bag(links, self.labels, per_sample_weights=edges, mode='sum')

    def _neighbours(self, features: Tensor, to_images: Tensor) -> tuple[Tensor, Tensor]:
        images = to_images.topk(IMAGES)
        texts = (features @ self.text.T).topk(min(TEXTS, len(self.text)))
        edges = torch.cat([images.values, _edge(texts.values)], dim=-1)
        links = torch.cat([len(self.text) + images.indices, texts.indices], dim=-1)
        return edges, links.where(edges > 0, 0)  # A link must not point to an empty row.

    def _link(self, feature: Tensor) -> int:
        """Put an image into the graph, and give its row. It may be its own neighbour."""
        classes, slot = len(self.text), self.seen % self.nodes
        row, self.seen = classes + slot, self.seen + 1
        self.edges.masked_fill_(self.links == row, 0)  # Cut the links to the replaced image.
        self.keys[slot], self.labels[row] = F.normalize(self.context * feature, dim=-1), 0
        offered = _edge(self.keys @ feature)
        weakest, slots = self.edges[classes:, :IMAGES].min(dim=-1)
        (closer,) = torch.where(offered > weakest)
        self.edges[classes + closer, slots[closer]] = offered[closer]
        self.links[classes + closer, slots[closer]] = row
        self.edges[row], self.links[row] = self._neighbours(feature, offered)
        return row

    def _propagate(self) -> None:
        """Y <- D^-1/2 (W + W') D^-1/2 Y in the images' rows. Sparse tensors are much slower."""
        classes = len(self.text)
        rows = classes + min(self.seen, self.nodes)
        links, edges, labels = self.links[:rows], self.edges[:rows], self.labels[:rows]
        degrees = edges.sum(dim=-1).index_add(0, links.flatten(), edges.flatten())
        self.degrees[:rows], scales = degrees, _inverse_root(degrees)[:, None]
        # W' has the links among images, ordered by where they lead.
        targets, order = links[:, :IMAGES].flatten().sort(stable=True)
        starts = torch.searchsorted(targets, torch.arange(rows, device=links.device))
        sums, back = partial(F.embedding_bag, mode='sum'), edges[:, :IMAGES].flatten()[order]

        largest, best = labels[classes:].max(dim=-1, keepdim=True)
        labels[classes:].zero_().scatter_(1, best, CARRIED * largest)
        for _ in range(ROUNDS):
            outward = sums(links, scaled := scales * labels, per_sample_weights=edges)
            inward = sums(order // IMAGES, scaled, starts, per_sample_weights=back)
            labels[classes:] = (scales * (outward + inward))[classes:]


def _edge(similarity: Tensor) -> Tensor:
    return similarity.clamp(min=0) ** POWER


def _inverse_root(degrees: Tensor) -> Tensor:
    return 1 / (degrees.sqrt() + TINY)
