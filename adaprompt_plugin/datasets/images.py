"""Any image that Pillow opens, as the 8-bit RGB that a person would see."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import UserError, first_line

MAX_PIXELS = 250_000_000

Source = str | os.PathLike[str] | np.ndarray | Image.Image


@cache
def _extensions() -> frozenset[str]:
    known = Image.registered_extensions()
    only_recognised = {'BUFR', 'GRIB', 'HDF5', 'MPEG', 'EPS', 'WMF'}  # Pillow cannot decode these.
    readable = {*Image.OPEN, 'MPO'} - only_recognised
    return frozenset(extension for extension, kind in known.items() if kind in readable)


def is_image_name(name: str) -> bool:
    return not name.startswith('.') and Path(name).suffix.lower() in _extensions()


def read_image(source: Source, upright: bool = True) -> Image.Image:
    """`source` is a path, a PIL image, or an RGB array. `upright` applies EXIF rotation."""
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    try:
        if isinstance(source, Image.Image):
            return _decode(source, upright)
        with _own_pixel_limit(), Image.open(source) as image:
            return _decode(image, upright)
    except Exception as error:  # Each decoder has errors of its own.
        if isinstance(error, Image.UnidentifiedImageError):
            cause = 'it is not an image that Pillow opens'
        else:
            cause = getattr(error, 'strerror', None) or first_line(error)
        raise UserError(f'Cannot read {source}: {cause}.') from error


def _decode(image: Image.Image, upright: bool) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise UserError(
            f'{image.width} x {image.height} is past the limit of {MAX_PIXELS:,} pixels'
        )
    return _to_rgb(ImageOps.exif_transpose(image) if upright else image)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    colour = array.ndim == 3 and array.shape[-1] in (3, 4)
    if array.dtype not in (np.uint8, np.uint16) or not (colour or array.ndim == 2):
        raise UserError(
            f'An image array is uint8 or uint16, (height, width) or (height, width, 3 or 4), '
            f'not {array.dtype} {array.shape}.'
        )
    return Image.fromarray(array if array.dtype == np.uint8 else _to_bytes(array, 65535))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(('I', 'F')):  # Pillow's own conversion clips these at 255.
        values = np.nan_to_num(np.asarray(image))
        ranges = (65535,) if image.mode.startswith('I;16') else (1, 255, 65535)
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = Image.fromarray(_to_bytes(values, white))
    if image.has_transparency_data:
        paper = Image.new('RGBA', image.size, 'white')
        image = Image.alpha_composite(paper, image.convert('RGBA'))
    return image.convert('RGB')


def _to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


@contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Pillow's limit is below the 200 megapixels of some phones."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
