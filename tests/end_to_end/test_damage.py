"""Damage to a stored file is noticed or harmless, and a method that diverges says so."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from photos import write_photos
from small import EAGER, build_method, pictures, read_results

from adaprompt_cli import main
from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.evaluation.record import read_record
from adaprompt_plugin.streams.cache import FeatureCache
from adaprompt_plugin.utils.files import read_tensors

DAMAGE = st.tuples(
    st.sampled_from(['flip', 'zero', 'cut', 'digit']), st.floats(0, 0.999), st.integers(1, 4096)
)


def damaged(data, kind, share, size):
    data, place = bytearray(data), int(share * len(data))
    if kind == 'flip':
        data[place] ^= 1 << size % 8
    elif kind == 'zero':
        data[place : place + size] = bytes(len(data[place : place + size]))
    elif kind == 'cut':
        del data[place:]
    else:  # It leaves JSON valid.
        digits = [i for i, byte in enumerate(data) if byte in b'12345678']
        data[digits[int(share * len(digits))]] += 1
    return bytes(data)


@pytest.fixture(scope='module')
def work_dir(tmp_path_factory, fitted_clip, data_root):
    folder = tmp_path_factory.mktemp('work')
    flags = ['--backbone', fitted_clip, '--data-root', data_root, '--corruptions', 'fog', *EAGER]
    assert not main(['test', 'adaprompt_plus_cifar10c', '--work-dir', *map(str, [folder, *flags])])
    return folder


READERS = {
    'results.json': read_record,
    'adapted.pth': lambda path: read_tensors(path, 'adapted state', 2),
    'snapshots/stream-000.pth': lambda path: read_tensors(path, 'snapshot', 2),
}


@pytest.mark.parametrize('name', READERS)
@given(damage=DAMAGE)
def test_a_damaged_file_is_refused_or_reads_as_before(work_dir, name, damage):
    (work_dir / 'copy').write_bytes(damaged((work_dir / name).read_bytes(), *damage))
    try:
        found = READERS[name](work_dir / 'copy')
    except UserError:
        return
    expected = READERS[name](work_dir / name)
    np.testing.assert_equal(*(plain({k: v[k] for k in expected}) for v in (found, expected)))


def plain(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, value)


@given(damage=DAMAGE)
def test_a_damaged_cached_feature_is_never_served_and_is_cached_again(tmp_path_factory, damage):
    root, features = tmp_path_factory.mktemp('store'), np.random.default_rng(0).random((20, 64))
    places, features = [('partition', bytes([n]) * 16) for n in range(20)], features.astype('<f4')

    def served():
        store = FeatureCache(root, 'encoder', 64)
        found = {n: f for n, place in enumerate(places) if (f := store.get(*place)) is not None}
        assert all(np.array_equal(feature, features[n]) for n, feature in found.items())
        missing = [n for n in range(20) if n not in found]
        store.add([places[n] for n in missing], features[missing])
        store.flush()
        return len(found)

    assert served() == 0
    (path,) = root.rglob('*.features')
    path.write_bytes(damaged(path.read_bytes(), *damage))
    served()
    assert served() == 20


def zero_the_middle(path):
    path.write_bytes(damaged(path.read_bytes(), 'zero', 0.5, 1024))


def test_damaged_features_are_made_again_and_change_no_prediction(run, cache):
    first = run('adaprompt_cifar10c', *EAGER)
    zero_the_middle(next(cache.rglob('*.features')))
    again = run('adaprompt_cifar10c', *EAGER)
    assert 0 < again['stored_images'] < 40
    confidences = (results['predictions']['confidence'] for results in (first, again))
    np.testing.assert_allclose(*confidences, atol=1e-3)


def test_a_damaged_snapshot_or_state_is_refused_and_damaged_results_are_written_again(
    adaprompt, small_run
):
    command = ['test', 'adaprompt_cifar10c', *small_run, *EAGER, '--work-dir', 'work']
    adaprompt(*command)
    expected = read_results('work')
    for name in ('results.json', 'predictions.npz', 'adapted.pth'):
        zero_the_middle(Path('work', name))
        if name == 'adapted.pth':
            assert 'damaged' in adaprompt(*command[:2], 'work/adapted.pth', *command[2:]).refusal
        assert adaprompt(*command, '--resume').status == 0
        np.testing.assert_equal(read_results('work')['predictions'], expected['predictions'])
        assert READERS['adapted.pth']('work/adapted.pth')
    zero_the_middle(Path('work/snapshots/stream-002.pth'))
    assert 'stream-002.pth' in adaprompt(*command, '--resume').refusal


@pytest.mark.parametrize('text', ['{"format": 1}', '[]', '{"format": 1, "domains": []}', ''])
def test_a_record_without_its_contents_is_named(tmp_path, text):
    (tmp_path / 'results.json').write_text(text)
    with pytest.raises(UserError, match=r'results\.json is damaged'):
        read_record(tmp_path / 'results.json')


def test_a_record_that_a_program_has_written_anew_opens(work_dir, tmp_path, warned):
    record = json.loads((work_dir / 'results.json').read_text())
    (tmp_path / 'copy').write_text(json.dumps(record, sort_keys=True, indent=4), 'utf-8-sig')
    assert read_record(tmp_path / 'copy') == read_record(work_dir / 'results.json') and not warned
    (tmp_path / 'copy').write_text(json.dumps(dict(record, note='mine')))
    assert read_record(tmp_path / 'copy')['note'] == 'mine' and 'was changed' in warned[0]


WILD = {'optimizer.lr': 1e30}
FILLING = {'buffer.capacity': 4, 'buffer.threshold': 0.1}
DIVERGING = dict(
    adaprompt=WILD | FILLING,
    adaprompt_released=WILD | FILLING,
    adaprompt_plus=WILD | FILLING,
    tpt=WILD | dict(views=2),
    tpt_continual=WILD | dict(views=2),
    tent=WILD,
    cliptta=WILD,
    tda=dict(alpha=1e39),
    zeroshot=dict(stages=[dict(type='Discriminant', strength=1e39)]),
)


@pytest.mark.parametrize('method', DIVERGING)
def test_a_method_that_diverges_says_so_before_any_output(method, fitted_clip):
    model = build_method(method, OpenCLIP(fitted_clip), CLASSES, **DIVERGING[method])
    pixels = torch.from_numpy(pictures(np.arange(40) % 10)).permute(0, 3, 1, 2)
    with pytest.raises(UserError, match='has diverged'):
        for batch in (pixels if model.tunes_image_tower else model.backbone(pixels)).split(10):
            assert model.step(batch).softmax(dim=-1).isfinite().all()


def test_the_commands_end_with_one_line_and_write_no_nan(adaprompt, small_run, fitted_clip):
    wild = [*EAGER, 'model.optimizer.lr=1e30']
    test = adaprompt('test', 'adaprompt_cifar10c', *small_run, '--work-dir', 'work', *wild)
    assert 'Lower model.optimizer.lr' in test.refusal and not Path('work/results.json').exists()

    write_photos('photos')
    flags = ['--class-folders', '--backbone', fitted_clip, '--batch-size', 4, '--out', 'p.csv']
    flags += ['--method', 'adaprompt']
    predict = adaprompt('predict', 'photos', *flags, '--save-state', 's.pth', *wild)
    assert predict.status == 1 and 'Lower model.optimizer.lr' in predict.err
    assert 'nan' not in Path('p.csv').read_text() and not Path('s.pth').exists()
