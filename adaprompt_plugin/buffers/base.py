"""What every buffer shares: the samples, and saving them."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.errors import require_count
from .held import Held


class Sample(NamedTuple):
    feature: Tensor
    label: int
    confidence: float


class Buffer:
    """Holds up to `capacity` samples, oldest first. A subclass's `offer` decides which to keep."""

    def __init__(self, capacity: int = 64, seed: int = 1) -> None:
        require_count('capacity', capacity)
        self.capacity = capacity
        self.seed = seed
        self.reset()

    def offer(self, sample: Sample) -> None:
        """Put `sample` into `self.samples`, or not. Draw from `self.random` only."""
        raise NotImplementedError

    def add(self, features: Tensor, labels: Tensor, confidences: Tensor) -> None:
        """Offer a batch in order, leaving out rows that are not finite."""
        finite = features.isfinite().flatten(1).all(dim=1) & confidences.isfinite()
        columns = features.detach().clone(), labels.tolist(), confidences.tolist(), finite.tolist()
        for feature, label, confidence, usable in zip(*columns, strict=True):
            if usable:
                self.offer(Sample(feature, label, confidence))

    def reset(self) -> None:
        self.samples: list[Sample] = []
        self.random = random.Random(self.seed)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def full(self) -> bool:
        return len(self) >= self.capacity

    def contents(self, device: torch.device | str = 'cpu') -> tuple[Tensor, Tensor]:
        """The stored features and their pseudo-labels."""
        features = torch.stack([sample.feature.to(device) for sample in self.samples])
        return features, torch.tensor([sample.label for sample in self.samples], device=device)

    def held_samples(self) -> Held:
        return Held([s.feature for s in self.samples], [s.label for s in self.samples])

    def state_dict(self) -> dict[str, Any]:
        samples = [(s.feature.clone(), s.label, s.confidence) for s in self.samples]
        return dict(samples=samples, random=self.random.getstate())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples = [Sample(*sample) for sample in state['samples'][-self.capacity :]]
        self.random.setstate(state['random'])
