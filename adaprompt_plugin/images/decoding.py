"""Any image, as the 8-bit sRGB that a viewer shows."""

import io
import os
import struct
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageOps, ImageSequence, JpegImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from ..utils.errors import UserError, first_line
from .colour import from_coded_colours, to_srgb
from .depth import Ranges, Survey, to_bytes
from .salvage import JPEG, PNG, salvage

pillow_heif.register_heif_opener()

DECODING = 2  # Raise it when some picture is read as other pixels than before.
MAX_PIXELS = 250_000_000
DRAFT_MARGIN = 1.5  # JPEG's own reduction is coarse, so the usual resizing does the last part.
BOMBS = (Image.DecompressionBombError, Image.DecompressionBombWarning)
# Folders in which a NAS or an operating system keeps thumbnails, old copies and deleted files.
SYSTEM_FOLDERS = frozenset({
    '@eaDir', '@tmp', '@sharebin', '#recycle', '#snapshot',  # Synology
    '@Recycle', '@Recently-Snapshot', '@__thumb', '@Transcode',  # QNAP
    '$RECYCLE.BIN', '$Recycle.Bin', 'RECYCLER', 'System Volume Information',  # Windows
    '__MACOSX', 'Network Trash Folder', 'Temporary Items', 'lost+found', '~snapshot',
})  # fmt: skip

Source = str | os.PathLike[str] | bytes | np.ndarray | Image.Image


@cache
def _extensions() -> frozenset[str]:
    known = Image.registered_extensions()
    undecodable = {'BUFR', 'GRIB', 'HDF5', 'MPEG', 'EPS', 'WMF'}  # Pillow only recognises these.
    readable = {*Image.OPEN, 'MPO'} - undecodable
    return frozenset(extension for extension, kind in known.items() if kind in readable)


def is_image_name(name: str) -> bool:
    return not name.startswith('.') and Path(name).suffix.lower() in _extensions()


def refuse_system_files(images: Iterable[object]) -> None:
    """mmpretrain's data sets list their own files, and take thumbnails for images."""
    for path in (image for image in images if isinstance(image, str)):
        for folder in SYSTEM_FOLDERS.intersection(path.split(os.sep)):
            raise UserError(
                f'{path} would be scored, but {folder} holds thumbnails or copies. Move it away, '
                'or use --dataset class_folders, which passes it over.'
            )


def as_rgb_source(image: object, channel_order: str) -> Source:
    """Check an image from a caller, and put an array's channels into RGB order."""
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, torch.Tensor):
        image, channel_order = _tensor_as_array(image), 'rgb'
    if not isinstance(image, np.ndarray):
        kinds = "a path, a file's bytes, a PIL image, a tensor or an array"
        raise UserError(f'An image is {kinds}, not {type(image).__name__}.')
    _check_array(image)
    return image if channel_order == 'rgb' else _swap_red_and_blue(image)


def read_image(
    source: Source,
    upright: bool = True,
    needed_side: int | None = None,
    ranges: Ranges = Ranges(),
) -> Image.Image:
    """`source` is a path, a file's bytes, a PIL image, or an RGB array.

    Without `upright`, orientation and colour profile are ignored, as in the benchmarks' own code.
    With `needed_side`, a JPEG is decoded at down to an eighth of its size, if that leaves enough.
    Values of more than 8 bits are scaled by `ranges`, or else by the image's own range.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source, ranges)
    name = f'an image of {len(source):,} bytes' if isinstance(source, bytes) else str(source)
    try:
        if isinstance(source, Image.Image):
            return _render(source, 'An image', upright, ranges)
        # By name, Pillow maps an uncompressed TIFF into memory and scrambles a turned one.
        with pillow_settings(), _opened(source) as file:
            return _read_file(file, name, upright, needed_side, ranges)
    except Exception as error:  # Each decoder has errors of its own.
        if isinstance(error, Image.UnidentifiedImageError):
            cause = 'it is not an image that Pillow opens, or it is damaged'
        elif isinstance(error, BOMBS):
            cause = f'it is past the limit of {MAX_PIXELS:,} pixels'
        else:
            cause = getattr(error, 'strerror', None) or first_line(error)
        raise UserError(f'Cannot read {name}: {cause.rstrip(".")}.') from error


def needed_range(source: Source) -> Ranges:
    """The range of an image that has more than 8 bits. Other images are not decoded."""
    survey = Survey()
    with suppress(UserError):  # It is reported when the image's turn comes.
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
    except Exception:  # The full reading mends some of what a plain one fails on.
        return True


def _stored_as(image: Image.Image) -> str:
    """How the file holds the pixels. Loading forgets it."""
    return str([tile[3] for tile in getattr(image, 'tile', [])[:1]])


def _has_deep_colour(image: Image.Image, stored_as: str) -> bool:
    deep = {'PNG': ';16', 'TIFF': ';16', 'PPM': '65535'}.get(image.format or '')
    return bool(deep and deep in stored_as and image.mode != 'CMYK')


def _opened(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, 'rb')


def _tensor_as_array(tensor: torch.Tensor) -> np.ndarray:
    """Of an image as torchvision has it."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and ((tensor >= 0) & (tensor <= 1)).all():
        tensor = (255 * tensor.float()).round().byte()
    if tensor.dtype != torch.uint8 or tensor.ndim != 3 or len(tensor) not in (1, 3, 4):
        raise UserError(
            'An image tensor is RGB (3, height, width), as uint8 or as floats from 0 to 1 that are '
            f'not normalised. This one is {tensor.dtype} {tuple(tensor.shape)}.'
        )
    return tensor.permute(1, 2, 0).numpy()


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
    """Such as floats in colour, or of 64 bits, for which Pillow has no mode."""
    tags = Image.Exif()
    file.seek(0)
    tags.load(file.read())
    if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
        raise OSError('it is truncated or damaged')
    _check_size(tags[Tag.ImageWidth], tags[Tag.ImageLength])
    image = _from_values(_deep_values(file), name, tags, ranges)  # OpenCV has turned it upright.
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
    if not profile and (codes := image.info.get('nclx_profile')):  # HEIF's alternative to one.
        pixels = from_coded_colours(
            pixels, codes['color_primaries'], codes['transfer_characteristics']
        )
    # Only the orientation is handed on, since Pillow fails on faults in any other tag.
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
        # Of 16-bit colour Pillow keeps the high byte, which is too little if 14 bits are used.
        if clear is not None or np.asarray(image)[..., :3].max() < 64:
            image = _from_values(_deep_values(file), name, tags, ranges)
        else:
            ranges.note('uint16', (0, 65535))
    elif image.format == 'PNG' and isinstance(clear, int) and image.mode == 'L':
        image = image.copy()  # Pillow scales greys of 2 and 4 bits, but not the transparent one.
        image.info['transparency'] *= {"['L;2']": 85, "['L;4']": 17}.get(stored_as, 1)
    return image


def _deep_values(file: IO[bytes]) -> np.ndarray:
    """Every bit of each channel, in RGB order, by way of OpenCV."""
    file.seek(0)
    log: Any = getattr(cv2.utils, 'logging', cv2)  # OpenCV 4.10 has the function at its top level.
    log_level = log.setLogLevel(0)  # Silent
    try:
        values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    finally:
        log.setLogLevel(log_level)
    if values is None:
        raise OSError('it is damaged, or stores its pixels in a rare form. Save it as a PNG')
    return _swap_red_and_blue(values)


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


def _swap_red_and_blue(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2:
        return array
    return array[..., [2, 1, 0, 3]] if array.shape[-1] == 4 else array[..., ::-1]


def _check_array(array: np.ndarray) -> None:
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4))
    if array.dtype not in (np.uint8, np.uint16) or not shaped or not array.size:
        raise UserError(
            f'An image array is uint8 or uint16, (height, width) or (height, width, 3 or 4), '
            f'not {array.dtype} {array.shape}.'
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UserError(f'An array of {array.shape} is past the limit of {MAX_PIXELS:,} pixels.')


def _from_array(array: np.ndarray, ranges: Ranges) -> Image.Image:
    _check_array(array)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    return _flatten(_from_values(array, 'An array', {}, ranges), None, 'An array')


@contextmanager
def pillow_settings() -> Iterator[None]:
    """Our pixel limit, since Pillow's is below the 200 megapixels of some phones."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings(action='error', category=Image.DecompressionBombWarning):
            warnings.filterwarnings('ignore', category=UserWarning, module='PIL')  # On metadata.
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
