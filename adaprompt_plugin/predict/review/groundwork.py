"""The part of a review's fit that no answer changes. It is done once, so that rounds are quick."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...methods import Method
from ...methods.core.guard import checked_inputs
from ...methods.core.suggesting import most_worth_a_label
from ...methods.core.teaching import Teacher
from ...ops.neighbours import distinct
from ...ops.similarity import Clusters
from ..parts import Parts


class Groundwork:
    """Fits `model` to a folder's features without any labels, and makes it forget its own.

    Args:
        fingerprints, clips: As for `Parts`.
    """

    def __init__(
        self,
        model: Method,
        features: Tensor,
        fingerprints: Sequence[str],
        clips: Sequence[np.ndarray],
    ) -> None:
        self.model, self.images = model, len(features)
        self.stage = Teacher(model).require_teachable()
        # The images that were taught before the review may lie elsewhere.
        features = torch.cat([features, self.stage.features])
        fingerprints = [*fingerprints, *map(str, range(len(self.stage.features)))]
        assert model.stage_chain
        self.stage.start(model.stage_chain.text)

        rows, logits = np.arange(len(features)), torch.empty(len(features), len(model.classes))
        parts = Parts(model, rows, features.__getitem__, fingerprints.__getitem__, clips)
        for some, found in parts.fitted(model.fit):
            logits[some] = found

        # Copies would be each other's neighbours, and so hide the clusters.
        unique, self.places = distinct(checked_inputs(model, features))
        self.clusters = Clusters(unique, model.classify(unique))
        self.untaught = unique.new_empty(len(unique), len(model.classes))
        self.untaught[self.places] = logits.log_softmax(dim=-1).to(self.untaught)

    def taught_logits(self) -> Tensor:
        """The logits of the folder's images, under the labels that the stage has now."""
        logits = self.untaught
        if len(self.stage.labels):
            logits = self.stage.spread(self.clusters, logits).logits
        return logits[self.places[: self.images]]

    def suggest(self, logits: Tensor, rows: np.ndarray, known: Tensor, count: int) -> np.ndarray:
        """The best of `rows` to ask about. `known` says which of them have been taught."""
        points = self.clusters.points[self.places[rows]]
        chosen = most_worth_a_label(points, logits[rows], known.to(points.device), count)
        return rows[chosen.cpu().numpy()]
