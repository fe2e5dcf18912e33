"""A label belongs to a picture's content. It follows a moved file, and reaches no other."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from photos import CLASSES, contents, read_rows, sha256, write_photos
from PIL import Image
from small import pictures

from adaprompt_plugin import AdaPromptInferencer, UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.images import catalog
from adaprompt_plugin.predict.outputs import manifest, tree

FLAT = ['photos']  # The one class folder of `write_photos`.


@pytest.fixture
def predict(adaprompt, tiny_clip):
    def run(*flags, images='photos'):
        model = ['--backbone', tiny_clip, '--method', 'auto', '--classes', *CLASSES]
        model += ['--cfg-options', 'model.broad_templates=False']
        return adaprompt(
            'predict', images, *model, '--out', 'out.csv', '--report', 'r.json', *flags
        )

    return run


@pytest.fixture
def photos(adaprompt):
    return write_photos('.', 12, FLAT)


def write_labels(paths, fingerprints=False, table='labels.csv'):
    """Returns the labels by content."""
    labels = {path: CLASSES[number % 3] for number, path in enumerate(paths)}
    rows = (f'{p},{label},{sha256(p) * fingerprints}\n' for p, label in labels.items())
    Path(table).write_text('path,label,sha256\n' + ''.join(rows))
    time.sleep(0.02)  # What happens next has a later date, even by the file system's coarse clock.
    return {sha256(path): label for path, label in labels.items()}


def taught():
    """The labels that the last run gave as the user's own, by content."""
    rows = [row for row in read_rows('out.csv') if row['confidence'] == '1.000000']
    assert len(rows) == json.loads(Path('r.json').read_text()).get('taught', 0)
    return {sha256(row['path']): row['label'] for row in rows}


def known_by(how, predict, paths):
    """Makes some labels, and returns them with the flags that bring them into a run."""
    labels = write_labels(paths, fingerprints=how == 'fingerprints')
    if how == 'earlier run':
        predict('--teach', 'labels.csv')
    if how != 'state':
        return labels, ['--teach', 'labels.csv']
    predict('--teach', 'labels.csv', '--save-state', 'state.pth')
    return labels, ['--load-state', 'state.pth']


WAYS = pytest.mark.parametrize('how', ['fingerprints', 'earlier run', 'state'])


@WAYS
def test_a_new_picture_under_an_old_name_gets_no_label(predict, photos, how):
    labels, flags = known_by(how, predict, photos[:6])
    write_photos('.', 4, FLAT, seed=1)
    outcome = predict(*flags)
    assert how == 'state' or 'labelled them, and so not taught: photos/000' in outcome.out
    assert taught() == {content: labels[content] for content in map(sha256, photos[4:6])}


@pytest.mark.parametrize('how', ['fingerprints', 'earlier run'])
def test_a_table_of_replaced_pictures_alone_is_refused_with_the_way_out(predict, photos, how):
    _, flags = known_by(how, predict, photos[:6])
    write_photos('.', 12, FLAT, seed=1)
    assert 'is gone or has changed' in predict(*flags).refusal
    labels = write_labels(photos[:6])
    assert predict(*flags).status == 0 and taught() == labels


def test_a_table_that_is_older_than_its_replaced_files_is_refused_until_it_is_saved(
    predict, photos
):
    predict()
    write_labels(photos[:6])
    for old, new in (0, 'spare'), (1, photos[0]), ('spare', photos[1]):
        os.rename(photos[old] if isinstance(old, int) else old, new)
    assert 'seems to have been replaced' in predict('--teach', 'labels.csv').refusal
    labels = write_labels(photos[:6])
    assert predict('--teach', 'labels.csv').status == 0 and taught() == labels


def test_rows_for_a_folder_that_is_not_here_are_passed_over(predict, photos):
    Path('labels.csv').write_text('path,label\ntrain/000.png,fox\nphotos/001.png,bear\n')
    assert 'name none of the images: train/000.png' in predict('--labels', 'labels.csv').out


def test_corrected_predictions_are_never_overwritten(predict, photos):
    assert predict().status == predict('--no-store').status == 0
    Path('out.csv').write_text(corrected := Path('out.csv').read_text().replace('000.png,', '000,'))
    assert 'have been edited' in predict().refusal and Path('out.csv').read_text() == corrected


def test_a_folder_that_is_swapped_for_an_older_one_gets_no_label(predict, photos):
    write_photos('older', 12, FLAT, seed=1)
    write_labels(photos[:6])
    predict('--teach', 'labels.csv')
    shutil.rmtree('photos')
    Path('older/photos').rename('photos')
    assert 'labels none' in predict('--teach', 'labels.csv').refusal


@WAYS
def test_labels_follow_files_that_are_moved_renamed_or_swapped(predict, photos, how):
    labels, flags = known_by(how, predict, photos[:6])
    Path('photos/done').mkdir()
    for number, path in enumerate(photos[:4]):
        os.rename(path, f'photos/done/{number}.png')
    for old, new in (4, 0), (5, 4), (0, 5):
        os.rename(photos[old], photos[new])
    assert (outcome := predict(*flags)).status == 0 and taught() == labels
    assert 'not taught' not in outcome.out


@pytest.mark.parametrize('flag', ['--teach', '--labels'])
def test_a_plain_table_whose_files_have_moved_unseen_is_refused(predict, photos, flag):
    write_labels(photos[:6])
    Path('photos/done').mkdir()
    for path in photos[1:6]:
        shutil.move(path, 'photos/done')
    assert 'may be that picture or another' in predict(flag, 'labels.csv').refusal
    for number, path in enumerate(Path('photos/done').iterdir()):
        path.rename(path.with_stem(f'new {number}'))
    assert '5 of the 6 rows' in predict(flag, 'labels.csv').refusal


@pytest.mark.parametrize('how', ['fingerprints', 'earlier run', 'unseen'])
@pytest.mark.parametrize('images', ['.', 'backup', 'backup/photos'])
def test_the_labels_of_deleted_files_reach_no_namesake(predict, photos, how, images):
    _, flags = known_by(how, predict, photos[:6])
    write_photos('backup', 12, FLAT, seed=1)
    for path in photos[:6]:
        os.remove(path)
    assert 'labels none' in predict(*flags, images=images).refusal


@pytest.mark.parametrize('flag', ['--teach', '--labels'])
def test_a_table_that_fits_two_folders_is_refused(predict, monkeypatch, flag):
    for seed, folder in enumerate('AB'):
        write_photos(folder, 12, FLAT, seed=seed)
    monkeypatch.chdir('A')
    write_labels(sorted(Path('photos').iterdir())[:6])
    monkeypatch.chdir('../B')
    assert 'could be' in predict(flag, '../A/labels.csv').refusal


def test_with_fingerprints_the_other_folders_pictures_teach(predict, monkeypatch):
    for seed, folder in enumerate('AB'):
        write_photos(folder, 12, FLAT, seed=seed)
    monkeypatch.chdir('A')
    write_labels(sorted(Path('photos').iterdir())[:6], fingerprints=True)
    monkeypatch.chdir('../B')
    assert 'Images taught: 6' in predict('--teach', '../A/labels.csv').out
    assert all(row['confidence'] != '1.000000' for row in read_rows('out.csv'))


def write_forms(count=24):
    """Scans that differ in one pixel, or only where the centre crop does not reach."""
    Path('photos').mkdir()
    for number in range(count):
        form = np.tile(pictures([0])[0], (1, 2, 1))
        form[number, 32 * (number % 2), 0] ^= 1 + 32 * (number % 2)
        Image.fromarray(form).save(f'photos/{number:02d}.png')
    return sorted(map(str, Path('photos').iterdir()))


@WAYS
def test_a_look_alike_is_not_taught(predict, how):
    labels, flags = known_by(how, predict, write_forms()[:1])
    assert 'Images taught: 1.' in predict(*flags).out and taught() == labels


def test_look_alikes_may_have_different_labels_in_the_inferencer(adaprompt, tiny_clip):
    forms = write_forms(8)
    inferencer = AdaPromptInferencer('auto', classes=CLASSES, backbone=tiny_clip)
    inferencer.teach(forms[:3], CLASSES)
    inferencer.save('state.pth')
    again = AdaPromptInferencer.from_state('state.pth')
    for results in inferencer.fit(forms), inferencer(forms), again(forms, adapt=False):
        assert [r['pred_class'] for r in results if r['pred_score'] == 1] == CLASSES
    assert sorted(inferencer.suggest(forms, 8)) == forms[3:]
    with pytest.raises(UserError, match='copy of an earlier one'):
        inferencer.teach([forms[0], forms[0]], CLASSES[:2])


def test_the_inferencer_knows_a_picture_in_any_form(photos, tiny_clip):
    inferencer = AdaPromptInferencer('auto', classes=CLASSES, backbone=tiny_clip)
    forms = [
        photos[0],
        Path(photos[0]).read_bytes(),
        image := Image.open(photos[0]),
        np.array(image),
    ]
    for number, form in enumerate(forms):
        inferencer.teach([form], [number % 3], channel_order='rgb')
        results = inferencer(forms, adapt=False, channel_order='rgb')
        assert {(r['pred_label'], r['pred_score']) for r in results} == {(number % 3, 1)}


@pytest.mark.parametrize('change', ['--fast', 'processor'])
def test_state_knows_its_pictures_under_other_rounding(predict, photos, monkeypatch, change):
    labels, flags = known_by('state', predict, photos[:6])
    if change == 'processor':
        encode = OpenCLIP.encode
        monkeypatch.setattr(OpenCLIP, 'encode', lambda self, x: encode(self, x).round(decimals=1))
    assert predict(*flags, '--fast' if change == '--fast' else '--no-store').status == 0
    assert taught() == labels


def test_copies_share_their_label_and_may_not_have_two(predict, photos):
    shutil.copy(photos[0], 'photos/copy.png')
    write_labels(photos[:1])
    assert 'Images taught: 2' in predict('--teach', 'labels.csv').out
    write_labels([photos[0], 'photos/copy.png'])
    assert 'the same picture as photos/000.png' in predict('--teach', 'labels.csv').refusal


def test_kaggles_numbers_mean_what_its_class_file_says(adaprompt, tiny_clip, photos):
    Path('classes.json').write_text('{"1": "cat", "0": "dog"}')
    Path('train.csv').write_text('image_id,label\n000.png,0\n001.png,1\n002,1.0\n')
    flags = [
        '--backbone',
        tiny_clip,
        '--method',
        'auto',
        '--out',
        'out.csv',
        '--teach',
        'train.csv',
    ]
    assert adaprompt('predict', 'photos', '--classes-file', 'classes.json', *flags).status == 0
    assert [row['label'] for row in read_rows('out.csv')[:3]] == ['dog', 'cat', 'cat']
    assert 'numbers them' in adaprompt('predict', 'photos', '--classes', 'a', 'b', *flags).refusal


def test_saving_state_never_drops_a_taught_label(predict, photos, tiny_clip):
    known_by('state', predict, photos[:3])
    before = Path('state.pth').read_bytes()
    write_labels(photos[1:6])
    for flags in [], ['--teach', 'labels.csv']:
        assert 'would be lost' in predict('--save-state', 'state.pth', *flags).refusal
    assert 'holds taught labels' in predict('--report', 'state.pth').refusal
    with pytest.raises(UserError, match='would be lost'):
        AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip).save('state.pth')
    other_task = AdaPromptInferencer('auto', classes=['in', 'out'], backbone=tiny_clip)
    other_task.teach(photos, [0] * len(photos))
    for path, cause in ('state.pth', 'would be lost'), ('labels.csv', 'holds labels'):
        with pytest.raises(UserError, match=cause):
            other_task.save(path)
    assert Path('state.pth').read_bytes() == before
    saving = ['--teach', 'labels.csv', '--save-state', 'state.pth']
    assert predict(*saving, '--load-state', 'state.pth').status == 0
    write_labels(photos[::-1])
    assert predict(*saving).status == 0


def test_a_rerun_reads_no_file_and_a_move_encodes_none(predict, photos, cache, monkeypatch):
    write_labels(photos[:3])
    flags = ['--teach', 'labels.csv', '--review', 'r.html', '--sort-into', 'tree', '--copy']
    predict(*flags)
    stored = sorted(cache.rglob('*.features'))
    with monkeypatch.context() as patch:
        for reader in 'file_digest', 'needed_range', 'read_image':
            patch.setattr(catalog, reader, lambda *_: pytest.fail('A file was read.'))
        for module in manifest, tree:
            patch.setattr(module, 'file_digest', lambda *_: pytest.fail('A copy was read.'))
        assert predict(*flags).status == 0
    Path('photos').rename('moved')
    Path('moved/000.png').chmod(0o640)
    monkeypatch.setattr(catalog, 'read_image', lambda *_: pytest.fail('A file was decoded.'))
    assert predict(*flags, images='moved').status == 0
    assert sorted(cache.rglob('*.features')) == stored


def test_a_file_that_changes_during_the_run_lends_its_feature_to_no_other(
    predict, photos, monkeypatch
):
    first, read = Path(photos[0]).read_bytes(), catalog.read_image

    def overwrite_and_read(path, *options):
        if path == photos[0]:
            shutil.copy(photos[1], path)
        return read(path, *options)

    with monkeypatch.context() as patch:
        patch.setattr(catalog, 'read_image', overwrite_and_read)
        assert 'was changed during the run' in predict().err
    Path(photos[0]).write_bytes(first)
    predict()
    stored = [float(row['confidence']) for row in read_rows('out.csv')]
    predict('--no-store')
    assert stored == pytest.approx([float(r['confidence']) for r in read_rows('out.csv')], abs=1e-3)


class Folder:
    """A user's folder, and what should be true of it after any sequence of changes."""

    def __init__(self, predict, seed, how):
        self.predict, self.random, self.how = predict, random.Random(seed), how
        self.new = iter(pictures(np.arange(100) % 3, seed))
        self.rows = {}  # By content: a path and a label.
        Path('photos/sub').mkdir(parents=True)
        for _ in range(5):
            self.add()

    def files(self):
        return sorted(Path('photos').rglob('*.png'))

    def some(self):
        return self.random.choice(self.files())

    def free(self):
        """One of few names, so that they come round again."""
        names = {Path(f'photos/{sub}{n}.png') for sub in ('', 'sub/') for n in range(12)}
        return self.random.choice(sorted(names.difference(self.files())))

    def add(self):
        Image.fromarray(next(self.new)).save(self.free())

    def duplicate(self):
        shutil.copy(self.some(), self.free())

    def move(self):
        path = self.some()
        other = Path('photos' if path.parent.name == 'sub' else 'photos/sub', path.name)
        path.replace(other)

    def rename(self):
        self.some().rename(self.free())

    def overwrite(self):
        Image.fromarray(next(self.new)).save(self.some())

    def delete(self):
        self.some().unlink()

    def teach(self):
        path = self.some()
        self.rows[sha256(path)] = path, self.random.choice(CLASSES)
        if self.how == 'plain table':  # Its writer names the files as they are now.
            now = {sha256(file): file for file in self.files()}
            self.rows = {c: (now[c], label) for c, (_, label) in self.rows.items() if c in now}
        own = self.how != 'plain table'
        lines = (f'{path},{label},{c * own}\n' for c, (path, label) in self.rows.items())
        Path('labels.csv').write_text('path,label,sha256\n' + ''.join(lines))
        self.rerun(teaches=True)

    def rerun(self, teaches=False):
        originals, copies = contents('photos'), contents('tree', links=False)
        labels = {content: label for content, (_, label) in self.rows.items()}
        flags = ['--sort-into', 'tree', *self.random.choice([['--copy'], []])]
        if labels and (teaches or self.how != 'state'):
            flags += ['--teach', 'labels.csv']
        if self.how == 'state':
            flags += ['--save-state', 'state.pth']
            flags += ['--load-state', 'state.pth'] if Path('state.pth').exists() else []
        outcome = self.predict(*flags)
        assert contents('photos') == originals
        assert copies - originals <= contents('tree', links=False)
        expected = {content: label for content, label in labels.items() if content in originals}
        if outcome.status:
            assert 'labels none' in outcome.refusal and not expected
            return
        rows = read_rows('out.csv')
        assert {
            sha256(r['path']): r['label'] for r in rows if r['confidence'] == '1.000000'
        } == expected
        assert all(sha256(row['path']) in contents(f'tree/{row["label"]}') for row in rows)


@pytest.mark.parametrize('how', ['fingerprints', 'plain table', 'state'])
@pytest.mark.parametrize('seed', range(3))
def test_no_last_copy_goes_and_no_label_reaches_other_content(predict, seed, how):
    folder = Folder(predict, seed, how)
    changes = ['add', 'duplicate', 'move', 'rename', 'overwrite', 'delete', 'teach', 'rerun']
    for change in ['teach', *folder.random.choices(changes, k=30), 'rerun']:
        getattr(folder, change if len(folder.files()) > 2 else 'add')()
