"""Which images of a stream a method holds, and how many of them under their true label.

A sample is known by a fingerprint of its values, so a method needs no numbers and sees no labels.
All is noted in columns of the stream, which snapshots carry across ranks and restarts.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..buffers.held import Held
from ..methods import Method
from ..methods.core.guard import checked_inputs
from ..streams.loader import Batch
from ..streams.plan import Stream

INTERVAL = 16  # The least images between two looks, which bounds the cost at small batches.
VALUES = 64  # Of a sample, for its fingerprint.
MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=VALUES) | 1
# Zero stands for unknown, as it must for the part of a stream that an earlier release played.
COLUMNS = dict(
    fingerprint=np.int64,
    taken=np.bool_,  # Whether the image was ever held.
    taken_right=np.bool_,  # And under its true label, at first.
    held=np.int32,  # How many were held after this image, if there was a look.
    held_right=np.int32,
)


def note_purity(stream: Stream, model: Method, batch: Batch) -> None:
    """Call it once the batch is recorded."""
    if (held := model.held_samples()) is None:
        return
    add_columns(stream)
    start, end = stream.edges[stream.position - 1], stream.images_done
    inputs = checked_inputs(model, batch['pixels' if model.tunes_image_tower else 'features'])
    plain = inputs[:, 0] if inputs.ndim == 3 else inputs
    stream.columns['fingerprint'][start:end] = _fingerprints(plain)
    if len(held.labels) and (stream.finished or start // INTERVAL < end // INTERVAL):
        _match(stream, held)


def add_columns(stream: Stream) -> None:
    for name in COLUMNS.keys() - stream.columns.keys():
        stream.columns[name] = np.zeros(len(stream.samples), COLUMNS[name])


def _match(stream: Stream, held: Held) -> None:
    """Samples that were not in this stream, such as a checkpoint's, do not count."""
    columns, end = stream.columns, stream.images_done
    ours, seen = _fingerprints(held.samples), columns['fingerprint'][:end]
    candidates = np.flatnonzero(pd.Index(seen).isin(ours) & (seen != 0))
    latest = pd.Series(candidates, seen[candidates]).groupby(level=0).last()
    found = latest.index.get_indexer(ours)
    places = latest.to_numpy()[found[found >= 0]]
    right = torch.as_tensor(held.labels).cpu().numpy()[found >= 0] == stream.samples[places, 2]

    new = ~columns['taken'][places]
    columns['taken'][places], columns['taken_right'][places[new]] = True, right[new]
    columns['held'][end - 1], columns['held_right'][end - 1] = len(places), right.sum()


def _fingerprints(samples: Tensor | Sequence[Tensor]) -> np.ndarray:
    step = samples[0].numel() // VALUES | 1  # Odd, so as not to stay in one column of an image.
    if isinstance(samples, Tensor):
        values = samples.reshape(len(samples), -1)[:, ::step][:, :VALUES]
    else:
        values = torch.stack([sample.flatten()[::step][:VALUES].cpu() for sample in samples])
    bits = values.detach().float().cpu().contiguous().numpy().view(np.int32)
    return bits @ MULTIPLIERS[: bits.shape[1]]
