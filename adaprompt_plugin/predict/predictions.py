"""What is kept of each image: a few numbers, however many classes there are."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..images.catalog import Catalog
from ..images.sources import clip_of
from ..utils.image_names import split_frame
from .clips import ClipLabel, label_clips
from .inputs.true_labels import NO_CLASS, UNLABELLED


class Predictions:
    """Row i belongs to `paths[i]`, and means something once `done[i]` is set."""

    def __init__(
        self,
        paths: Sequence[str],
        classes: Sequence[str],
        top_k: int,
        catalog: Catalog | None = None,
    ) -> None:
        self.paths, self.classes, self.catalog = paths, classes, catalog or Catalog()
        self.fingerprints = list(map(self.catalog.fingerprint, paths))
        self.top_k = min(top_k, len(classes))
        self.labels = np.zeros((len(paths), self.top_k), np.int32)
        self.confidences = np.zeros((len(paths), self.top_k), np.float32)
        self.zero_shot = np.zeros(len(paths), np.int32)
        self.done = np.zeros(len(paths), bool)
        self.rejected = np.zeros(len(paths), bool)
        self.taught = np.full(len(paths), UNLABELLED)  # The user's own labels, or NO_CLASS.
        self.kept = np.full(len(paths), UNLABELLED)  # These labels come first, however likely.
        self.belonging: np.ndarray | None = None  # Only --reject sets it.
        self.writes_zero_shot = False
        self._frames = np.flatnonzero([bool(clip_of(path)) for path in paths])
        self._clips: dict[str, ClipLabel] | None = None  # Those that `extras` has worked out.

    def record(self, rows: np.ndarray, scores: Tensor, zero_shot: Tensor) -> None:
        kept = torch.arange(len(self.classes)) == torch.from_numpy(self.kept[rows])[:, None]
        # The sort is stable, so a tie goes to the first class, as it does in `pred_label`.
        order = scores.masked_fill(kept, torch.inf).argsort(dim=1, descending=True, stable=True)
        self.labels[rows] = (labels := order[:, : self.top_k]).numpy()
        self.confidences[rows] = scores.gather(1, labels).numpy()
        self.zero_shot[rows] = zero_shot.numpy()
        self.done[rows], self._clips = True, None

    def overrule(self, row: int, label: int) -> None:
        """Put the user's own label first, with confidence 1. NO_CLASS rejects the image."""
        self._clips = None
        if label == NO_CLASS:
            self.rejected[row], self.taught[row] = True, label
            return
        others = [other for other in self.labels[row].tolist() if other != label]
        self.labels[row], self.confidences[row] = [label, *others][: self.top_k], 0
        self.confidences[row, 0], self.rejected[row], self.taught[row] = 1, False, label

    def clips(self, answers: np.ndarray) -> dict[str, ClipLabel]:
        """Each video's label. `answers` has the user's own label for each row, if there is one."""

        def vote(row: int) -> tuple[str, int | None, float]:
            if answers[row] >= 0:
                return self.paths[row], int(answers[row]), 1
            if answers[row] == NO_CLASS or self.rejected[row]:
                return self.paths[row], None, 0
            return self.paths[row], int(self.labels[row, 0]), float(self.confidences[row, 0])

        return label_clips(map(vote, self._frames[self.done[self._frames]].tolist()))

    def extras(self, row: int) -> dict[str, str | float | bool | None]:
        """The further columns. `source` is last, so that older programs find the others."""
        extras: dict[str, str | float | bool | None] = {}
        if self.writes_zero_shot:
            extras['zero_shot'] = self.classes[self.zero_shot[row]]
        if self.belonging is not None:
            extras['rejected'] = bool(self.rejected[row])
            extras['belonging'] = round(float(self.belonging[row]), 4)
        if len(self._frames):
            extras |= self._clip_columns(row)
        return dict(extras, source=self.source(row))

    def _clip_columns(self, row: int) -> dict[str, str | float | None]:
        if self._clips is None:
            self._clips = self.clips(self.taught)
        if not (frame := split_frame(self.paths[row])):
            return dict(clip=None, time=None, clip_label=None)
        label = own.label if (own := self._clips.get(frame[0])) else None
        name = None if label is None else str(self.classes[label])
        return dict(clip=frame[0], time=frame[1] / 1000, clip_label=name)

    def source(self, row: int) -> str:
        return 'model' if self.taught[row] == UNLABELLED else 'checked'

    def picture(self, row: int) -> Image.Image:
        """The image as the model saw it, before resizing."""
        return self.catalog.read(self.paths[row])

    def rows(self) -> list[int]:
        return np.flatnonzero(self.done).tolist()

    def ranking(self, row: int) -> list[tuple[int, float]]:
        """Labels and their confidences, the likeliest first. Empty for "none of these"."""
        if self.taught[row] == NO_CLASS:
            return []
        return list(zip(self.labels[row].tolist(), self.confidences[row].tolist(), strict=True))
