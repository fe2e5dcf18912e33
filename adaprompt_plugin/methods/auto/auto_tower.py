"""AutoTower: `auto` with input filters and a tuned tower. See docs/methods/auto_tower.md."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import membership
from ...registry import MODELS
from ...utils.errors import UserError, require_finite, require_number
from ..core.fitting import FolderFit, SampleReader
from ..core.guard import guarded
from ..core.model import Cfg
from .auto import STAGE_LIST, Auto
from .change import ShiftDetector
from .own_size import own_height
from .self_training import SelfTraining, class_directions, is_varied
from .treatment import Names, Treatment

HORIZON = 10_000  # The budget is averaged over this many images, and is spent on the first ones.
LEAST_SPARE = 0.025  # The part of the budget that is needed to choose filters.
CHOOSING_COST = 0.55  # Filters are compared on smaller images, at no more than this cost each.
BACKWARD_COST = 1.2  # The cost of a backward pass, relative to a forward pass.
PROBE = 64  # This many first images start the filters' trials, and then monitor tuning.
BATCH, FEWEST = 32, 8  # The usual and the smallest number of images in an update.
CHUNK = 16  # The number of images whose activations are in memory at once.
PATIENCE = 256  # The method has settled after this many images in a row without an update.
STALE = 256  # While tuning, the stages keep this many features, plus half of those tuned on.
# A taught image's feature would go stale as the tower is tuned. And damaged images give little
# evidence at first, so restraint would withhold the pseudo-labels that repair them.
LEFT_OUT = 'TaughtLabels', 'Restraint', 'Doubt'
STAGES = tuple(stage for stage in STAGE_LIST if stage['type'] not in LEFT_OUT)


@MODELS.register_module()
class AutoTower(Auto):
    """Filters each image, tunes the normalisation layers while that helps, and detects shifts.

    Args:
        budget: The compute per image, in forward passes, averaged over the first 10,000 images of a
            domain. Below 1, the tower gets smaller images.
    """

    tunes_image_tower = True
    remembered = (
        *Auto.remembered,
        *(
            'watch',
            'changes',
            'probe',
            'probe_filters',
            'treatment',
            'spent',
            'course',
            'optimizer',
        ),
    )
    saved_options = ('budget',)

    def __init__(
        self,
        backbone: Cfg,
        budget: float = 1.16,
        stages: Sequence[Cfg] = STAGES,
        probes: int = 32,
        **kwargs: Any,
    ) -> None:
        require_number('budget', budget)
        super().__init__(backbone, stages=stages, probes=probes, **kwargs)
        self.budget, self.costs = budget, self.backbone.costs_by_side()
        if not (sides := [s for s, cost in self.costs.items() if cost + LEAST_SPARE <= budget]):
            least = min(self.costs.values()) + LEAST_SPARE + 0.005
            raise UserError(f'With this backbone, budget must be at least {least:.2f}.')
        cheap = [side for side, cost in self.costs.items() if cost <= CHOOSING_COST]
        self.side, self.trial_side = sides[0], min([sides[0], *cheap[:1]])
        self.unfreeze(self.backbone.norm_parameters())

    def start(self) -> None:
        super().start()
        self.watch, self.changes = ShiftDetector(), 0
        self._begin()

    def _begin(self) -> None:
        self.probe = torch.empty(0, dtype=torch.uint8, device=self.backbone.device)
        self.probe_filters: Names = []  # They stay fixed, so that only tuning changes the probe.
        self.treatment, self.spent, self.course = Treatment(), 0.0, SelfTraining()
        self.optimizer = self.build_optimizer(dict(type='Adam'))

    @property
    def settled(self) -> bool:
        """Whether more of a shuffled set would change the tower no further."""
        return self.course.outcome is not None or self.course.passed_over >= PATIENCE

    def _step(self, pixels: Tensor) -> Tensor:
        require_finite(images := self._rgb(pixels))
        # The stages supply the pseudo-labels, so we split a large batch to refit them often.
        return torch.cat([self._step_on(part) for part in images.split(PROBE)])

    def _step_on(self, images: Tensor) -> Tensor:
        if self.watch.detects_shift(images):
            self._start_again()  # This batch may mix two domains, so the probe starts after it.
        elif len(self.probe) < PROBE:
            self._add_to_probe(images)
        else:
            self._try_filters(images, self._left())
        tuning = not self.course.outcome
        features = torch.cat([self._learn_from(part) for part in images.split(BATCH)])
        if tuning and self.course.outcome == 'harm':
            with torch.no_grad():
                features = self._encode(self._filtered(images))
        return super()._step(features)

    def _fits_rarely(self) -> bool:
        """After tuning has ended, a fit for every batch costs a tenth more and adds little."""
        return super()._fits_rarely() or self.course.outcome is not None

    def _rescorer(self) -> Callable[[Tensor], Tensor]:
        return self.classify  # The stages get features, which `_step_on` has already encoded.

    def _predict(self, pixels: Tensor) -> Tensor:
        return super()._predict(self.plain_view(pixels))

    def plain_view(self, inputs: Tensor) -> Tensor:
        return self._encode(self._filtered(self._rgb(inputs))) if inputs.ndim == 4 else inputs

    def classify_untouched(self, pixels: Tensor) -> Tensor:
        with self.tuned_parameters.untouched():
            return self.zero_shot(self.backbone.features(pixels))

    def fit(self, features: Tensor, batch_size: int = 64, seed: int = 0) -> Tensor:
        """Settle on a seeded shuffle of these pixels, and then fit all their features at once."""
        pixels = torch.as_tensor(features)
        order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(seed))

        def read_sample(take: Callable[[Tensor], None], enough: Callable[[], bool]) -> None:
            for rows in order.split(batch_size):
                # We always take one batch, since these images may be a new domain.
                take(pixels[rows])
                if enough():
                    break

        (fit := self.folder_fit(batch_size, seed)).prepare(read_sample)
        parts = [fit.encode(part) for part in pixels.split(batch_size)]
        return fit.finish(torch.cat(parts)) if len(pixels) else self.predict(pixels)

    def folder_fit(self, batch_size: int, seed: int) -> FolderFit:
        return SettleAndFit(self)

    def check_latest_updates(self) -> None:
        """Check the updates since the last check, so that no unchecked weights encode a set."""
        if not self.course.outcome and self.course.images > self.course.checked_at:
            self._check(last=False)

    @torch.no_grad()
    def fit_features(self, features: Tensor) -> Tensor:
        """Like `Auto.fit`, for features from the current filters and tower."""
        if self.course.images:
            self.stage_chain.features = features[:0]
        return self._fit(features)

    def own_classifier(self) -> None:  # type: ignore[override]
        return None

    def findings(self) -> dict[str, Any]:
        filters = {symptom: name for symptom, name in self.treatment.chosen.items() if name}
        tower: dict[str, Any] = dict(filter=statistics.mode(self.probe_filters or [None]))
        tower |= dict(filters=filters, side=self.side, changes=self.changes)
        tower |= dict(tuned_on=self.course.images, outcome=self.course.outcome)
        return dict(super().findings(), tower=tower)

    def _start_again(self) -> None:
        if any(self.treatment.chosen.values()) or self.course.images:
            self.tuned_parameters.assign(self.tuned_parameters.first_values)
            self.stage_chain.start(self.stage_chain.text)
        super().start()
        self.changes += 1
        self._begin()

    @torch.no_grad()
    def _add_to_probe(self, images: Tensor) -> None:
        self.probe = torch.cat([self.probe, images.round().clamp(0, 255).byte()])[:PROBE]
        if len(self.probe) < PROBE:
            return
        self.treatment.height = own_height(probe := self.probe.float())
        self._try_filters(probe, math.inf)
        self.probe_filters = self.treatment.filters_for(probe)
        if any(self.probe_filters):
            self.stage_chain.start(self.stage_chain.text)
        if self._left() < self.costs[self.side] * PROBE:
            self.course.outcome = 'budget'
        else:
            self.course.expect(self._probe_logits(), self.tuned_parameters.values())

    @torch.no_grad()
    def _try_filters(self, images: Tensor, allowance: float) -> None:
        encode, cost = partial(self._encode, side=self.trial_side), self.costs[self.trial_side]
        self.spent += cost * self.treatment.try_filters(images, encode, self.text, allowance / cost)

    def _learn_from(self, images: Tensor) -> Tensor:
        """Return the images' features. While the tower is being tuned, also make one update."""
        chain, course, images = self.stage_chain, self.course, self._filtered(images)
        with torch.no_grad():
            ready = len(self.probe) == PROBE <= len(chain.features) and len(images) >= FEWEST
            if course.outcome or not ready or not is_varied(self._teacher(chain.features[-PROBE:])):
                course.passed_over += len(images)
                return self._encode(images)
            directions = class_directions(chain.features, self._teacher(chain.features), self.text)
        features = []
        for part in images.tensor_split(math.ceil(len(images) / CHUNK)):
            features.append((encoded := self._encode(part)).detach())
            pull = self._teacher(features[-1]) @ directions
            (-((encoded - encoded.mean(dim=0)) * pull).sum() / BATCH).backward()
        self.optimizer.param_groups[0]['lr'] = course.rate * len(images) / BATCH
        self.descend(None, self.optimizer)
        self.spent += BACKWARD_COST * len(images) * self.costs[self.side]
        course.images, course.passed_over = course.images + len(images), 0
        chain.features = chain.features[-(STALE + course.images // 2) :]
        if (last := self._left() < 0) or course.check_is_due:
            self._check(last)
        return torch.cat(features)

    @torch.no_grad()
    def _check(self, last: bool) -> None:
        self.tuned_parameters.assign(
            self.course.check(self._probe_logits(), self.tuned_parameters.values(), last)
        )
        if self.course.outcome == 'harm':
            self.stage_chain.start(self.stage_chain.text)

    def _probe_logits(self) -> Tensor:
        """The probe's logits. The size and the texts are fixed, so only tuning changes them."""
        self.spent += PROBE * self.costs[self.side]
        return self.zero_shot(
            self._encode(self.treatment.apply(self.probe.float(), self.probe_filters))
        )

    def _left(self) -> float:
        """The budget, less what tuning needs for a check now, one more update, and its check."""
        cost = self.costs[self.side]
        reserved = 0 if self.course.outcome else cost * (2 * PROBE + BACKWARD_COST * BATCH)
        return HORIZON * (self.budget - cost) - self.spent - reserved

    def _teacher(self, features: Tensor) -> Tensor:
        return membership(self.stage_chain.classify(features, self.text_logits(features)))

    def _rgb(self, pixels: Tensor) -> Tensor:
        if not pixels.is_floating_point():
            return pixels.float()
        return 255 * (pixels.float() * self.backbone.std + self.backbone.mean)  # type: ignore[operator]

    def _filtered(self, images: Tensor) -> Tensor:
        return self.treatment.apply(images, self.treatment.filters_for(images))

    def _encode(self, images: Tensor, side: int | None = None) -> Tensor:
        if (side := side or self.side) != next(iter(self.costs)):
            images = F.interpolate(images, side, mode='bicubic', antialias=True)
        return self.backbone.features((images / 255 - self.backbone.mean) / self.backbone.std)  # type: ignore[operator]


class SettleAndFit(FolderFit):
    """Settles the filters and the tower on a sample, and then keeps only each image's feature."""

    def __init__(self, model: AutoTower) -> None:
        super().__init__(model.fit_features)
        self.model = model

    def prepare(self, read_sample: SampleReader) -> None:
        def tune(pixels: Tensor) -> None:
            self.model.step(pixels)

        read_sample(tune, lambda: self.model.settled)
        self.model.check_latest_updates()

    def encode(self, inputs: Tensor) -> Tensor:
        return guarded(self.model, self.model.plain_view, inputs, learn=False)
