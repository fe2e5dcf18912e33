"""The inferencer's results, as one data sample for each image."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from mmpretrain.structures import DataSample
from torch import Tensor

from ..images.sources import Source
from ..methods.core.model import with_predictions
from ..streams.reader import Unreadable


class SampleResults:
    def __init__(self, images: Sequence[Source], classes: int) -> None:
        self.images, self.classes = images, classes
        self.samples: dict[int, DataSample] = {}  # By row, of the images that could be read.
        self._errors: dict[int, str] = {}

    def record(self, rows: np.ndarray, scores: Tensor, zero_shot: Tensor) -> None:
        samples = [self.samples.setdefault(row, self._blank(row)) for row in rows.tolist()]
        with_predictions(samples, scores, zero_shot)

    def overrule(self, row: int, label: int) -> None:
        certain = F.one_hot(torch.tensor(label), self.classes).float()
        self.samples[row].set_pred_score(certain).set_pred_label([label])

    def note(self, error: Unreadable) -> None:
        self._errors[error.row] = str(error)

    def in_order(self) -> list[DataSample]:
        """An unreadable image gets a sample with its `error`."""
        failed = {row: self._blank(row, error=error) for row, error in self._errors.items()}
        samples = failed | self.samples
        return [samples[row] for row in range(len(self.images))]

    def _blank(self, row: int, **metainfo: str) -> DataSample:
        path = dict(img_path=self.images[row]) if isinstance(self.images[row], str) else {}
        return DataSample(metainfo=dict(path, sample_idx=row, **metainfo))
