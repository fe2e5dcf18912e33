"""Dividing a folder into parts that are fitted one at a time, so that memory stays bounded.

Each part is a fair sample of the folder, and gets the whole method. An image that only repeats
another, its leader, is left out of the fit and follows it.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import map_reduce
from torch import Tensor

from ..images.sources import Source, clip_of
from ..methods import Method
from ..methods.core.guard import in_float32
from ..methods.core.state import State

MOST_IMAGES, MOST_LOGITS = 200_000, 2**24  # In one part.
ALIKE = 0.95  # Two frames of a clip whose features have this cosine show the same thing.
LATEST = 256  # A frame is compared with this many of the latest leaders of its clip.
CHUNK = 512

Reader = Callable[[np.ndarray], Tensor]


class Parts:
    """Iterating gives the rows of each part. `leaders[row]` is `row` for those that are fitted.

    Args:
        read: Gives the features of some rows.
        fingerprint: Gives that of a row. It decides the parts, so the order of `rows` does not.
        clips: The rows of each video, in the order of time.
    """

    def __init__(
        self,
        model: Method,
        rows: np.ndarray,
        read: Reader,
        fingerprint: Callable[[int], str],
        clips: Iterable[np.ndarray] = (),
    ) -> None:
        self.model, self.rows, self.read = model, rows, read
        self.leaders = np.arange(rows.max(initial=-1) + 1)
        for frames in clips:
            self.leaders[frames] = list(_leading_frames(frames, read))
        fitted = rows[self.leaders[rows] == rows]
        size = min(MOST_IMAGES, MOST_LOGITS // len(model.classes))
        if len(fitted) > size:
            fitted = self._shuffled_without_copies(fitted, fingerprint)
        self._parts = np.array_split(fitted, math.ceil(len(fitted) / size)) if len(rows) else []

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._parts)

    def fitted(self, fit: Callable[[Tensor], Tensor]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The logits of all the rows, some at a time. The model keeps its fit to the last part."""
        start = State(self.model).get() if len(self._parts) > 1 else None
        for part in self:
            if start:
                State(self.model).set(start)
            yield from self._with_followers(part, fit(self.read(part)).cpu())

    def _with_followers(
        self, part: np.ndarray, logits: Tensor
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        for at in range(0, len(part), CHUNK):
            yield part[at : at + CHUNK], logits[at : at + CHUNK].clone()
        places = np.full(len(self.leaders), -1)
        places[part] = np.arange(len(part))
        leaders = self.leaders[self.rows]
        followers = self.rows[(leaders != self.rows) & (places[leaders] >= 0)]
        for at in range(0, len(followers), CHUNK):
            leaders = self.leaders[rows := followers[at : at + CHUNK]]
            # A fixed camera's frames are all alike, so what little tells them apart has to count.
            difference = self._lasting_logits(rows) - self._lasting_logits(leaders)
            yield rows, logits[places[leaders]] + difference

    def _lasting_logits(self, rows: np.ndarray) -> Tensor:
        """As `predict`, which takes no features from a method that tunes the image tower."""
        with in_float32(self.model):
            features = F.normalize(self.read(rows).float())
            logits, chain = self.model.text_logits(features), self.model.stage_chain
            return (chain.classify(features, logits) if chain else logits).cpu()

    def _shuffled_without_copies(
        self, rows: np.ndarray, fingerprint: Callable[[int], str]
    ) -> np.ndarray:
        keys = [hashlib.sha256(fingerprint(row).encode()).digest()[:16] for row in rows.tolist()]
        _, first, place = np.unique(np.array(keys, 'S16'), return_index=True, return_inverse=True)
        originals = np.arange(len(self.leaders))
        originals[rows] = rows[first][place]
        self.leaders = originals[self.leaders]
        return rows[first]


def frames_by_clip(images: Sequence[Source], rows: np.ndarray) -> list[np.ndarray]:
    """For each video, those of `rows` that are its frames."""
    clips = map_reduce(rows.tolist(), lambda row: clip_of(images[row]))
    return [np.array(frames) for clip, frames in clips.items() if clip is not None]


def _leading_frames(frames: np.ndarray, read: Reader) -> Iterator[int]:
    """For each frame, the earlier leader that is most like it, or else the frame itself."""
    rows: list[int] = []
    latest = read(frames[:1]).float().cpu()[:0]
    for at in range(0, len(frames), CHUNK):
        chunk = frames[at : at + CHUNK]
        for row, feature in zip(
            chunk.tolist(), F.normalize(read(chunk).float().cpu()), strict=True
        ):
            if rows and (cosines := latest @ feature).max() >= ALIKE:
                yield rows[int(cosines.argmax())]
            else:
                rows, latest = [*rows, row][-LATEST:], torch.cat([latest, feature[None]])[-LATEST:]
                yield row
