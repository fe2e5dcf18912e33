"""What is kept of each image: a few numbers, however many classes there are."""

from collections.abc import Sequence

import numpy as np
import torch
from mmpretrain.structures import DataSample
from PIL import Image

from ..images.catalog import Catalog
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

    def record(self, rows: np.ndarray, samples: Sequence[DataSample]) -> None:
        scores = torch.stack([sample.pred_score for sample in samples])
        kept = torch.arange(len(self.classes)) == torch.from_numpy(self.kept[rows])[:, None]
        # The sort is stable, so a tie goes to the first class, as it does in `pred_label`.
        order = scores.masked_fill(kept, torch.inf).argsort(dim=1, descending=True, stable=True)
        self.labels[rows] = (labels := order[:, : self.top_k]).numpy()
        self.confidences[rows] = scores.gather(1, labels).numpy()
        self.zero_shot[rows] = torch.cat([sample.pred_label_before for sample in samples]).numpy()
        self.done[rows] = True

    def overrule(self, row: int, label: int) -> None:
        """Put the user's own label first, with confidence 1. NO_CLASS rejects the image."""
        if label == NO_CLASS:
            self.rejected[row], self.taught[row] = True, label
            return
        others = [other for other in self.labels[row].tolist() if other != label]
        self.labels[row], self.confidences[row] = [label, *others][: self.top_k], 0
        self.confidences[row, 0], self.rejected[row], self.taught[row] = 1, False, label

    def extras(self, row: int) -> dict[str, str | float | bool]:
        """The further columns. `source` is last, so that older programs find the others."""
        extras: dict[str, str | float | bool] = {}
        if self.writes_zero_shot:
            extras['zero_shot'] = self.classes[self.zero_shot[row]]
        if self.belonging is not None:
            extras['rejected'] = bool(self.rejected[row])
            extras['belonging'] = round(float(self.belonging[row]), 4)
        return dict(extras, source=self.source(row))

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
