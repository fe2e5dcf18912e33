"""ICC profiles, and PNG and TIFF files in forms that Pillow does not write."""

import struct
import zlib

import numpy as np

# The columns are red, green and blue, in XYZ under D50.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]])
D50 = (0.9642, 1, 0.8249)


def linear(values):
    values = np.asarray(values) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def in_prophoto(rgb):
    light = linear(rgb) @ SRGB.T @ np.linalg.inv(PROPHOTO).T
    return (255 * light.clip(0, 1) ** (1 / 1.8)).round().astype(np.uint8)


def in_gamma(grey, gamma):
    return (255 * linear(grey) ** (1 / gamma)).round().astype(np.uint8)


def _fixed(values):
    return np.round(np.asarray(values) * 65536).astype('>i4').tobytes()


def _xyz(values):
    return b'XYZ ' + bytes(4) + _fixed(values)


def _curve(gamma):
    points = linear(np.linspace(0, 255, 1024)) * 65535 if gamma == 'srgb' else [gamma * 256]
    return b'curv' + struct.pack('>4xI', len(points)) + np.round(points).astype('>u2').tobytes()


def _profile(space, tags, kind=b'mntr', connection=b'XYZ '):
    tags = {b'wtpt': _xyz(D50), **tags}
    start, table, body = 132 + 12 * len(tags), b'', b''
    for name, data in tags.items():
        table += name + struct.pack('>II', start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack('>I4xI', start + len(body), 0x02100000) + kind + space + connection
    header = (header + bytes(12) + b'acsp' + bytes(28) + _fixed(D50)).ljust(128, b'\0')
    return header + struct.pack('>I', len(tags)) + table + body


def rgb_profile(primaries, gamma):
    tags = {}
    for letter, column in zip((b'r', b'g', b'b'), primaries.T, strict=True):
        tags |= {letter + b'XYZ': _xyz(column), letter + b'TRC': _curve(gamma)}
    return _profile(b'RGB ', tags)


def grey_profile(gamma):
    return _profile(b'GRAY', {b'kTRC': _curve(gamma)})


def grey_ink_profile():
    """A press whose every ink is grey: any one of them in full prints at a lightness of 50."""
    corners = [({0: 255, 15: 0}.get(corner, 128), 128, 128) for corner in range(16)]
    ramp = bytes(range(256))
    table = b'mft1' + struct.pack('>4x3Bx', 4, 3, 2) + _fixed(np.eye(3))
    table += ramp * 4 + np.array(corners, np.uint8).tobytes() + ramp * 3
    return _profile(b'CMYK', {b'A2B0': table}, b'prtr', b'Lab ')


def chunk(kind, body):
    return struct.pack('>I', len(body)) + kind + body + struct.pack('>I', zlib.crc32(kind + body))


def png(values, *chunks, bits=16):
    """Of grey, grey with alpha, RGB or RGBA values. Below 8 bits they come packed in bytes."""
    height, width, channels = np.atleast_3d(values).shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack('>IIBB3x', width * max(1, 8 // bits), height, bits, kind)
    rows = b''.join(b'\0' + row.astype('>u2' if bits == 16 else 'u1').tobytes() for row in values)
    parts = [chunk(b'IHDR', header), *chunks, chunk(b'IDAT', zlib.compress(rows))]
    return b'\x89PNG\r\n\x1a\n' + b''.join(parts) + chunk(b'IEND', b'')


def directory(entries, order='<'):
    """A TIFF header and its tags, from (tag, type, count, bytes)."""
    start, table, body = 14 + 12 * len(entries), b'', b''
    for tag, kind, count, data in sorted(entries):
        place = struct.pack(f'{order}I', start + len(body))
        table += struct.pack(f'{order}HHI', tag, kind, count)
        table += place if len(data) > 4 else data.ljust(4, b'\0')
        body += data if len(data) > 4 else b''
    head = (b'II' if order == '<' else b'MM') + struct.pack(f'{order}HIH', 42, 8, len(entries))
    return head + table + bytes(4) + body


def tiff(values, tags={}, order='<', extra=()):
    """Uncompressed, of the array's own type."""
    height, width, channels = np.atleast_3d(values).shape
    tags = {
        256: width,
        257: height,
        258: [8 * values.itemsize] * channels,
        259: 1,
        262: 1 if channels == 1 else 2,
        273: 1024,
        277: channels,
        278: height,
        279: values.nbytes,
        339: [' uif'.index(values.dtype.kind)] * channels,
        **tags,
    }
    shorts = {tag: np.array(value, f'{order}u2', ndmin=1) for tag, value in tags.items()}
    entries = [(tag, 3, len(value), value.tobytes()) for tag, value in shorts.items()]
    pixels = values.astype(values.dtype.newbyteorder(order)).tobytes()
    return directory([*entries, *extra], order).ljust(1024, b'\0') + pixels
