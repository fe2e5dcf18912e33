"""A stream is the images between two complete resets. It is never split between ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Stream:
    """A stream's images and batches, and the predictions so far."""

    number: int
    samples: np.ndarray  # (domain, row, label) of each image, in order
    edges: list[int]  # Batch i is samples[edges[i] : edges[i + 1]].
    resets: set[int]  # The batches before which the method is reset.
    position: int = 0  # The number of batches that are done.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    state: dict[str, Any] | None = None  # The method's state at `position`.
    peak_memory: int = 0
    stored_images: int = 0
    loading_seconds: float | None = 0  # Time to read and encode. Older snapshots lack it.

    @property
    def finished(self) -> bool:
        return self.position == len(self.edges) - 1

    @property
    def images_done(self) -> int:
        return self.edges[self.position]

    @property
    def images_left(self) -> int:
        return len(self.samples) - self.images_done

    def batches(self) -> list[np.ndarray]:
        return np.split(self.samples, self.edges[1:-1])

    def record(self, **values: np.ndarray) -> None:
        """Record one batch's values, one for each image."""
        batch = slice(*self.edges[self.position : self.position + 2])
        for name, value in values.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((len(self.samples), *value.shape[1:]), value.dtype)
            self.columns[name][batch] = value
        self.position += 1


def plan_streams(
    segments: Mapping[str, np.ndarray], batch_size: int, reset: bool, reset_is_complete: bool
) -> list[Stream]:
    parts = list(segments.values())
    groups = [[part] for part in parts] if reset and reset_is_complete else [parts]
    streams = []
    for number, group in enumerate(groups):
        edges, resets = [0], set()
        for part in group:
            start = edges[-1]
            if reset and start:
                resets.add(len(edges) - 1)
            edges += [*range(start + batch_size, start + len(part), batch_size), start + len(part)]
        streams.append(Stream(number, np.concatenate(group), edges, resets))
    return streams


def assign_to_ranks(streams: Sequence[Stream], ranks: int) -> list[list[Stream]]:
    """Assign each unfinished stream, longest first, to the rank with the least work."""
    assigned: list[list[Stream]] = [[] for _ in range(ranks)]
    for stream in sorted(streams, key=lambda stream: -stream.images_left):
        if not stream.finished:
            min(assigned, key=lambda share: sum(other.images_left for other in share)).append(
                stream
            )
    return [sorted(share, key=lambda stream: stream.number) for share in assigned]


def join(streams: Sequence[Stream]) -> dict[str, np.ndarray]:
    """Concatenate the columns of finished streams."""
    domain, row, label = np.concatenate([stream.samples for stream in streams]).T
    columns = {
        name: np.concatenate([s.columns[name] for s in streams]) for name in streams[0].columns
    }
    return dict(domain=domain, row=row, label=label, **columns)
