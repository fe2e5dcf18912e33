"""Every kind of image becomes the RGB that a person would see."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from adaprompt_plugin import UserError
from adaprompt_plugin.images.decoding import read_image
from adaprompt_plugin.images.finding import is_image_name
from adaprompt_plugin.utils.notices import forget_warnings

ORANGE, GREY, WHITE = (255, 102, 0), (128, 128, 128), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (8, 6), colour)


@pytest.mark.parametrize(
    ('name', 'image', 'options', 'seen'),
    [
        ('grey.png', plain('L', 128), {}, GREY),
        ('bilevel.png', plain('1', 1), {}, WHITE),
        ('palette.gif', plain('RGB', ORANGE).convert('P'), {}, ORANGE),
        ('clear_palette.png', plain('P', 0), dict(transparency=0), WHITE),
        ('clear.png', plain('RGBA', (0, 0, 0, 0)), {}, WHITE),
        ('half_clear.png', plain('LA', (0, 127)), {}, GREY),
        ('cmyk.jpg', plain('RGB', ORANGE).convert('CMYK'), {}, ORANGE),
        ('lab.tif', plain('RGB', GREY).convert('LAB'), {}, GREY),
        ('deep.png', plain('I;16', 128 * 257), {}, GREY),
        ('deep.tif', plain('I;16B', 128 * 257), {}, GREY),
        ('deep.pgm', plain('I', 128 * 257), {}, GREY),
        ('float.tif', plain('F', 0.5), {}, GREY),
        ('UPPER.WebP', plain('RGB', ORANGE), dict(lossless=True), ORANGE),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_each_mode_keeps_its_colour(tmp_path, name, image, options, seen):
    image.save(tmp_path / name, **options)
    read = read_image(tmp_path / name)
    assert is_image_name(name)
    assert read.mode == 'RGB'
    assert read.getpixel((3, 3)) == pytest.approx(seen, abs=2)


def test_an_infinite_pixel_does_not_darken_the_rest():
    values = np.full((4, 4), 0.5, np.float32)
    values[0, 0] = np.inf
    assert read_image(Image.fromarray(values)).getpixel((2, 2)) == GREY


@pytest.mark.parametrize('name', ['turned.png', 'turned.tif', 'turned.webp'])
def test_exif_rotation_is_applied_once(tmp_path, name):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), upright)


@pytest.mark.parametrize('side', [16_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, recwarn, side):
    path = tmp_path / 'huge.png'
    plain('L', 0).save(path)
    data = path.read_bytes()
    header = b'IHDR' + struct.pack('>II', side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack('>I', zlib.crc32(header)) + data[33:])
    pillows_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(UserError, match=r'huge\.png.*250,000,000 pixels'):
        read_image(path)
    assert not recwarn.list
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


def test_a_truncated_file_is_named(tmp_path):
    path = tmp_path / 'cut.jpg'
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UserError, match=r'cut\.jpg.*truncated'):
        read_image(path)


@pytest.mark.parametrize('name', ['.hidden.png', '._a.jpg', 'Thumbs.db', 'a.pdf', 'a.h5', 'png'])
def test_other_files_are_not_images(name):
    assert not is_image_name(name)


def test_twelve_bits_in_a_colour_ppm_are_recognised(tmp_path):
    values = np.full((4, 4, 3), ORANGE[::-1]) / 255 * 4095
    cv2.imwrite(str(tmp_path / 'deep.ppm'), values.round().astype(np.uint16))
    assert read_image(tmp_path / 'deep.ppm').getpixel((0, 0)) == ORANGE


def test_hot_pixels_that_darken_a_picture_are_pointed_out(warned):
    forget_warnings()
    values = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    values[0, 0] = 65535
    read_image(values)
    assert 'hot pixels' in warned[-1]


@pytest.mark.parametrize('padding', [b'\xff\xff', b'\0\0\0'])
def test_a_padded_jpeg_may_lack_its_end_marker(tmp_path, padding):
    Image.new('RGB', (16, 16), ORANGE).save(tmp_path / 'whole.jpg')
    data = (tmp_path / 'whole.jpg').read_bytes()
    (tmp_path / 'padded.jpg').write_bytes(data[:20] + padding + data[20:-2])
    assert read_image(tmp_path / 'padded.jpg') == read_image(tmp_path / 'whole.jpg')


@pytest.mark.parametrize(('tag', 'value', 'kind'), [(254, 0, 2), (700, b'<x/>', 3)])
def test_a_tiffs_tag_of_the_wrong_type_does_not_cost_the_picture(tmp_path, tag, value, kind):
    path = tmp_path / 'odd.tif'
    Image.new('RGB', (4, 4), ORANGE).save(path, tiffinfo={tag: value})
    data = path.read_bytes()
    start = data.index(struct.pack('<H', tag), 10)
    path.write_bytes(data[:start] + struct.pack('<HHI4s', tag, kind, 2, b'0') + data[start + 12 :])
    assert read_image(path).getpixel((0, 0)) == ORANGE


@pytest.mark.parametrize(
    ('primaries', 'curve', 'stored', 'shown'),
    [
        (1, 13, (200, 100, 50), (200, 100, 50)),
        (12, 13, (234, 51, 35), (255, 0, 0)),  # sRGB's red, in Display P3.
        (9, 16, (148, 148, 148), (255, 255, 255)),  # White paper is 58% of PQ,
        (9, 18, (97, 97, 97), (99, 99, 99)),  # and a grey card 38% of HLG.
    ],
)
def test_heifs_own_colour_codes_are_applied(tmp_path, primaries, curve, stored, shown):
    codes = dict(color_primaries=primaries, transfer_characteristics=curve, matrix_coefficients=0)
    path = tmp_path / 'wide.heic'
    Image.new('RGB', (64, 64), stored).save(path, quality=-1, chroma=444, **codes)
    assert read_image(path).getpixel((9, 9)) == pytest.approx(shown, abs=2)
