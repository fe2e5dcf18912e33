"""However a picture was saved, it is read as its plain twin, an 8-bit sRGB array."""

import io
import multiprocessing
import struct
import zlib

import numpy as np
import picture_files as files
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from adaprompt_plugin import UserError
from adaprompt_plugin.images.decoding import read_image
from adaprompt_plugin.images.finding import is_image_name
from adaprompt_plugin.utils import notices

Y, X = np.mgrid[:24, :32]
COLOUR = np.dstack([60 + 6 * X, 60 + 8 * Y, 200 - 3 * X - 2 * Y]).astype(np.uint8)
GREY = (40 + 4 * X + 3.95 * Y).round().astype(np.uint8)
PROPHOTO = files.rgb_profile(files.PROPHOTO, 1.8)
SRGB_PROFILES = [
    ImageCms.ImageCmsProfile(ImageCms.createProfile('sRGB')).tobytes(),
    files.rgb_profile(files.SRGB, 'srgb'),
]
# For each orientation, how a camera stores the upright array.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
MODES = {
    'PNG': '1 L LA P RGB RGBA I;16',
    'TIFF': '1 L LA P PA RGB RGBA CMYK LAB YCbCr I I;16 I;16B F',
    'JPEG': 'L RGB CMYK',
    'MPO': 'L RGB',
    'WEBP': 'RGB RGBA',
    'AVIF': 'RGB RGBA',
    'HEIF': 'RGB RGBA',
    'JPEG2000': 'L LA RGB RGBA I;16',
    'BMP': '1 L P RGB',
    'DIB': '1 L P RGB',
    'GIF': 'L P',
    'PPM': '1 L RGB I;16 F',
    'TGA': 'L LA P RGB RGBA',
    'PCX': '1 L P RGB',
    'SGI': 'L RGB RGBA',
    'DDS': 'L LA RGB RGBA',
    'QOI': 'RGB RGBA',
    'ICO': 'RGB RGBA',
    'BLP': 'P',
    'MSP': '1',
    'XBM': '1',
    'SPIDER': 'F',
}
LOSSY = ('JPEG', 'MPO', 'AVIF', 'HEIF')
WITH_METADATA = ('PNG', 'TIFF', 'WEBP', *LOSSY)
OPTIONS = dict(
    JPEG=dict(quality=100, subsampling=0),
    MPO=dict(quality=100, subsampling=0),
    WEBP=dict(lossless=True),
    AVIF=dict(quality=100, subsampling='4:4:4'),
    HEIF=dict(quality=-1, chroma=444),
)


@pytest.fixture(scope='module')
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp('pictures') / 'picture'

    def read(data, **options):
        path.write_bytes(data)
        return np.asarray(read_image(path, **options))

    return read


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    notices.forget_warnings()


def saved(image, container, **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, container, **OPTIONS.get(container, {}) | options)
    return file.getvalue()


def assert_twins(seen, plain, within=0):
    plain = np.dstack([plain] * 3) if plain.ndim == 2 else plain
    assert seen.shape == plain.shape
    assert np.abs(seen.astype(int) - plain).max() <= within


def in_mode(values, mode):
    """Without loss, but for LAB and YCbCr."""
    if mode in ('P', 'PA'):
        colours, indexes = np.unique(values.reshape(-1, 3), axis=0, return_inverse=True)
        image = Image.fromarray(indexes.reshape(values.shape[:2]).astype(np.uint8))
        image.putpalette(colours.tobytes())
        return image.convert(mode)
    if mode.startswith('I'):
        deep = values.astype(int) * 257
        return Image.fromarray(deep.astype({'I': '<i4', 'I;16': '<u2', 'I;16B': '>u2'}[mode]))
    if mode == 'F':
        return Image.fromarray(np.float32(values / 255))
    return Image.fromarray(values).convert(mode)


@pytest.mark.parametrize(
    ('container', 'mode'), [(name, mode) for name in MODES for mode in MODES[name].split()]
)
@settings(max_examples=12)
@given(
    orientation=st.sampled_from(list(STORED)),
    profile=st.sampled_from([None, 'srgb', 'other']),
    large_metadata=st.booleans(),
    more_frames=st.booleans(),
)
def test_a_picture_in_any_form_gives_its_plain_twins_pixels(
    read, container, mode, orientation, profile, large_metadata, more_frames
):
    grey = mode[0] in '1IF' or mode in ('L', 'LA')
    plain = np.uint8(255) * (GREY > 128) if mode == '1' else GREY if grey else COLOUR
    if mode in ('P', 'PA'):
        plain = plain // 16 * 16
    values, options = plain, {}
    within = 16 if mode == 'LAB' else 4 if container in LOSSY or mode == 'YCbCr' else 0
    if container == 'ICO':
        options['sizes'] = [(16, 12), (32, 24)]
    if container not in WITH_METADATA:
        orientation = 1
    else:
        exif = Image.Exif()
        exif[0x0112] = orientation
        if large_metadata:
            exif[0x010E] = 'A long description. ' * 3000
            options['pnginfo'] = PngImagePlugin.PngInfo()
            options['pnginfo'].add_text('workflow', 'x' * 2**21, zip=True)
        options['exif'] = exif.tobytes()
        if profile == 'srgb' and mode != 'CMYK':
            options['icc_profile'] = files.grey_profile('srgb') if grey else SRGB_PROFILES[1]
        elif profile == 'other' and mode not in ('CMYK', 'LAB', 'YCbCr'):
            values = files.in_gamma(plain, 1.8) if grey else files.in_prophoto(plain)
            options['icc_profile'] = files.grey_profile(1.8) if grey else PROPHOTO
            within = 4 * within + 4  # ProPhoto's steps are coarser than sRGB's.

    image = in_mode(STORED[orientation](values), mode)
    if mode in ('LA', 'PA', 'RGBA'):
        alpha = np.where(Y < 8, 0, 255).astype(np.uint8)
        image.putalpha(Image.fromarray(STORED[orientation](alpha)))
        plain = plain.copy()
        plain[:8] = 255
    # Not AVIF: Pillow's encoder crashes on an animation with an orientation.
    if more_frames and container in ('PNG', 'TIFF', 'WEBP', 'MPO', 'HEIF', 'GIF'):
        options.update(save_all=True, append_images=[image.rotate(180)])
    assert_twins(read(saved(image, container, **options)), plain, within)


@pytest.mark.parametrize('profile', [None, *SRGB_PROFILES], ids=['none', 'formula', 'table'])
@pytest.mark.parametrize('container', ['JPEG', 'PNG'])
def test_an_ordinary_picture_has_exactly_pillows_pixels(read, warned, container, profile):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    data = saved(noise, container, icc_profile=profile)
    assert_twins(read(data), np.asarray(Image.open(io.BytesIO(data))))
    assert not warned


def test_a_presss_profile_decides_what_its_inks_look_like(read):
    cyan = Image.new('CMYK', (8, 8), (255, 0, 0, 0))
    data = saved(cyan, 'JPEG', icc_profile=files.grey_ink_profile())
    assert_twins(read(data), np.full((8, 8), 119), within=3)


def test_a_benchmarks_images_keep_their_stored_values(read):
    assert_twins(read(saved(COLOUR, 'PNG', icc_profile=PROPHOTO), upright=False), COLOUR)


def test_a_profile_that_cannot_apply_does_not_cost_the_picture(read, warned):
    assert_twins(read(saved(GREY, 'TIFF', icc_profile=PROPHOTO)), GREY)
    assert not warned
    for broken in (b'no profile', PROPHOTO[:200]):
        assert_twins(read(saved(COLOUR, 'PNG', icc_profile=broken)), COLOUR)
    assert len(warned) == 1 and 'damaged colour profile' in warned[0]


def test_a_callers_image_is_converted_and_left_as_it_was():
    image = Image.open(io.BytesIO(saved(files.in_prophoto(COLOUR), 'PNG', icc_profile=PROPHOTO)))
    assert_twins(np.asarray(read_image(read_image(image))), COLOUR, within=4)
    assert image.info['icc_profile'] == PROPHOTO


@pytest.mark.parametrize('plain', [GREY, COLOUR], ids=['grey', 'colour'])
@pytest.mark.parametrize('order', '<>')
@pytest.mark.parametrize(
    ('kind', 'black', 'white'),
    [
        *(('u2', 0, white) for white in (255, 1023, 4095, 16383, 65535)),
        *(('i2', 0, 4095), ('i2', 0, 32767), ('i2', -32768, 32767), ('i1', -128, 127)),
        *(('u4', 0, 65535), ('u4', 0, 2**32 - 1), ('i4', 0, 2**31 - 1)),
        *(('f4', 0, 1), ('f4', 0, 255), ('f4', 0, 65535), ('f4', -1, 1), ('f8', 0, 1)),
    ],
)
def test_each_usual_range_of_a_tiff_is_recognised(read, plain, order, kind, black, white):
    values = black + plain / 255 * (white - black)
    values = (values if kind[0] == 'f' else values.round()).astype(kind)
    assert_twins(read(files.tiff(STORED[6](values), {274: 6}, order)), plain, within=1)


@pytest.mark.parametrize('orientation', STORED)
def test_a_tiff_that_opencv_cannot_read_is_turned_upright_too(read, monkeypatch, orientation):
    monkeypatch.setattr('cv2.imdecode', lambda *_: None)
    data = files.tiff(STORED[orientation](COLOUR.astype('u4') * 257), {274: orientation})
    assert_twins(read(data), COLOUR)
    with pytest.raises(UserError, match='damaged'):
        read(data[:-200])


@pytest.mark.parametrize('plain', [GREY, COLOUR], ids=['grey', 'colour'])
@pytest.mark.parametrize('stray', [1.02, 40, 1e9, -3, -9999, -3e38, np.nan, np.inf])
def test_a_stray_float_does_not_decide_the_range(read, warned, plain, stray):
    values = np.float32(plain / 255)
    values[0, 0] = stray
    assert_twins(read(files.tiff(values))[1:], plain[1:])
    assert not warned


def test_floats_of_no_usual_range_are_stretched_and_missing_ones_are_black(read, warned):
    values = np.float32(GREY / 255 * 7)
    values[:8] = np.nan
    seen = read(files.tiff(values))
    assert_twins(seen[8:], GREY[8:])
    assert not seen[:8].any() and 'is assumed to be black' in warned[0]


@pytest.mark.parametrize('alpha', [False, True])
@pytest.mark.parametrize('plain', [GREY, COLOUR], ids=['grey', 'colour'])
def test_twelve_bits_in_a_png_or_an_array_are_recognised_and_that_is_said_once(
    read, warned, plain, alpha
):
    values = (plain / 255 * 4095).round().astype(np.uint16)
    values = np.dstack([values, np.full(GREY.shape, 65535, np.uint16)]) if alpha else values
    exif = files.chunk(b'eXIf', files.directory([(274, 3, 1, b'\6')]))
    assert_twins(read(files.png(values)), plain)
    assert_twins(read(files.png(STORED[6](values), exif)), plain)
    if values.shape[-1] != 2:
        assert_twins(np.asarray(read_image(values)), plain)
    assert len(warned) == 1 and '4,095 white' in warned[0]


def test_a_worker_process_does_not_say_it_again(warned):
    values = np.full((4, 4), 4000, np.uint16)
    worker = multiprocessing.get_context('fork').Process(target=read_image, args=(values,))
    worker.start()
    worker.join(60)
    read_image(values)
    assert worker.exitcode == 0 and not warned


@pytest.mark.parametrize('plain', [GREY // 16, COLOUR // 16], ids=['grey', 'colour'])
def test_a_dark_picture_of_sixteen_bits_stays_dark(read, warned, plain):
    assert_twins(read(files.png(plain.astype(int) * 257)), plain)
    assert not warned


@pytest.mark.parametrize('order', '<>')
@pytest.mark.parametrize(('kind', 'white'), [('u1', 255), ('u2', 65535), ('f4', 1), ('f8', 1)])
def test_white_may_be_zero(read, order, kind, white):
    values = ((255 - GREY.astype(int)) * white / 255).astype(kind)
    assert_twins(read(files.tiff(values, {262: 0}, order)), GREY)


@pytest.mark.parametrize(('bits', 'factor'), [(8, 1), (16, 257)])
@pytest.mark.parametrize('plain', [GREY, COLOUR], ids=['grey', 'colour'])
def test_one_value_of_a_png_may_be_transparent(read, plain, bits, factor):
    values = plain.astype(int) * factor
    clear = files.chunk(b'tRNS', np.array(values[0, 0], '>u2').tobytes())
    plain = plain.copy()
    plain[0, 0] = 255
    assert_twins(read(files.png(values, clear, bits=bits)), plain)


def test_a_grey_of_four_bits_may_be_transparent(read):
    data = files.png(np.array([[0x12]]), files.chunk(b'tRNS', b'\0\2'), bits=4)
    assert_twins(read(data), np.array([[17, 255]]))


def test_a_tiffs_thumbnail_is_passed_over(read):
    thumbnail, page = Image.fromarray(COLOUR[:4, :4]), Image.fromarray(COLOUR)
    page.encoderinfo = dict(tiffinfo={254: 0})
    data = saved(thumbnail, 'TIFF', tiffinfo={254: 1}, save_all=True, append_images=[page])
    assert_twins(read(data), COLOUR)


FAULTY_TAGS = {
    'text': (282, 2, 3, b'72\0'),
    'one letter': (282, 2, 2, b'7\0'),
    '-1/0': (282, 10, 1, struct.pack('<ii', -1, 0)),
    'past the end': (270, 2, 10**6, b'\xff\xff'),
    'lost directory': (34665, 4, 1, b'\xff\xff\xff'),
    'text for a directory': (34853, 2, 3, b'no\0'),
    'lost interoperability': (40965, 4, 1, b'\xff\xff\xff'),
}


@pytest.mark.parametrize('tag', FAULTY_TAGS.values(), ids=FAULTY_TAGS)
@pytest.mark.parametrize('container', ['JPEG', 'PNG', 'WEBP', 'TIFF'])
def test_a_faulty_tag_costs_neither_the_picture_nor_its_orientation(read, recwarn, container, tag):
    if tag[0] < 274 and container != 'TIFF':  # Pillow stops at it, so it goes last.
        tag = (40000, *tag[1:])
    turned = np.ascontiguousarray(STORED[6](COLOUR))
    if container == 'TIFF':
        data = files.tiff(turned, {274: 6, 296: 3}, extra=[tag])
    else:
        exif = files.directory([(274, 3, 1, b'\6'), (296, 3, 1, b'\2'), tag])
        data = saved(turned, container, exif=b'Exif\0\0' + exif)
    assert_twins(read(data), COLOUR, within=4)
    assert not recwarn.list


@pytest.mark.parametrize('container', ['JPEG', 'PNG', 'WEBP'])
def test_exif_that_is_no_exif_is_ignored(read, container):
    assert_twins(read(saved(COLOUR, container, exif=b'Exif\0\0nonsense')), COLOUR, within=4)


@pytest.mark.parametrize('container', ['JPEG', 'WEBP', 'TIFF', 'PNG', 'large PNG'])
def test_the_orientation_may_be_in_xmp(read, container):
    xmp = b'<rdf:Description tiff:Orientation="6"/>' + b' ' * (2**21 if ' ' in container else 0)
    text = PngImagePlugin.PngInfo()
    text.add_itxt('XML:com.adobe.xmp', xmp.decode(), zip=True)
    options = dict(xmp=xmp, pnginfo=text, tiffinfo={700: xmp})
    assert_twins(read(saved(STORED[6](COLOUR), container.split()[-1], **options)), COLOUR, within=4)


@pytest.mark.parametrize(
    'chunk',
    [
        files.chunk(b'tEXt', b'note\0text')[:-1] + b'!',
        files.chunk(b'pHYs', b'\1'),
        files.chunk(b'zTXt', b'note\0\0' + zlib.compress(bytes(2**21))),
        files.chunk(b'iCCP', b'large\0\0' + zlib.compress(SRGB_PROFILES[0] + bytes(2**21))),
    ],
    ids=['checksum', 'short', 'large text', 'large profile'],
)
def test_a_png_chunk_that_pillow_refuses_does_not_cost_the_picture(read, chunk):
    data = files.png(COLOUR, chunk, bits=8)
    assert_twins(read(data), COLOUR)
    with pytest.raises(UserError, match='truncated'):
        read(data[:-200])


@pytest.mark.parametrize(
    'options', [{}, dict(progressive=True), dict(restart_marker_blocks=2)], ids=str
)
def test_a_jpeg_may_lack_its_end_marker_but_no_more(read, options):
    noise = np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8)
    data = saved(noise, 'JPEG', quality=80, **options)
    for lost in (1, 2):
        assert_twins(read(data[:-lost]), read(data))
    markers = [at for at in range(data.index(b'\xff\xda'), len(data) - 8) if data[at] == 0xFF]
    for end in {*markers, *(at + 2 for at in markers), *range(700, len(data) - 8, 37)}:
        with pytest.raises(UserError, match='truncated'):
            read(data[:end])


@pytest.mark.parametrize('container', [*WITH_METADATA, 'BMP', 'GIF', 'float'])
def test_a_picture_that_is_cut_short_stays_unreadable(read, capfd, container):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    data = files.tiff(np.float32(noise)) if container == 'float' else saved(noise, container)
    with pytest.raises(UserError, match='Cannot read'):
        read(data[: len(data) * 2 // 3])
    assert not capfd.readouterr().err


def test_the_pixel_limit_holds_for_a_tiff_that_pillow_cannot_open(read):
    with pytest.raises(UserError, match='250,000,000 pixels'):
        read(files.tiff(np.float32(COLOUR), {256: 20_000, 257: 20_000}))


@pytest.mark.parametrize('name', ['IMG_1.HEIC', 'a.heif', 'a.hif', 'a.avif', 'a.jfif', 'a.mpo'])
def test_the_formats_of_phones_and_cameras_are_images(name):
    assert is_image_name(name)
