"""Takes a method over a user's images: as a stream, or all at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmpretrain.structures import DataSample
from torch import Tensor

from ..engine.driver import Progress, drive
from ..methods import AutoTower, Method
from ..methods.model import with_predictions
from ..stopping import StopRequest
from ..streams.loader import Batch, BatchLoader
from .predictions import Predictions
from .second_pass import Spool


class Passes:
    """Fills `predictions`. With `keeps_features`, the plain views' features stay in memory."""

    def __init__(
        self,
        model: Method,
        loader: BatchLoader,
        predictions: Predictions,
        tell: Callable[[str], None],
        keeps_features: bool = False,
    ) -> None:
        self.model, self.loader, self.predictions, self.tell = model, loader, predictions, tell
        self.keeps_features = keeps_features
        self._rows: list[np.ndarray] = []
        self._features: list[Tensor] = []

    def features(self) -> tuple[np.ndarray, Tensor]:
        """The rows in rising order, with their features."""
        order = (rows := np.concatenate(self._rows)).argsort()
        return rows[order], torch.cat(self._features)[torch.from_numpy(order)]

    def stream(self, adapt: bool, twice: bool = False) -> None:
        spool = Spool() if twice and not self.model.tunes_image_tower else None

        def first(batch: Batch) -> None:
            if spool:
                spool.add(batch)
            if self.keeps_features and 'features' in batch:
                self._keep(batch, self.model.plain_view(batch['features']).clone())
            self._predict(batch, adapt)

        self._play(self.loader, first)
        if twice:
            self._play(spool or self.loader, lambda batch: self._predict(batch, adapt=False))

    def at_once(self) -> None:
        """Encode every image, and then fit. Until then, the unfitted model predicts."""

        def keep(batch: Batch) -> None:
            self._keep(batch, batch['features'])
            self._predict(batch, adapt=False)

        self._play(self.loader, keep)
        self._fit(self.model.fit)

    def settle_and_fit(self, model: AutoTower) -> None:
        """As `AutoTower.fit`, with one batch of pixels in memory at a time."""

        def tune(batch: Batch) -> None:
            model.step(batch['pixels'])

        def keep(batch: Batch) -> None:
            self._keep(batch, model.encode(batch['pixels']))
            before = model.predict_untouched(batch['pixels']).argmax(dim=-1)
            self.predictions.zero_shot[batch['samples'][:, 1]] = before.cpu().numpy()

        self.tell('Choosing a filter and tuning the tower, on the first of the images.')
        self._play(self.loader, tune, enough=lambda: model.settled)
        model.check_latest_updates()
        self.tell('Classifying.')
        self._play(self.loader, keep)
        self._fit(model.fit_features)

    def _fit(self, fit: Callable[[Tensor], Tensor]) -> None:
        if not self._rows:
            return
        logits = fit(torch.cat(self._features)).cpu().split([len(rows) for rows in self._rows])
        for rows, part in zip(self._rows, logits, strict=True):
            before, samples = self.predictions.zero_shot[rows], [DataSample() for _ in rows]
            samples = with_predictions(samples, part.softmax(dim=-1), torch.tensor(before))
            self.predictions.record(rows, samples)

    def _keep(self, batch: Batch, features: Tensor) -> None:
        self._rows.append(batch['samples'][:, 1])
        self._features.append(features)

    def _predict(self, batch: Batch, adapt: bool) -> None:
        self.predictions.record(batch['samples'][:, 1], self.model.test_step(batch, adapt))

    def _play(
        self, batches: Any, take: Callable[[Batch], None], enough: Callable[[], bool] | None = None
    ) -> None:
        with StopRequest().listening() as stop:
            drive(batches, take, Progress(len(self.predictions.paths), self.tell), stop, enough)
        stop.raise_if_asked()
