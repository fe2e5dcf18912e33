"""Tracks which images a method keeps in its buffer, and how many have the right pseudo-label.

We recognise a sample by a fingerprint of its values, so a method sees neither ids nor labels.
The counts are columns of the stream, so snapshots carry them across ranks and restarts.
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

INTERVAL = 16  # The fewest images between two checks. It bounds the cost of small batches.
VALUES = 64  # How many values of a sample go into its fingerprint.
MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=VALUES) | 1
# Zero means unknown. A stream that is resumed from a snapshot without these columns has zeros.
COLUMNS = dict(
    fingerprint=np.int64,
    taken=np.bool_,  # Whether the image was ever held.
    taken_right=np.bool_,  # Whether its first pseudo-label was right.
    held=np.int32,  # How many were held after this image, if the buffer was checked.
    held_right=np.int32,
)


def note_purity(stream: Stream, model: Method, batch: Batch) -> None:
    """Call this after the batch has been recorded."""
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
    step = samples[0].numel() // VALUES | 1  # An odd step does not stay in one column of pixels.
    if isinstance(samples, Tensor):
        values = samples.reshape(len(samples), -1)[:, ::step][:, :VALUES]
    else:
        values = torch.stack([sample.flatten()[::step][:VALUES].cpu() for sample in samples])
    bits = values.detach().float().cpu().contiguous().numpy().view(np.int32)
    return bits @ MULTIPLIERS[: bits.shape[1]]
