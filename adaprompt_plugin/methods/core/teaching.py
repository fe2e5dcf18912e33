"""Teaching a method a user's labels."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...stages import TaughtLabels
from ...utils.errors import UserError
from .guard import checked_inputs, guarded

if TYPE_CHECKING:
    from .base import Method


class Teacher:
    """Gives labels to a method's `TaughtLabels` stage, and tells which images have one.

    An image is known by its fingerprint if the caller gives one, and otherwise by its feature.
    """

    def __init__(self, model: 'Method') -> None:
        self.model = model
        self.stage = model.stage_chain.taught if model.stage_chain else None

    @property
    def has_taught(self) -> bool:
        return bool(self.stage and len(self.stage.labels))

    def require_teachable(self) -> TaughtLabels:
        if not (self.stage and self.model.can_rescore):
            raise cannot_be_taught(type(self.model).__name__)
        return self.stage

    def teach(
        self, features: Tensor, labels: Sequence[int] | Tensor, fingerprints: Sequence[str] = ()
    ) -> None:
        def add_and_refit(features: Tensor) -> Tensor:
            self._add(labels, fingerprints, features)
            return self.model.refit_stages()

        guarded(self.model, add_and_refit, features, learn=False)

    def add(
        self, features: Tensor, labels: Sequence[int] | Tensor, fingerprints: Sequence[str] = ()
    ) -> None:
        """Give the stage these labels, for the next fit to learn from."""
        guarded(self.model, partial(self._add, labels, fingerprints), features, learn=False)

    def labels_of(self, features: Tensor, fingerprints: Sequence[str] = ()) -> Tensor:
        """The class that each of these images was taught, or -1."""
        if not (self.stage and self.has_taught):
            return torch.full((len(features),), -1)
        fingerprints = fingerprints or [''] * len(features)
        return self.stage.labels_of(checked_inputs(self.model, features), fingerprints).cpu()

    def _add(
        self, labels: Sequence[int] | Tensor, fingerprints: Sequence[str], features: Tensor
    ) -> Tensor:
        stage = self.require_teachable()
        numbers = _class_numbers(labels, len(features), len(self.model.classes))
        _refuse_conflicts(fingerprints, numbers.tolist())
        stage.add(features, numbers.to(features.device), fingerprints or [''] * len(features))
        self.model.updates += 1
        return features


def cannot_be_taught(name: str) -> UserError:
    return UserError(f'{name} cannot learn from labels. Use the method auto, which can.')


def _class_numbers(labels: Sequence[int] | Tensor, images: int, classes: int) -> Tensor:
    try:
        numbers = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        numbers = torch.empty(0)
    whole = not numbers.is_floating_point() and numbers.dtype != torch.bool
    if not whole or numbers.shape != (images,) or ((numbers < 0) | (numbers >= classes)).any():
        raise UserError(
            f'Give one class number from 0 to {classes - 1} for each of the {images} images.'
        )
    return numbers.long()


def _refuse_conflicts(fingerprints: Sequence[str], labels: Sequence[int]) -> None:
    given: dict[str, int] = {}
    for row, (fingerprint, label) in enumerate(zip(fingerprints, labels, strict=False)):
        if fingerprint and given.setdefault(fingerprint, label) != label:
            raise UserError(
                f'Image {row} is a copy of an earlier one with another label. Keep one.'
            )
