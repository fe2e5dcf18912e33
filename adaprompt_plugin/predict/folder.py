"""The one way in which a method meets a user's images. The command and the inferencer share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..images.catalog import Catalog
from ..images.sources import Source
from ..methods import Method
from ..methods.core.suggesting import suggest
from ..methods.core.teaching import Teacher
from ..streams.driver import drive
from ..streams.loader import Batch, BatchLoader
from ..streams.loading import load_images
from ..streams.reader import Unreadable
from .parts import Parts, frames_by_clip
from .spool import Spool


class Results(Protocol):
    """Receives the predictions. A row is an image's position among the folder's images."""

    def record(self, rows: np.ndarray, scores: Tensor, zero_shot: Tensor) -> None:
        """`scores` are the probabilities, and `zero_shot` has the labels before adapting."""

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
        keeps_features: Whether a stream's features are kept, for `features` and `parts`.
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

    def __post_init__(self) -> None:
        # A model that has seen brighter 16-bit images reads these with the same range.
        self.catalog.ranges = self.catalog.ranges.widened(self.model.provenance.value_ranges)
        self._spool = Spool(len(self.images))

    def stream(self, results: Results, adapt: bool = True, twice: bool = False) -> None:
        """Predict batch by batch. With `twice`, the adapted model then predicts them all again."""
        spools = (twice or self.keeps_features) and not self.model.tunes_image_tower

        def first(batch: Batch) -> None:
            if spools:
                self._spool.add(batch.rows, batch['features'])
            self._predict(batch, results, adapt)

        if adapt:
            self._keep_range()
        self.play(self.loader, first)
        if twice:
            again = self._spool if spools else self.loader
            self.play(again, lambda batch: self._predict(batch, results, False))

    def fit(self, results: Results, shuffled: np.ndarray | None = None) -> None:
        """Fit the model to all the images together, and then predict them.

        A method that tunes on a sample first gets the rows in the order `shuffled`, or in `order`.
        """
        model, loader = self.model, self.loader
        before = torch.zeros(len(self.images), dtype=torch.long)  # The zero-shot labels.

        def read_sample(take: Callable[[Tensor], None], enough: Callable[[], bool]) -> None:
            own = loader if shuffled is None else self._load(shuffled)
            self.play(own, lambda batch: take(batch[own.prepared]), enough=enough)

        def keep(batch: Batch) -> None:
            inputs = batch[loader.prepared]
            self._spool.add(batch.rows, fit.encode(inputs))
            untouched = model.predict_untouched(inputs).softmax(dim=-1).cpu()
            before[batch.rows] = untouched.argmax(dim=-1)
            if not model.tunes_image_tower:  # A run that is stopped then has something to save.
                record(batch.rows, model.predict(inputs).softmax(dim=-1).cpu())

        def record(rows: np.ndarray, scores: Tensor) -> None:
            results.record(rows, scores, before[rows])
            self._overrule(results, rows, lambda: self._spool.read(rows))

        self._keep_range()
        fit = model.folder_fit(max(1, self.batch_size // model.views), self.seed)
        fit.prepare(read_sample)
        self.play(self._in_place(), keep)
        for rows, logits in self.parts().fitted(fit.finish):
            record(rows, logits.softmax(dim=-1))

    def teach(self, labels: Sequence[int]) -> None:
        """`labels` has a class number for each image."""
        self._keep_range()
        rows, features = self.features()
        if len(rows):
            own = [labels[row] for row in rows]
            Teacher(self.model).teach(features, own, self._fingerprints(rows))

    def suggest(self, count: int, among: np.ndarray | None = None) -> list[int]:
        """The rows that are most worth a label. `among` is a mask of those to consider."""
        chosen: list[int] = []
        for part in self.parts(np.sort(self._encoded(among))):
            if len(chosen) < count:
                features, fingerprints = self._read(part), self._fingerprints(part)
                best = suggest(self.model, features, count - len(chosen), fingerprints)
                chosen += part[best.numpy()].tolist()
        return chosen

    def features(self) -> tuple[np.ndarray, Tensor]:
        """The readable rows in rising order, and their features. These are encoded if need be."""
        rows = np.sort(self._encoded())
        return rows, self._read(rows)

    def parts(self, rows: np.ndarray | None = None) -> Parts:
        """`rows`, or all that were read, divided so that each part can be fitted at once."""
        rows = self._spool.among(self._order) if rows is None else rows
        clips = frames_by_clip(self.images, np.sort(rows))
        return Parts(self.model, rows, self._read, self._fingerprint, clips)

    @cached_property
    def loader(self) -> BatchLoader:
        return self._load(self._order)

    @property
    def _order(self) -> np.ndarray:
        return np.arange(len(self.images)) if self.order is None else self.order

    def _in_place(self) -> BatchLoader:
        """A loader for when the order has no effect. Shards and videos are best read in one go."""
        return self.loader if self.order is None else self._load(np.sort(self.order))

    def _encoded(self, among: np.ndarray | None = None) -> np.ndarray:
        if not len(self._spool):
            key = self.loader.prepared
            self.play(self._in_place(), lambda batch: self._spool.add(batch.rows, batch[key]))
        rows = self._spool.among(self._order)
        return rows if among is None else rows[among[rows]]

    def _read(self, rows: np.ndarray) -> Tensor:
        features = self._spool.read(rows).to(self.model.backbone.device)
        return self.model.plain_view(features) if features.ndim == 3 else features

    def _load(self, order: np.ndarray) -> BatchLoader:
        loader = load_images(
            self.model, self.images, order, self.batch_size, self.seed, self.catalog
        )
        options: dict[str, Any] = {} if self.workers is None else dict(num_workers=self.workers)
        loader.options, loader.on_unreadable = options, self.on_unreadable
        return loader

    def _predict(self, batch: Batch, results: Results, adapt: bool) -> None:
        samples = self.model.test_step(batch, adapt)
        scores = torch.stack([sample.pred_score for sample in samples])
        before = torch.cat([sample.pred_label_before for sample in samples])
        results.record(batch.rows, scores, before)
        self._overrule(results, batch.rows, lambda: batch[self.loader.prepared])

    def _overrule(self, results: Results, rows: np.ndarray, inputs: Callable[[], Tensor]) -> None:
        if (teacher := Teacher(self.model)).has_taught:
            labels = teacher.labels_of(inputs(), self._fingerprints(rows)).numpy()
            for row, label in zip(rows[labels >= 0], labels[labels >= 0], strict=True):
                results.overrule(int(row), int(label))

    def _fingerprint(self, row: int) -> str:
        return self.catalog.fingerprint(self.images[row])

    def _fingerprints(self, rows: np.ndarray) -> list[str]:
        return list(map(self._fingerprint, rows))

    def _keep_range(self) -> None:
        self.model.provenance.value_ranges = dict(self.catalog.ranges)
