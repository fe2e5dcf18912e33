"""Scaling values of more than 8 bits to bytes. A file seldom says which value is white."""

from collections.abc import Mapping

import numpy as np

from ..utils.notices import warn_once

WHITES = tuple(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16))
OVERSHOOT = 1.25  # Resizing and sharpening push floats this far past their range.
NO_DATA = -9999  # Maps and satellite images mark missing data with this, or with huge floats.

Ends = tuple[float, float]  # The values of black and white.


class Ranges(dict[str, Ends]):
    """The black and white levels for each value type. All images of a run share them."""

    def widened(self, *others: Mapping[str, Ends]) -> 'Ranges':
        """The narrowest ranges that hold these and the others."""
        ranges = Ranges(self)
        for kind, (black, white) in (item for other in others for item in other.items()):
            low, high = ranges.get(kind, (black, white))
            ranges[kind] = min(low, black), max(high, white)
        return ranges

    def ends(self, values: np.ndarray, name: str) -> Ends:
        """The levels for an image with these valid values. We warn if the range is a guess."""
        own, kind = _guess_range(values), _kind(values)
        black, white = self.get(kind, own)
        if kind == 'float' and own == (0, 1) and white >= 255:  # This image has its own source.
            return own
        if (black, white) != (0, 1 if kind == 'float' else 65535):
            warn_once(
                f'range of {kind}, {white if white in WHITES else "other"}, {black < 0}',
                f'{name} does not state its range: {black:,.10g} is assumed to be black and '
                f'{white:,.10g} white. If that is wrong, save it with 8 bits.',
            )
        elif white == 65535 and values.size and _has_hot_pixels(values):
            warn_once(
                'hot pixels',
                f'{name} is nearly black, since its few bright values are assumed to count. If '
                'they are hot pixels, save it with 8 bits.',
            )
        return black, white

    def note(self, kind: str, ends: Ends) -> None:
        """Note that an image needs this range. Only `Survey` records it."""


class Survey(Ranges):
    """Pass this to `read_image`, and it records the range that the image needs."""

    def ends(self, values: np.ndarray, name: str) -> Ends:
        ends = _guess_range(values)
        if values.any():
            self.note(_kind(values), ends)
        return ends

    def note(self, kind: str, ends: Ends) -> None:
        self[kind] = float(ends[0]), float(ends[1])


def _kind(values: np.ndarray) -> str:
    return 'float' if values.dtype.kind == 'f' else values.dtype.name


def to_bytes(values: np.ndarray, name: str, ranges: Ranges, white: float | None) -> np.ndarray:
    """Scale (height, width) or (height, width, channels). `white` is what the file states."""
    black = 0.0
    known = values != NO_DATA
    if values.dtype.kind == 'f':
        known &= np.abs(values) < np.float32(1e30)  # False for NaN too.
    if white is None:
        coloured = values[..., :3] if values.ndim == 3 else values
        black, white = ranges.ends(coloured[known[..., :3] if values.ndim == 3 else known], name)
    floats = np.where(known, values, 0).astype(np.float32)
    scaled = np.where(known, (floats - black) * (255 / (white - black)), 0)
    if values.ndim == 3 and values.shape[-1] == 4:  # Alpha may have a wider range than colour.
        scaled[..., 3] = floats[..., 3] * (255 / max(white, floats[..., 3].max()))
    return scaled.round().clip(0, 255).astype(np.uint8)


def _has_hot_pixels(values: np.ndarray) -> bool:
    """Whether all but a few of the values that are not black fit into 12 bits."""
    return bool(0 < np.count_nonzero(values > 4095) < np.count_nonzero(values) / 100)


def _guess_range(values: np.ndarray) -> tuple[float, float]:
    """The narrowest usual range that holds the values, or else their own."""
    floats = values.dtype.kind == 'f'
    values = values[values != 0]  # A black background says nothing of the range.
    if not values.size:
        return 0, 1 if floats else 65535
    low = float(np.quantile(values, 0.01, method='higher'))
    # Float outliers are common and ignored. A few bright integers may be real stars or lamps.
    high = float(np.quantile(values, 0.99, method='lower') if floats else values.max())
    slack = OVERSHOOT if floats else 1
    if low < -(OVERSHOOT - 1) * high:
        signed = ((-1, 1), (-128, 127), (-32768, 32767))
        extent = max(-low, high)
        fitting = (ends for ends in signed if -ends[0] / 4 < extent <= -ends[0] * slack)
        return next(fitting, (low, max(high, 0)))
    if floats and OVERSHOOT < high < 32 and (values % 1).any():  # Such as high dynamic range.
        return 0, min(float(values.max()), high * OVERSHOOT)
    if not floats and 255 < high <= 65535 and not ((values % 257).any() and (values % 256).any()):
        return 0, 65535  # 8 bits spread over 16, however dark the picture is.
    usual = [white for white in WHITES if high <= white * slack]
    wide = [white for white in (2**31 - 1, 2**32 - 1) if white / 4 < high <= white]
    white = min(usual + wide, default=high)
    return 0, white if floats else min(white, np.iinfo(values.dtype).max)
