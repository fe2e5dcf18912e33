"""Whether two images are the same picture, by their fingerprints or else by their features."""

from collections.abc import Sequence

import torch
from torch import Tensor

PIXELS = 'pixels:'  # The prefix of the fingerprint of an image that has no file.
ROUNDING = 2e-5  # The largest distance between two float32 encodings of one image.
MOST_PAIRS = 2**22  # The number of distances that are in memory at once.


def same_pictures(
    features: Tensor, fingerprints: Sequence[str], known: Tensor, known_fingerprints: Sequence[str]
) -> Tensor:
    """For each image, the row of the last `known` one that is the same picture, or -1.

    Two files are compared by their fingerprints, and so are two arrays. A fingerprint is empty if
    only the unit feature was given. Any other pair is one picture if the features are equal.
    """
    last = {fingerprint: row for row, fingerprint in enumerate(known_fingerprints) if fingerprint}
    rows = torch.tensor([last.get(own, -1) for own in fingerprints], dtype=torch.long)
    kinds, known_kinds = _kinds(fingerprints), _kinds(known_fingerprints)
    for kind in kinds.unique():
        own = (kinds == kind).nonzero()[:, 0]
        others = ((known_kinds != kind) | (known_kinds == 0)).nonzero()[:, 0]
        for part in own.split(MOST_PAIRS // len(others) + 1) if len(others) else ():
            # In float32, the rounding error would exceed the distance between close points.
            points = features[part].cpu().double(), known[others].cpu().double()
            equal = torch.where(torch.cdist(*points) <= ROUNDING, others, -1)
            rows[part] = rows[part].maximum(equal.amax(dim=1))
    return rows.to(known.device)


def _kinds(fingerprints: Sequence[str]) -> Tensor:
    """The kind of each fingerprint: 0 if it is empty, 1 for a file, and 2 for an array."""
    return torch.tensor([bool(own) + own.startswith(PIXELS) for own in fingerprints]).long()
