"""A digest of every image of a domain, so that a sweep notices a change to any of them."""

import hashlib
import os
from contextlib import suppress
from typing import Any

import numpy as np

from ...datasets import Domain
from ...images.catalog import Catalog

MOST_READ = 20_000  # In a larger domain, such as ImageNet-C's, we hash only the file sizes.


def contents_digest(domain: Domain, catalog: Catalog) -> str:
    checksum = hashlib.sha256()
    for row in range(len(domain)):
        checksum.update(_identity(domain.images[row], catalog, len(domain) <= MOST_READ))
    catalog.save()
    return checksum.hexdigest()[:16]


def _identity(image: Any, catalog: Catalog, read: bool) -> bytes:
    if isinstance(image, np.ndarray):
        return image.tobytes()
    if read:
        return f'{catalog.fingerprint(image)},'.encode()
    with suppress(OSError):
        return f'{os.stat(image).st_size},'.encode()
    return b','
