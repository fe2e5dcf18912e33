"""Decoding any image to the 8-bit sRGB that a viewer would show."""

import io
import os
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, ImageSequence, JpegImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from ..utils.errors import UserError, first_line
from .colour import from_coded_colours, to_srgb
from .depth import Ranges, Survey, to_bytes
from .full_depth import full_depth_values
from .opening import open_image
from .salvage import JPEG, PNG, salvage
from .sources import MAX_PIXELS, Source, check_array

pillow_heif.register_heif_opener()

DECODING = 2  # Raise this whenever some file starts to decode to different pixels.
DRAFT_MARGIN = 1.5  # JPEG's own reduction is coarse, so the usual resizing does the last part.
BOMBS = (Image.DecompressionBombError, Image.DecompressionBombWarning)


def read_image(
    source: Source,
    upright: bool = True,
    needed_side: int | None = None,
    ranges: Ranges = Ranges(),
    name: str | None = None,
) -> Image.Image:
    """Decode a path, a file's bytes, a PIL image or an RGB array.

    Without `upright`, orientation and colour profile are ignored, as in the benchmarks' own code.
    With `needed_side`, a JPEG is decoded at down to an eighth of its size, if that leaves enough.
    Values of more than 8 bits are scaled by `ranges`, or else by the image's own range.
    `name` is what messages call the image.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source, ranges)
    if name is None:
        name = f'an image of {len(source):,} bytes' if isinstance(source, bytes) else str(source)
    try:
        if isinstance(source, Image.Image):
            return _render(source, 'An image', upright, ranges)
        # We pass an open file. Given a path, Pillow memory-maps a raw TIFF and scrambles a rotated
        # one.
        with pillow_settings(), _opened(source) as file:
            return _read_file(file, name, upright, needed_side, ranges)
    except Exception as error:  # Each decoder has errors of its own.
        raise unreadable(name, error) from error


def unreadable(name: str, error: Exception) -> UserError:
    if isinstance(error, Image.UnidentifiedImageError):
        cause = 'it is not an image that Pillow opens, or it is damaged'
    elif isinstance(error, BOMBS):
        cause = f'it is past the limit of {MAX_PIXELS:,} pixels'
    else:
        cause = getattr(error, 'strerror', None) or first_line(error)
    return UserError(f'Cannot read {name}: {cause.rstrip(".")}.')


def needed_range(source: Source) -> Ranges:
    """The range of an image that has more than 8 bits. Other images are not decoded."""
    survey = Survey()
    with suppress(UserError):  # The error is reported later, when the image is loaded.
        if _may_be_deep(source):
            read_image(source, ranges=survey)
    return Ranges(survey)


def _may_be_deep(source: Source) -> bool:
    if isinstance(source, np.ndarray):
        return source.dtype != np.uint8
    if isinstance(source, Image.Image):
        return source.mode.startswith(('I', 'F'))
    try:
        with _opened(source) as file:
            if file.read(4).startswith(JPEG):
                return False
            image = _main_page(Image.open(file))
            return image.mode.startswith(('I', 'F')) or _has_deep_colour(image, _stored_as(image))
    except Exception:  # `read_image` can repair some files that Pillow fails to open.
        return True


def _stored_as(image: Image.Image) -> str:
    """The raw mode of the file's pixels. Pillow discards it when it loads the image."""
    return str([tile[3] for tile in getattr(image, 'tile', [])[:1]])


def _has_deep_colour(image: Image.Image, stored_as: str) -> bool:
    deep = {'PNG': ';16', 'TIFF': ';16', 'PPM': '65535'}.get(image.format or '')
    return bool(deep and deep in stored_as and image.mode != 'CMYK')


def _opened(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else open_image(os.fspath(source))


def _read_file(
    file: IO[bytes], name: str, upright: bool, needed_side: int | None, ranges: Ranges
) -> Image.Image:
    try:
        image = Image.open(file)
        if needed_side and isinstance(image, JpegImagePlugin.JpegImageFile):
            image.draft(None, (side := int(DRAFT_MARGIN * needed_side), side))
        return _render(_main_page(image), name, upright, ranges, file)
    except (*BOMBS, MemoryError):
        raise
    except Exception as error:
        file.seek(0)
        start = file.read(8)
        if start.startswith((JPEG, PNG)):
            file.seek(0)
            try:
                return _render(salvage(file.read()), name, upright, ranges, file)
            except (OSError, SyntaxError, IndexError, struct.error) as second:
                raise OSError('it is truncated or damaged') from second
        unknown = isinstance(error, Image.UnidentifiedImageError)
        if unknown and start.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return _read_rare_tiff(file, name, upright, ranges)
        raise


def _main_page(image: Image.Image) -> Image.Image:
    """The first frame or page, unless a TIFF marks that as a thumbnail of a later one."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        for _ in ImageSequence.Iterator(image):
            kind = image.tag_v2.get(Tag.NewSubfileType)
            if not (isinstance(kind, int) and kind & 1):
                break
        if not isinstance(image.info.get('xmp'), bytes):  # Pillow would fail on it while loading.
            image.info.pop('xmp', None)
    return image


def _read_rare_tiff(file: IO[bytes], name: str, upright: bool, ranges: Ranges) -> Image.Image:
    """Read a TIFF for which Pillow has no mode, such as float RGB or 64-bit values."""
    tags = Image.Exif()
    file.seek(0)
    tags.load(file.read())
    if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
        raise OSError('it is truncated or damaged')
    _check_size(tags[Tag.ImageWidth], tags[Tag.ImageLength])
    image = _from_values(full_depth_values(file), name, tags, ranges)
    return _flatten(image, tags.get(Tag.InterColorProfile) if upright else None, name)


def _render(
    image: Image.Image, name: str, upright: bool, ranges: Ranges, file: IO[bytes] | None = None
) -> Image.Image:
    _check_size(*image.size)
    stored_as = _stored_as(image)
    image.load()
    pixels = _eight_bits(image, stored_as, name, ranges, file)
    if not upright:
        return _flatten(pixels, None, name)
    pixels = _flatten(pixels, profile := image.info.get('icc_profile'), name)
    if not profile and (codes := image.info.get('nclx_profile')):  # HEIF's colour codes.
        pixels = from_coded_colours(
            pixels, codes['color_primaries'], codes['transfer_characteristics']
        )
    # We copy only the orientation, since Pillow fails on a fault in any other tag.
    with suppress(Exception):
        pixels.getexif()[Tag.Orientation] = int(image.getexif()[Tag.Orientation])
        ImageOps.exif_transpose(pixels, in_place=True)
    return pixels


def _eight_bits(
    image: Image.Image, stored_as: str, name: str, ranges: Ranges, file: IO[bytes] | None
) -> Image.Image:
    tags = getattr(image, 'tag_v2', {})
    clear = image.info.get('transparency')
    signed = tags.get(Tag.SampleFormat) == (2,)
    if image.mode.startswith(('I', 'F')):  # Pillow's own conversion clips these at 255.
        values = np.asarray(image)
        if tags and image.mode == 'I':  # Pillow holds each of these as int32.
            bits = tags[Tag.BitsPerSample][0]
            values = values.astype(f'{"int" if signed else "uint"}{bits}')
        elif image.mode == 'I' and image.format == 'PPM':
            values = values.astype(np.uint16)
        image = _from_values(values, name, tags, ranges)
        if isinstance(clear, int):
            image.putalpha(Image.fromarray(values != clear))
    elif signed:
        image = _from_values(np.asarray(image).view(np.int8).astype(np.int16), name, tags, ranges)
    elif file and _has_deep_colour(image, stored_as):
        # Pillow keeps only the high byte of 16-bit colour, which is too dark if 14 bits are used.
        if clear is not None or np.asarray(image)[..., :3].max() < 64:
            image = _from_values(full_depth_values(file), name, tags, ranges)
        else:
            ranges.note('uint16', (0, 65535))
    elif image.format == 'PNG' and isinstance(clear, int) and image.mode == 'L':
        image = image.copy()  # Pillow scales greys of 2 and 4 bits, but not the transparent one.
        image.info['transparency'] *= {"['L;2']": 85, "['L;4']": 17}.get(stored_as, 1)
    return image


def _from_values(
    values: np.ndarray, name: str, tags: Mapping[int, Any], ranges: Ranges
) -> Image.Image:
    if values.dtype != np.uint8:
        stated = 4095 if tags.get(Tag.BitsPerSample) == (12,) else None
        values = to_bytes(values, name, ranges, stated)
        if tags.get(Tag.PhotometricInterpretation) == 0:  # White is zero.
            values = 255 - values
    return Image.fromarray(values)


def _flatten(image: Image.Image, profile: bytes | None, name: str) -> Image.Image:
    """A new sRGB image without metadata. Transparency is laid over white."""
    if not image.has_transparency_data:
        flat = to_srgb(image, profile, name)
    else:
        grey = image.mode in ('1', 'L', 'LA', 'La')
        image = (image.convert('LA') if image.mode == 'La' else image).convert('RGBA')
        colour = to_srgb(image.convert('L' if grey else 'RGB'), profile, name)
        colour.putalpha(image.getchannel('A'))
        flat = Image.alpha_composite(Image.new('RGBA', image.size, 'white'), colour).convert('RGB')
    flat.info = {}
    return flat


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _from_array(array: np.ndarray, ranges: Ranges) -> Image.Image:
    check_array(array)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    return _flatten(_from_values(array, 'An array', {}, ranges), None, 'An array')


@contextmanager
def pillow_settings() -> Iterator[None]:
    """Apply our pixel limit, since Pillow's is below the 200 megapixels of some phones."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings(action='error', category=Image.DecompressionBombWarning):
            warnings.filterwarnings('ignore', category=UserWarning, module='PIL')  # On metadata.
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
