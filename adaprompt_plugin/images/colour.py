"""Converting an ICC profile or HEIF's colour codes to sRGB, which CLIP was trained on."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from ..utils.notices import warn_once

MODE_OF_SPACE = {'GRAY': 'L', 'RGB ': 'RGB', 'CMYK': 'CMYK'}
# From linear light under these primaries to linear sRGB.
BT_2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
DISPLAY_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
PRIMARIES = {9: BT_2020, 11: DISPLAY_P3, 12: DISPLAY_P3}
PQ, HLG = 16, 18  # The two transfer curves for high dynamic range.


def to_srgb(image: Image.Image, profile: bytes | None, name: str) -> Image.Image:
    """Convert an opaque image. Like a viewer, we ignore a profile for another colour space."""
    if image.mode not in MODE_OF_SPACE.values():
        image = image.convert('L' if image.mode == '1' else 'RGB')
    try:
        if profile and (transform := _transform(profile, image.mode)):
            return transform.apply(image)
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        warn_once('profile', f'{name} has a damaged colour profile, so sRGB is assumed.')
    return image.convert('RGB')


def from_coded_colours(image: Image.Image, primaries: int, curve: int) -> Image.Image:
    """Convert by HEIF's colour codes. Values above diffuse white or outside sRGB are clipped."""
    if primaries not in PRIMARIES and curve not in (PQ, HLG):
        return image
    light = _linear(np.arange(256, dtype=np.float32) / 255, curve)[np.asarray(image)]
    light = (light @ np.array(PRIMARIES.get(primaries, np.eye(3)), np.float32).T).clip(0, 1)
    coded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Image.fromarray((255 * coded).round().astype(np.uint8))


def _linear(signal: np.ndarray, curve: int) -> np.ndarray:
    """Linear light, where 1 is the diffuse white of ITU-R BT.2408."""
    if curve == PQ:
        root = signal ** (1 / 78.84375)
        share = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578)
        return share * 10_000 / 203
    if curve == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return (np.where(signal <= 0.5, signal**2 / 3, bright) / 0.26496) ** 1.2
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform to sRGB. It is None for sRGB variants, where it would only add noise."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if MODE_OF_SPACE.get(source.profile.xcolor_space) != mode:
        return None
    transform = ImageCms.buildTransform(source, ImageCms.createProfile('sRGB'), mode, 'RGB')
    # We skip levels near zero, where sRGB's steep curve magnifies a profile's rounding.
    levels = np.arange(32, 256, 24, dtype=np.uint8)
    grid = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    greys = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, -1, 3)
    probe = Image.fromarray(np.hstack([grid, greys])).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert('RGB'))
    return transform if np.abs(change).max() > 2 else None
