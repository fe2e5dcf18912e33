"""The features of fixed texts kept on disk, beside those of images."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import UserError
from ...utils.files import digest, features_dir
from ...utils.shards import Shards


def through_cache(
    encoder: Any, dim: int, texts: Iterable[bytes], encode: Callable[[list[int]], Tensor]
) -> Tensor:
    """The features of `texts`, on the CPU. `encode` gets the rows that the cache lacks.

    `encoder` holds plain values for all else that the features depend on.
    """
    shards = Shards(features_dir() / f'texts-{digest(encoder)}', '.features', ('<f4', dim))
    keys = [hashlib.sha256(text).digest()[:16] for text in texts]
    known = {key: found for key in keys for found in shards.find(key)}
    if missing := {key: row for row, key in enumerate(keys) if key not in known}:
        features = encode(list(missing.values())).cpu().numpy()
        known.update(entries := list(zip(missing, features, strict=True)))
        with suppress(UserError):  # A cache that cannot be written costs only time.
            shards.write(entries)
    return torch.from_numpy(np.stack([known[key] for key in keys]))
