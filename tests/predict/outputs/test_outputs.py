"""What `adaprompt predict` can write besides its table, its cached features, and its classes."""

import io
import json
import os
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CIFAR
from photos import CLASSES, read_rows, write_photos
from PIL import Image
from small import EAGER, build_method, pictures

from adaprompt_plugin import __version__
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.predict.inputs.classes import read_classes

NAMED = ['--classes', *CLASSES]


@pytest.fixture
def photos(adaprompt):
    return write_photos('photos')


@pytest.fixture
def predict(adaprompt, photos, tiny_clip):
    def run(*flags, images='photos'):
        return adaprompt('predict', images, '--backbone', tiny_clip, '--out', 'out.csv', *flags)

    return run


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the batches that the image tower gets."""
    sizes, encode = [], OpenCLIP.encode
    monkeypatch.setattr(OpenCLIP, 'encode', lambda self, x: sizes.append(len(x)) or encode(self, x))
    return sizes


def test_a_rerun_encodes_only_what_is_new(predict, photos, encoded):
    def count(*flags):
        encoded.clear()
        assert predict(*flags).status == 0
        return sum(encoded)

    assert count(*NAMED) == 24
    first = Path('out.csv').read_bytes()
    assert count(*NAMED) == 0 and Path('out.csv').read_bytes() == first
    Path('taught.csv').write_text('path,label\n000.png,cat\n')
    assert count('--classes', 'cat', 'dog', '--method', 'auto', '--teach', 'taught.csv') == 0
    shutil.copy(photos[0], 'photos/copy.png')
    Image.open(photos[0]).rotate(90).save('photos/new.png')
    Image.open(photos[1]).rotate(90).save(photos[1])
    assert count(*NAMED) == 2
    assert count(*NAMED, '--no-store') == 26


def test_the_zero_shot_label_stands_beside_ours(predict):
    predict(*NAMED, '--method', 'adaprompt', '--no-adapt')
    plain = [row['label'] for row in read_rows('out.csv')]
    predict(*NAMED, '--method', 'adaprompt', *EAGER, '--batch-size', 4, '--zero-shot')
    assert [row['zero_shot'] for row in read_rows('out.csv')] == plain
    predict(*NAMED, '--method', 'adaprompt', '--zero-shot', '--out', 'out.jsonl')
    assert [
        json.loads(line)['zero_shot'] for line in Path('out.jsonl').read_text().splitlines()
    ] == plain


@pytest.mark.parametrize('end', [b'\n', b'\r\n', b'\0'])
def test_paths_come_on_standard_input(predict, photos, monkeypatch, end):
    piped = b''.join(os.fsencode(path) + end for path in photos[::-1]) + end
    monkeypatch.setattr(sys, 'stdin', io.TextIOWrapper(io.BytesIO(piped)))
    assert predict(*NAMED, images='-').status == 0
    assert [row['path'] for row in read_rows('out.csv')] == photos[::-1]
    assert 'No path on standard input' in predict(*NAMED, images='-').refusal


def test_the_version_and_a_first_line_come_before_torch():
    def run(*arguments):
        command = [sys.executable, '-X', 'importtime', '-m', 'adaprompt_cli', *arguments]
        output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        with subprocess.Popen(command, **output) as process:
            before_torch = ''.join(takewhile(lambda line: 'torch' not in line, process.stdout))
            process.kill()  # The rest of the import would take seconds.
        return before_torch

    assert f'adaprompt {__version__}\n' in run('--version')
    assert 'Loading the model' in run('predict', 'absent', '--out', 'out.csv')


def facts(paths):
    return [(os.stat(path).st_ctime_ns, Path(path).read_bytes()) for path in paths]


@pytest.mark.parametrize('flags', [[], ['--copy']])
def test_the_tree_has_every_image_and_leaves_the_originals(predict, photos, flags):
    shutil.copy(photos[0], 'photos/fox/000.png')  # A second of that name.
    before = facts(photos)
    for classes in CLASSES, ['../up', 'a/b', 'A:B']:  # The second run replaces the first's tree.
        assert predict('--classes', *classes, '--sort-into', 'tree', *flags).status == 0
        files = list(Path('tree').glob('*/*'))
        assert len(files) == 25 and {file.is_symlink() for file in files} == {not flags}
    folders = {'../up': '_._up', 'a/b': 'a_b', 'A:B': 'A_B (2)'}
    expected = [(folders[r['label']], Path(r['path']).read_bytes()) for r in read_rows('out.csv')]
    assert sorted((file.parent.name, file.read_bytes()) for file in files) == sorted(expected)
    assert facts(photos) == before and sorted(os.listdir()) == ['out.csv', 'photos', 'tree']


def test_a_tree_never_replaces_a_users_work(predict):
    for folder in 'photos', 'photos/sorted', '.':
        assert 'overlap' in predict(*NAMED, '--sort-into', folder).refusal
    predict(*NAMED, '--sort-into', 'tree')
    assert 'overlap' in predict(*NAMED, '--sort-into', 'tree', images='tree').refusal
    link = next(Path('tree').glob('*/*'))
    link.rename(moved := Path('tree', link.name))
    assert 'would be lost' in predict(*NAMED, '--sort-into', 'tree').refusal
    assert moved.is_symlink()


def test_outliers_are_marked_and_a_folder_without_any_stays_whole(
    adaprompt, fitted_clip, monkeypatch
):
    Path('photos').mkdir()
    for number, array in enumerate(pictures(labels := np.arange(200) % 10)):
        Image.fromarray(array).save(f'photos/{number:03d}.png')

    def run(classes, *flags):
        common = ['--backbone', fitted_clip, '--out', 'out.csv', '--method', 'zeroshot', '--reject']
        assert adaprompt('predict', 'photos', '--classes', *classes, *common, *flags).status == 0
        rows = read_rows('out.csv')
        return (
            np.array([json.loads(row[key]) for row in rows]) for key in ('rejected', 'belonging')
        )

    assert next(run(CIFAR)).mean() <= 0.05
    # This small model is sure of every image. test_auto_on_clip.py tries the real threshold.
    monkeypatch.setattr('adaprompt_plugin.predict.outliers.THRESHOLD', 0.55)
    rejected, belonging = run(CIFAR[:7], '--sort-into', 'tree')
    assert np.mean(belonging[labels >= 7, None] < belonging[labels < 7]) > 0.76
    assert len(list(Path('tree').glob('_rejected/*'))) == rejected.sum() > 0


DESCRIBED = dict(recyclable=['a glass bottle', 'a tin can'], food=[])


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('classes.json', '\ufeff' + json.dumps(DESCRIBED, indent=1).replace('\n', '\r\n')),
        ('classes.csv', 'Class;Phrase\nrecyclable;a glass bottle\nfood;\n\nRecyclable;a tin can\n'),
    ],
)
def test_a_class_file_describes_classes_and_state_remembers_it(predict, name, text):
    Path(name).write_text(text, 'utf-8')
    assert read_classes(name) == DESCRIBED
    predict('--classes-file', name, '--method', 'auto', '--save-state', 'state.pth')
    assert {row['label'] for row in read_rows('out.csv')} <= {*DESCRIBED}
    loaded = ['--method', 'auto', '--load-state', 'state.pth', '--no-adapt']
    predict(*loaded)
    from_state = read_rows('out.csv')
    predict(*loaded, '--classes-file', name)
    assert read_rows('out.csv') == from_state
    Path('other.json').write_text(json.dumps(dict(DESCRIBED, food=['an apple'])))
    assert 'other phrases' in predict(*loaded, '--classes-file', 'other.json').refusal


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('{"a": ["x"], "b": ["y"], "a": []}', 'twice'),
        ('{"cat": "a pet", "cow": "cattle"}', 'list of phrases'),
        ('{"cat": [1], "dog": []}', 'list of phrases'),
        ('{"cat": ["x"],}', 'not JSON'),
        ('[1, 2]', 'not a class name'),
    ],
)
def test_a_faulty_description_is_refused(predict, text, message):
    Path('classes.json').write_text(text)
    assert message in predict('--classes-file', 'classes.json').refusal


@pytest.mark.parametrize('method', ['adaprompt', 'auto'])
def test_a_described_class_is_the_mean_of_its_phrases(tiny_clip, method):
    apart = build_method(method, tiny_clip, ['glass bottle', 'tin can', 'food']).prompts.untouched
    model = build_method(method, tiny_clip, DESCRIBED)
    expected = F.normalize(torch.stack([apart[:, :2].mean(dim=1), apart[:, 2]], dim=1), dim=-1)
    torch.testing.assert_close(model.prompts.untouched, expected)
    assert model.fit(torch.randn(70, 32)).shape == (70, 2)


def test_a_class_is_added_to_saved_state(predict):
    predict(*NAMED, '--method', 'adaprompt', *EAGER, '--batch-size', 8, '--save-state', 'state.pth')
    loaded = ['--load-state', 'state.pth', '--no-adapt', '--top-k', 4]

    def odds(*flags):
        assert predict(*loaded, *flags).status == 0
        row = read_rows('out.csv')[0]
        return {
            row[key]: float(row[key.replace('label', 'confidence')])
            for key in row
            if 'label' in key
        }

    before, after = odds(), odds(*NAMED, 'wolf', '--save-state', 'wider.pth')
    assert after.keys() == {*CLASSES, 'wolf'}
    tuned = [torch.load(name)['state']['parameters'] for name in ('state.pth', 'wider.pth')]
    torch.testing.assert_close(*tuned)
    assert max(CLASSES, key=after.get) == max(CLASSES, key=before.get)
    predict(*NAMED, '--method', 'tda', '--save-state', 'state.pth')
    assert 'No class can be added' in predict(*loaded, *NAMED, 'wolf', '--method', 'tda').refusal
