"""Choosing the JPEGs that a GPU decodes to the same picture as Pillow. This runs in the workers.

nvJPEG knows nothing of orientation or colour profiles, and may accept a file that is cut short. So
we accept only the plainest kind of JPEG, and every other file is read in the ordinary way.
"""

import io
import re
import struct
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from ..images.colour import to_srgb
from ..images.decoding import pillow_settings

# Larger photos would fill the memory between the workers and the GPU. Under `--fast`, a worker
# decodes them at a fraction of their size, which nvJPEG cannot do.
MOST_BYTES, MOST_PIXELS = 2**20, 2**23

START, END = b'\xff\xd8', b'\xff\xd9'
BASELINE, HUFFMAN, SCAN, QUANTISATION, RESTARTS, ADOBE = 0xC0, 0xC4, 0xDA, 0xDB, 0xDD, 0xEE
NEEDED = {BASELINE, HUFFMAN, SCAN, QUANTISATION}
METADATA = {*range(0xE0, 0xF0), 0xFE}
# The sampling of each channel in grey, 4:4:4, 4:2:2 and 4:2:0.
SAMPLINGS = (b'\x11', b'\x11\x11\x11', b'\x21\x11\x11', b'\x22\x11\x11')
ALL_FREQUENCIES = bytes([0, 63, 0])
END_OF_SCAN = re.compile(rb'\xff[^\x00\xd0-\xd7]')  # Any marker but those for restarts.


class Jpeg(NamedTuple):
    data: bytes  # The file without its metadata.
    size: tuple[int, int]  # The width and the height, once it is upright.
    orientation: int  # As in EXIF.


def plain_jpeg(data: bytes) -> Jpeg | None:
    """The file's picture, if it is a whole baseline JPEG in grey or sRGB."""
    if not data.startswith(START):
        return None
    # Whatever fails here, the ordinary reader will repair or report.
    with suppress(Exception), pillow_settings():
        segments, start = _header(data)
        end = END_OF_SCAN.search(data, start)
        if not (end and end[0] == END and _is_plain(segments)):
            return None
        image = Image.open(io.BytesIO(data[:start] + END), formats=['JPEG'])
        (width, height), profile = image.size, image.info.get('icc_profile')
        if width * height > MOST_PIXELS or (profile and _changes_colours(profile, image.mode)):
            return None
        # libjpeg fails only on a bad header. Without the scan, finding that out costs little.
        image.draft(None, (1, 1))
        image.load()
        orientation = _orientation(image)
        kept = (segment for segment in segments if segment[1] not in METADATA)
        bare = b''.join([START, *kept, data[start : end.end()]])
        return Jpeg(bare, (height, width) if orientation > 4 else (width, height), orientation)
    return None


def _header(data: bytes) -> tuple[list[bytes], int]:
    """The segments up to the first scan, and where the data of that scan start."""
    segments: list[bytes] = []
    start = len(START)
    while not segments or segments[-1][1] != SCAN:
        first, length = struct.unpack_from('>BxH', data, start)
        if first != 0xFF or length < 2:
            raise ValueError('This is no well-formed JPEG.')
        segments.append(data[start : start + 2 + length])
        start += 2 + length
    return segments, start


def _is_plain(segments: list[bytes]) -> bool:
    bodies = {segment[1]: segment[4:] for segment in segments}
    if bodies.keys() - METADATA - {RESTARTS} != NEEDED:
        return False
    frame, scan = bodies[BASELINE], bodies[SCAN]
    channels, sampling = frame[6::3], frame[7::3]
    # Other numbers for the channels, or Adobe's marker, may say that they are not YCbCr.
    adobe = [segment[4:] for segment in segments if segment[1] == ADOBE]
    ycbcr = channels == b'\1\2\3' and all(body[11:12] == b'\1' for body in adobe)
    in_one_scan = scan[1:-3:2] == channels and scan.endswith(ALL_FREQUENCIES)
    return sampling in SAMPLINGS and in_one_scan and (ycbcr or len(channels) == 1)


@lru_cache(maxsize=64)
def _changes_colours(profile: bytes, mode: str) -> bool:
    probe = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    probe = probe.convert(mode)
    return to_srgb(probe, profile, 'A JPEG').tobytes() != probe.convert('RGB').tobytes()


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # As in the ordinary reader, faulty EXIF data are ignored.
        if 1 <= (orientation := int(image.getexif()[Tag.Orientation])) <= 8:
            return orientation
    return 1
