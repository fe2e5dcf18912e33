"""The part of a review's fit that no answer changes. It is done once, so that rounds are quick."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...methods import Method
from ...methods.core.guard import checked_inputs
from ...methods.core.suggesting import most_worth_a_label
from ...methods.core.teaching import Teacher
from ...ops.neighbours import distinct
from ...ops.similarity import Clusters
from ...stages.taught_labels import TAUGHT_LOGIT
from ...utils.remembering import recall, remember
from ..parts import Parts
from .answers import Sheet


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
        self.model, self.stage = model, Teacher(model).require_teachable()
        self.earlier = Teacher(model).labels_of(features, fingerprints)  # -1 if none was taught.
        # The images that were taught before the review may lie elsewhere.
        features = torch.cat([features, self.stage.features])
        fingerprints = [*fingerprints, *map(str, range(len(self.stage.features)))]
        assert model.stage_chain
        self._before_answers = remember(self.stage)
        self.stage.start(model.stage_chain.text)

        rows, logits = np.arange(len(features)), torch.empty(len(features), len(model.classes))
        parts = Parts(model, rows, features.__getitem__, fingerprints.__getitem__, clips)
        for some, found in parts.fitted(model.fit):
            logits[some] = found
        self.leads = (parts.leaders == rows)[: len(self.earlier)]

        # Copies would be each other's neighbours, and so hide the clusters.
        unique, self.places = distinct(checked_inputs(model, features))
        self.clusters = Clusters(unique, model.classify(unique))
        self.untaught = unique.new_empty(len(unique), len(model.classes))
        self.untaught[self.places] = logits.log_softmax(dim=-1).to(self.untaught)

    def forget_answers(self) -> None:
        """Leave the stage with just the labels that it had before the review."""
        recall(self.stage, self._before_answers)

    def taught_logits(self) -> Tensor:
        """The logits of the folder's images, under the labels that the stage has now."""
        logits = self.untaught
        if len(self.stage.labels):
            logits = self.stage.spread(self.clusters, logits).logits
        logits, rows = logits[self.places[: len(self.earlier)]], self.earlier >= 0
        logits[rows] = TAUGHT_LOGIT * F.one_hot(self.earlier[rows], logits.shape[1]).to(logits)
        return logits

    def suggest(self, logits: Tensor, sheet: Sheet, count: int) -> list[int]:
        """The rows that are most worth an answer, the best first."""
        taught = self.earlier >= 0
        taught[list(sheet.named)] = True
        # Taught pictures are never suggested, but they show where no more answers are needed.
        rows = np.flatnonzero(sheet.unanswered & self.leads | taught.numpy())
        if taught[rows].all():
            return []
        points = self.clusters.points[self.places[rows]]
        chosen = most_worth_a_label(points, logits[rows], taught[rows].to(points.device), count)
        return rows[chosen.cpu().numpy()].tolist()
