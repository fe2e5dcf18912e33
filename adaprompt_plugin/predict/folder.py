"""The one way in which a method meets a user's images. The command and the inferencer share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from mmpretrain.structures import DataSample
from torch import Tensor

from ..images.catalog import Catalog
from ..images.sources import Source
from ..methods import Method
from ..methods.core.model import with_predictions
from ..methods.core.suggesting import suggest
from ..methods.core.teaching import Teacher
from ..streams.driver import drive
from ..streams.loader import Batch, BatchLoader
from ..streams.loading import load_images
from ..streams.reader import Unreadable
from .second_pass import Spool


class Results(Protocol):
    """Receives the predictions. A row is an image's position among the folder's images."""

    def record(self, rows: np.ndarray, samples: Sequence[DataSample]) -> None: ...

    def overrule(self, row: int, label: int) -> None:
        """The user has taught this image its label."""


@dataclass
class Folder:
    """Some images, with the model that is to classify them.

    Args:
        catalog: It has surveyed the images. Features are cached if the catalog is.
        order: The rows in the order in which they are read. By default, as they are given.
        on_unreadable: If given, it is told of an unreadable image, and the others go on.
        play: Takes a loader through its batches. The command's also shows the progress.
        keeps_features: Whether a stream's features stay in memory, for `features`.
    """

    model: Method
    images: Sequence[Source]
    catalog: Catalog
    batch_size: int
    seed: int = 0
    order: np.ndarray | None = None
    workers: int | None = None
    on_unreadable: Callable[[Unreadable], None] | None = None
    play: Callable[..., None] = drive
    keeps_features: bool = False
    _kept: list[tuple[np.ndarray, Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A model that has seen brighter 16-bit images reads these with the same range.
        self.catalog.ranges = self.catalog.ranges.widened(self.model.provenance.value_ranges)

    def stream(self, results: Results, adapt: bool = True, twice: bool = False) -> None:
        """Predict batch by batch. With `twice`, the adapted model then predicts them all again."""
        spool = Spool() if twice and not self.model.tunes_image_tower else None

        def first(batch: Batch) -> None:
            if spool:
                spool.add(batch)
            if self.keeps_features and 'features' in batch:
                self._kept.append((batch.rows, self.model.plain_view(batch['features']).clone()))
            self._predict(batch, results, adapt)

        if adapt:
            self._keep_range()
        self.play(self.loader, first)
        if twice:
            self.play(spool or self.loader, lambda batch: self._predict(batch, results, False))

    def fit(self, results: Results, shuffled: np.ndarray | None = None) -> None:
        """Fit the model to all the images together, and then predict them.

        A method that tunes on a sample first gets the rows in the order `shuffled`, or in `order`.
        """
        model, loader = self.model, self.loader
        before: list[Tensor] = []  # The zero-shot labels.

        def read_sample(take: Callable[[Tensor], None], enough: Callable[[], bool]) -> None:
            own = loader if shuffled is None else self._load(shuffled)
            self.play(own, lambda batch: take(batch[own.prepared]), enough=enough)

        def keep(batch: Batch) -> None:
            self._kept.append((batch.rows, fit.encode(batch[loader.prepared])))
            if model.tunes_image_tower:
                before.append(model.predict_untouched(batch['pixels']).argmax(dim=-1).cpu())
            else:  # It costs little, and leaves a run that is stopped with something to save.
                self._predict(batch, results, adapt=False)
                before.append(torch.cat([s.pred_label_before for s in batch['data_samples']]))

        self._keep_range()
        fit = model.folder_fit(max(1, self.batch_size // model.views), self.seed)
        fit.prepare(read_sample)
        self.play(loader, keep)
        if not self._kept:
            return
        (rows, inputs), labels_before = self._joined(), torch.cat(before)
        logits = fit.finish(inputs).cpu()
        for start in range(0, len(rows), self.batch_size):
            part = slice(start, start + self.batch_size)
            blank = [DataSample() for _ in rows[part]]
            samples = with_predictions(blank, logits[part].softmax(dim=-1), labels_before[part])
            self._record(results, rows[part], samples, inputs[part])

    def teach(self, labels: Sequence[int]) -> None:
        """`labels` has a class number for each image."""
        self._keep_range()
        rows, features = self.features()
        if len(rows):
            own = [labels[row] for row in rows]
            Teacher(self.model).teach(features, own, self._fingerprints(rows))

    def suggest(self, count: int, among: np.ndarray | None = None) -> list[int]:
        """The rows that are most worth a label. `among` is a mask of those to consider."""
        rows, features = self.features()
        if among is not None:
            rows, features = rows[among[rows]], features[torch.from_numpy(among[rows])]
        return rows[suggest(self.model, features, count, self._fingerprints(rows)).numpy()].tolist()

    def features(self) -> tuple[np.ndarray, Tensor]:
        """The readable rows in rising order, and their features. These are encoded if need be."""
        if not self._kept:
            key = self.loader.prepared
            self.play(self.loader, lambda batch: self._kept.append((batch.rows, batch[key])))
        rows, features = self._joined()
        return np.sort(rows), features[torch.from_numpy(rows.argsort())]

    @cached_property
    def loader(self) -> BatchLoader:
        return self._load(np.arange(len(self.images)) if self.order is None else self.order)

    def _load(self, order: np.ndarray) -> BatchLoader:
        loader = load_images(
            self.model, self.images, order, self.batch_size, self.seed, self.catalog
        )
        options: dict[str, Any] = {} if self.workers is None else dict(num_workers=self.workers)
        loader.options, loader.on_unreadable = options, self.on_unreadable
        return loader

    def _predict(self, batch: Batch, results: Results, adapt: bool) -> None:
        samples = self.model.test_step(batch, adapt)
        self._record(results, batch.rows, samples, batch[self.loader.prepared])

    def _record(
        self, results: Results, rows: np.ndarray, samples: Sequence[DataSample], inputs: Tensor
    ) -> None:
        results.record(rows, samples)
        if (teacher := Teacher(self.model)).has_taught:
            labels = teacher.labels_of(inputs, self._fingerprints(rows)).numpy()
            for row, label in zip(rows[labels >= 0], labels[labels >= 0], strict=True):
                results.overrule(int(row), int(label))

    def _joined(self) -> tuple[np.ndarray, Tensor]:
        if not self._kept:
            return np.empty(0, int), torch.empty(0)
        rows, parts = zip(*self._kept, strict=True)
        self._kept = [(np.concatenate(rows), torch.cat(parts))]  # This frees the parts.
        return self._kept[0]

    def _fingerprints(self, rows: np.ndarray) -> list[str]:
        return [self.catalog.fingerprint(self.images[row]) for row in rows]

    def _keep_range(self) -> None:
        self.model.provenance.value_ranges = dict(self.catalog.ranges)
