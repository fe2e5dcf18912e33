"""With `--gpu-decode`, the image tower gets the pictures that it gets from the CPU."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import CLASSES
from picture_files import PROPHOTO, grey_profile, rgb_profile
from PIL import Image
from simulated_cuda import Stream, simulated_cuda

from adaprompt_plugin import AdaPromptInferencer, UserError
from adaprompt_plugin.backbones import Backbone, OpenCLIP
from adaprompt_plugin.experiments.benchmark.gpu.checks import loaded_pixels
from adaprompt_plugin.experiments.benchmark.gpu.made_up import (
    jpeg,
    jpegs_for_cpu,
    jpegs_for_gpu,
    scene,
    write_files,
)
from adaprompt_plugin.images.catalog import Catalog
from adaprompt_plugin.images.decoding import read_image
from adaprompt_plugin.methods import ZeroShot
from adaprompt_plugin.streams.jpegs import plain_jpeg
from adaprompt_plugin.streams.loading import load_images

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='test_cuda.py has a real GPU')

SIZE = 101, 70
ROUNDING = 2  # The simulated decoder's last bit, and one more from resizing.


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('adaprompt_plugin.streams.loader.MOST_WORKERS', 0)
    with simulated_cuda() as gpu:
        yield gpu


@pytest.fixture
def backbone(gpu, tiny_clip):
    return OpenCLIP(tiny_clip).cuda()


def photos(count, size=SIZE):
    return write_files(Path('photos'), {f'{n:02}': jpeg(scene(*size, n)) for n in range(count)})


def loader_for(backbone, paths, batch_size=4, cached=False, gpu_decode=True):
    backbone.gpu_decode = gpu_decode
    order = np.arange(len(paths))
    return load_images(ZeroShot(backbone), paths, order, batch_size, 0, Catalog(cached))


def decoded_files(gpu):
    """The first call checks the decoder."""
    return sum(map(len, gpu.decoded[1:]))


def assert_same_pixels(backbone, paths):
    expected, found = (loaded_pixels(backbone, paths, decode) for decode in (False, True))
    assert list(found) == list(expected)
    for path in expected:
        assert (found[path] - expected[path]).abs().max() <= ROUNDING, path


def replaced(data, marker, offset, new):
    place = data.index(bytes([0xFF, marker])) + offset
    return data[:place] + new + data[place + len(new) :]


def awkward_files():
    """Files that the GPU must not get, besides those of the report."""
    whole, image = jpeg(scene(*SIZE)), scene(*SIZE)
    image.save(png := io.BytesIO(), 'PNG')
    return dict(
        wide_gamut=jpeg(image, icc_profile=rgb_profile(PROPHOTO, 1.8)),
        grey_gamma=jpeg(image.convert('L'), icc_profile=grey_profile(1.0)),
        adobe_rgb=whole[:2] + b'\xff\xee\0\x0eAdobe\0d\0\0\0\0\0' + whole[20:],
        png=png.getvalue(),
        strip=jpeg(scene(8100, 40)),
        heavy=whole + bytes(2**20),
        bad_table=replaced(whole, 0xC4, 5, b'\xff' * 16),
        no_table=replaced(whole, 0xC0, 12, b'\3'),
        arithmetic=replaced(whole, 0xC0, 1, b'\xc9'),
        bomb=replaced(whole, 0xC0, 5, b'\x70\x00\x70\x00'),
        marker_in_scan=replaced(whole, 0xDA, 200, b'\xff\xc0'),
    )


@pytest.mark.parametrize(
    'preprocessing',
    [
        dict(resize_mode='shortest', interpolation='bicubic'),
        dict(resize_mode='shortest', interpolation='bilinear', size=(24, 32)),
        dict(resize_mode='squash', interpolation='bicubic'),
        dict(resize_mode='longest', interpolation='bilinear', fill_color=90),
    ],
)
def test_every_kind_of_file_gives_the_same_picture(gpu, backbone, preprocessing):
    own = Backbone()
    own.freeze(backbone.clip, backbone.text.tokenizer, backbone.preprocess_cfg | preprocessing, 'a')
    # Bicubic resizing overshoots at such edges, and Pillow clips that after each direction.
    squares = np.random.default_rng(0).integers(0, 2, (14, 20)).repeat(5, 0).repeat(5, 1)
    plain = jpegs_for_gpu(*SIZE) | dict(edges=jpeg(Image.fromarray(np.uint8(255 * squares))))
    files = plain | jpegs_for_cpu(*SIZE) | awkward_files()
    assert_same_pixels(own, write_files(Path('photos'), files))
    assert decoded_files(gpu) == len(plain)


def test_damaged_files_are_reported_in_the_same_words(backbone):
    paths = write_files(Path('photos'), jpegs_for_cpu(*SIZE) | awkward_files())
    told = {False: [], True: []}
    for gpu_decode, errors in told.items():
        loader = loader_for(backbone, [*paths, 'missing.jpg'], gpu_decode=gpu_decode)
        loader.on_unreadable = lambda error, errors=errors: errors.append((error.row, str(error)))
        list(loader)
    assert told[True] == told[False]
    assert {'cut', 'empty', 'strip', 'bad_table', 'bomb'} <= {
        Path(paths[row]).stem for row, _ in told[True][:-1]
    }


def test_a_file_with_a_changed_byte_goes_to_the_gpu_only_if_the_cpu_reads_it_alike():
    whole, rng, accepted = jpegs_for_gpu(24, 16)['restarts'], np.random.default_rng(0), 0
    for place in range(len(whole)):
        data = whole[:place] + bytes([rng.integers(256)]) + whole[place + 1 :]
        if plain := plain_jpeg(data):
            accepted += 1
            assert read_image(plain.data).tobytes() == read_image(data).tobytes(), place
    assert 0 < accepted < len(whole)


def test_a_file_that_the_gpu_refuses_is_decoded_by_the_cpu_alone(gpu, backbone, monkeypatch):
    def choosy(files, *options):
        if any(file.numpy().tobytes() == refused for file in files):
            raise RuntimeError('Failed to decode batch: 6')
        return gpu.decode_jpegs(files, *options)

    paths = write_files(Path('photos'), files := jpegs_for_gpu(*SIZE))
    refused = plain_jpeg(files['tall']).data
    monkeypatch.setattr(torch.ops.image, 'decode_jpegs_cuda', choosy)
    assert_same_pixels(backbone, paths)
    assert decoded_files(gpu) == len(paths) - 1


def test_the_decoder_gets_a_bounded_number_of_pixels_at_once(gpu, backbone, monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.streams.gpu_decoding.PIXELS_AT_ONCE', 3 * 101 * 70)
    monkeypatch.setattr('adaprompt_plugin.streams.jpegs.MOST_PIXELS', 323 * 241)
    paths = [*photos(7), *write_files(Path('photos'), dict(large=jpeg(scene(400, 300))))]
    assert_same_pixels(backbone, paths)
    assert list(map(len, gpu.decoded[1:])) == [3, 3, 1]


@pytest.mark.parametrize('workers', [0, 1])
def test_the_tower_takes_large_batches_and_the_method_its_own(gpu, backbone, monkeypatch, workers):
    monkeypatch.setattr('adaprompt_plugin.streams.loader.LARGE_BATCH', 8)
    loader = loader_for(backbone, paths := photos(10))
    loader.options = dict(num_workers=workers)
    batches = list(loader)
    assert [batch.rows.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert gpu.calls['conv2d'] == 2
    assert gpu.calls['interpolate'] == 2 * len(batches), 'One size needs one call a direction.'
    for batch, plain in zip(batches, loader_for(backbone, paths, gpu_decode=False), strict=True):
        torch.testing.assert_close(batch['features'], plain['features'], atol=0.05, rtol=0)
        assert batch['inputs'].equal(plain['inputs'])
        assert [s.metainfo for s in batch['data_samples']] == [
            s.metainfo for s in plain['data_samples']
        ]


def test_each_decoder_has_its_own_cached_features(backbone):
    def run(paths, gpu_decode):
        batches = list(loader_for(backbone, paths, cached=True, gpu_decode=gpu_decode))
        return sum(b['stored_images'] for b in batches), torch.cat([b['features'] for b in batches])

    paths = photos(6) + write_files(Path('photos'), dict(cmyk=jpegs_for_cpu(*SIZE)['cmyk']))
    assert run(paths, False)[0] == run(paths[1::3], True)[0] == 0
    (some, mixed), (every, stored) = run(paths, True), run(paths, True)
    assert (some, every) == (2, 7) and stored.equal(mixed)
    fresh = torch.cat([batch['features'] for batch in loader_for(backbone, paths)])
    torch.testing.assert_close(mixed, fresh)
    assert not run(paths, False)[1].equal(mixed)


@pytest.mark.parametrize('method', ['auto', 'tent', 'zero'])
def test_methods_that_take_features_pixels_or_views_predict_alike(gpu, fitted_clip, method):
    paths, scores = photos(4), []
    for gpu_decode in (False, True):
        inferencer = AdaPromptInferencer(method, classes=CLASSES, backbone=fitted_clip)
        inferencer.model.backbone.gpu_decode = gpu_decode
        scores.append([result['pred_scores'] for result in inferencer(paths, batch_size=3)])
    np.testing.assert_allclose(*scores, atol=0.02)
    assert decoded_files(gpu) == (0 if method == 'zero' else 4)


def test_decoding_without_waiting_for_the_stream_would_fail(backbone, monkeypatch):
    monkeypatch.setattr(Stream, 'synchronize', lambda _: None)
    with pytest.raises(AssertionError, match='queued kernels'):
        list(loader_for(backbone, photos(2)))


def test_a_missing_or_wrong_decoder_is_refused_at_once(gpu, backbone, monkeypatch):
    def missing(*_):
        raise RuntimeError('decode_jpegs_cuda: torchvision not compiled with nvJPEG support')

    def wrong(*arguments):
        return [image.flip(0) for image in gpu.decode_jpegs(*arguments)]

    for decoder, told in ((missing, 'not compiled with nvJPEG'), (wrong, 'unlike the CPU')):
        monkeypatch.setattr(torch.ops.image, 'decode_jpegs_cuda', decoder)
        with pytest.raises(UserError, match=f'{told}.* Leave out --gpu-decode'):
            loader_for(backbone, [])


def test_a_backbone_that_resizes_in_its_own_way_is_refused(backbone):
    backbone.fit = lambda image: image.resize((32, 32))
    with pytest.raises(UserError, match='Leave out --gpu-decode'):
        loader_for(backbone, [])


def test_the_flag_is_refused_on_a_cpu(adaprompt, tiny_clip):
    flags = ['--classes', *CLASSES, '--backbone', tiny_clip, '--out', 'out.csv', '--gpu-decode']
    assert 'needs a GPU' in adaprompt('predict', *photos(1), *flags).refusal
