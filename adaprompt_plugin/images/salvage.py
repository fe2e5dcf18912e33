"""Opening files that Pillow refuses for faulty metadata or a missing end marker."""

import io
import re
import struct
import zlib
from contextlib import suppress
from typing import Any

from PIL import Image

JPEG, PNG = b'\xff\xd8\xff', b'\x89PNG\r\n\x1a\n'
MARKER = re.compile(rb'\xff[^\x00\xff]')
MAX_METADATA_BYTES = 2**26


def salvage(data: bytes) -> Image.Image:
    """Open a JPEG or PNG with only its pixels, orientation and profile. Raise if truncated."""
    bare, info = _bare_png(data) if data.startswith(PNG) else _bare_jpeg(data)
    image = Image.open(io.BytesIO(bare))
    image.info.update(info)
    return image


def _bare_png(data: bytes) -> tuple[bytes, dict[str, Any]]:
    kept, info, start = [PNG], {}, len(PNG)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from('>I4s', data, start)
        body = data[start + 8 : start + 8 + length]
        if kind in (b'IHDR', b'PLTE', b'tRNS', b'IDAT', b'IEND'):
            kept.append(data[start : start + 12 + length])
        elif kind == b'eXIf':
            info['exif'] = body
        elif kind == b'iCCP':
            info['icc_profile'] = _inflate(body.partition(b'\0')[2][1:])
        elif kind == b'iTXt' and body.startswith(b'XML:com.adobe.xmp\0'):
            text = body[20:].split(b'\0', 2)[-1]  # After two flags and two names.
            info['xmp'] = _inflate(text) if body[18:19] == b'\1' else text
        start += 12 + length
    return b''.join(kept), info


def _inflate(data: bytes) -> bytes:
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(data, MAX_METADATA_BYTES)
    return b''


def _bare_jpeg(data: bytes) -> tuple[bytes, dict[str, Any]]:
    kept, start = [data[:2]], 2
    info: dict[str, Any] = {}
    while (start := _next_marker(data, start)) and data[start + 1] != 0xDA:  # The first scan.
        marker, length = struct.unpack_from('>xBH', data, start)
        body = data[start + 4 : start + 2 + length]
        if marker < 0xE0 or body.startswith((b'Adobe', b'ICC_PROFILE')):  # These decide colours.
            kept.append(data[start : start + 2 + length])
        elif body.startswith(b'Exif'):
            info.setdefault('exif', body)
        elif body.startswith(b'http://ns.adobe.com/xap'):
            info['xmp'] = body
        start += 2 + length
    head, scans = b''.join(kept), data[start:]
    if b'\xff\xd9' in scans:
        return head + scans, info
    # The decoder invents missing data. The file is complete if its pixels are the same whichever
    # filler we append.
    whole = head + scans.removesuffix(b'\xff')
    first, second = (Image.open(io.BytesIO(whole + _ending(n))) for n in (0, 4))
    if not _has_every_scan(scans, len(first.getbands())) or first.tobytes() != second.tobytes():
        raise OSError('image file is truncated')
    return whole + _ending(0), info


def _next_marker(data: bytes, start: int) -> int:
    """The offset of the next marker. Like a decoder, we skip padding between segments."""
    found = MARKER.search(data, start)
    return found.start() if found else len(data)


def _ending(variant: int) -> bytes:
    """Filler between restart markers, and then the end marker."""
    filler = bytes([variant * 0x2B]) * 64
    restarts = (bytes([0xFF, 0xD0 + (variant + number) % 8]) for number in range(8))
    return filler + filler.join([*restarts, b'\xff\xd9'])


def _has_every_scan(scans: bytes, channels: int) -> bool:
    """Whether the scans complete all 64 frequencies of each channel, in a progressive file too."""
    finished = 0
    for match in re.finditer(b'\xff\xda', scans):
        count = scans[match.end() + 2]
        first, last, bits = struct.unpack_from('3B', scans, match.end() + 3 + 2 * count)
        finished += 0 if bits & 0x0F else count * (last - first + 1)
    return finished >= 64 * channels
