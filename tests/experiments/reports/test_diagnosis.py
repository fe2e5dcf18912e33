"""The diagnosis: purity as the engine counts it, and the report's table and pictures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pdflatex import compiled
from sklearn.metrics import confusion_matrix, recall_score
from small import EAGER, write_cifar_c

from adaprompt_plugin import BUFFERS, Buffer
from adaprompt_plugin.methods import AdaPrompt

pytest_plugins = ['processes']
PICTURES = ('confusions', 'shares', 'purity')


class EveryOther(Buffer):
    """The latest of the images at odd places, so that a test knows what it holds."""

    def reset(self):
        super().reset()
        self.turn = 0

    def offer(self, sample):
        self.turn += 1
        if self.turn % 2 == 0:
            self.samples = [*self.samples, sample][-self.capacity :]


@pytest.fixture
def mislabelled(tmp_path):
    """Flags for data in which a third of the labels are wrong, and so are the pseudo-labels."""
    folder = write_cifar_c(tmp_path / 'noisy/CIFAR-10-C', ['fog', 'snow'], rows=48)
    labels = np.load(folder / 'labels.npy')
    labels[::3] = (labels[::3] + 1) % 10
    np.save(folder / 'labels.npy', labels)
    return ['--data-root', folder.parent]


@pytest.fixture
def drawn(adaprompt, undrawn):
    """Reports a folder, and gives the figures of its diagnosis by name."""

    def drawn(folder):
        undrawn.clear()
        outcome = adaprompt('report', folder)
        assert outcome.status == 0, outcome.err
        return dict(zip(PICTURES, undrawn[-6::2], strict=True))

    return drawn


def counts(results, domain='fog'):
    columns = ['seen', 'taken', 'taken_right', 'held', 'held_right']
    return pd.DataFrame(results['domains'][domain]['purity'], columns=columns).set_index('seen')


def curves(axes):
    return {line.get_label(): line.get_ydata() for line in axes.lines}


def test_purity_is_that_of_the_images_that_the_buffer_holds(run, mislabelled, drawn, monkeypatch):
    monkeypatch.setitem(BUFFERS.module_dict, 'EveryOther', EveryOther)
    # With the prompts of the last reset, a pseudo-label is the prediction before adapting.
    Path('mine.py').write_text(
        "_base_ = 'adaprompt::adaprompt_cifar10c.py'\n"
        "buffer = dict(_delete_=True, type='EveryOther', capacity=12)\n"
        "model = dict(buffer=buffer, labels_from='reset')\n"
    )
    results = run('mine.py', *mislabelled, '--corruptions', 'fog')
    right = results['predictions']['before'] == results['predictions']['label']
    assert 0.3 < right.mean() < 0.8

    found = counts(results)
    assert found.taken.tolist() == [0, 1] * 24
    assert found.taken_right[1::2].tolist() == right[1::2].tolist()
    held = {seen: right[1:seen:2][-12:] for seen in (16, 32, 48)}
    looks = found[found.held > 0]
    assert looks.held.to_dict() == {seen: len(own) for seen, own in held.items()}
    assert looks.held_right.to_dict() == {seen: own.sum() for seen, own in held.items()}

    lines = curves(drawn(results['work_dir'])['purity'].axes[0])
    taken = 100 * right[1::2].reshape(2, -1).mean(axis=1)
    np.testing.assert_allclose(lines['Pseudo-labels taken in'], taken)
    buffer = [held[16].mean(), np.r_[held[32], held[48]].mean()]
    np.testing.assert_allclose(lines['Buffer'], 100 * np.array(buffer))


@pytest.mark.parametrize(
    ('method', 'flags'),
    [
        ('tda', []),
        ('oga', []),
        ('adapt', []),
        ('adaprompt_plus', [*EAGER, 'model.interval=8']),
        ('cliptta', ['--limit', 16, '--cfg-options', 'model.steps=1']),
    ],
)
def test_caches_of_features_and_of_pixels_are_known_again(run, mislabelled, method, flags):
    results = run(f'{method}_cifar10c', *mislabelled, *flags)
    total = counts(results).sum()
    assert 0 < total.taken_right < total.taken and 0 < total.held_right < total.held
    if method == 'tda':  # It keeps three images of each pseudo-label.
        kept = np.bincount(results['predictions']['before']).clip(max=3).sum()
        assert counts(results).held.iloc[-1] == kept


def test_looking_changes_no_prediction(run, monkeypatch):
    seen = run('adaprompt_cifar10c', *EAGER)
    monkeypatch.setattr(AdaPrompt, 'held_samples', lambda _: None)
    unseen = run('adaprompt_cifar10c', *EAGER)
    np.testing.assert_equal(seen['predictions'], unseen['predictions'])
    assert counts(seen).held.any() and 'purity' not in unseen['domains']['fog']


def test_a_checkpoints_samples_from_elsewhere_do_not_count(run):
    first = run('tda_cifar10c', '--corruptions', 'snow')
    start = f'load_from={first["work_dir"]}/adapted.pth'
    found = counts(run('tda_cifar10c', '--limit', 4, '--cfg-options', start))
    assert counts(first, 'snow').held.iloc[-1] > 4 >= found.held.iloc[-1]


def test_purity_outlives_a_stop_and_a_snapshot_without_it(adaprompt, eager_run, trouble):
    def finish(folder):
        assert adaprompt('test', *eager_run, '--work-dir', folder, '--resume').status == 0
        return json.loads(Path(folder, 'results.json').read_text())

    trouble.plan((0, 7, 'signal', 'SIGTERM'))
    assert adaprompt('test', *eager_run, *trouble.flags, '--work-dir', 'new').status > 128
    for path in Path(shutil.copytree('new', 'old')).glob('snapshots/*'):
        snapshot = torch.load(path, weights_only=True)
        known = ('predicted', 'confidence', 'before', 'updates', 'seconds')
        torch.save(dict(snapshot, columns={key: snapshot['columns'][key] for key in known}), path)

    whole, new, old = map(finish, ['whole', 'new', 'old'])
    for domain in whole['domains']:
        assert counts(whole, domain).held.any() and counts(new, domain).equals(
            counts(whole, domain)
        )
    assert old['accuracy'] == whole['accuracy'] and not counts(old).any(axis=None)
    assert counts(old, 'contrast').equals(counts(whole, 'contrast'))


def test_the_table_and_pictures_of_a_run_agree_with_its_predictions(run, mislabelled, drawn):
    flags = ['--corruptions', 'fog', 'snow', '--protocol', 'mixed']
    results = run('tda_cifar10c', *mislabelled, *flags)
    figures, names = drawn(results['work_dir']), results['settings']['classes']
    label, before, predicted = map(results['predictions'].get, ['label', 'before', 'predicted'])

    table = pd.read_csv(results['work_dir'] / 'report/runs-diagnosis-classes.csv', index_col=0)
    assert list(table.index) == names
    for heading, column in {'Before adapting': before, 'TDA': predicted}.items():
        expected = 100 * recall_score(label, column, average=None)
        np.testing.assert_allclose(table[heading], expected, atol=1e-4)
    matrix = figures['confusions'].axes[0].images[0].get_array()
    np.testing.assert_allclose(matrix, 100 * confusion_matrix(label, predicted, normalize='true'))
    for axes, column in zip(figures['shares'].axes, [label, predicted], strict=True):
        tops = [patch.get_data().values for patch in axes.patches][::-1]
        shares = np.eye(10)[column].reshape(3, -1, 10).mean(axis=1).T
        np.testing.assert_allclose(np.diff(tops, axis=0, prepend=0), 100 * shares, atol=1e-9)
    lines = curves(figures['purity'].axes[0])
    np.testing.assert_allclose(
        lines['Predictions'], 100 * (label == predicted).reshape(3, -1).mean(1)
    )
    assert len(lines['Buffer']) == 3


def test_a_sweep_shows_it_for_each_condition(adaprompt, small_run):
    Path('mine.py').write_text(
        "seeds = [0, 1]\nshow = ['diagnosis']\nconditions = [dict(severity=1), dict(severity=5)]\n"
        "methods = {'A': dict(config='zeroshot_cifar10c'), 'B': dict(config='tda_cifar10c')}\n"
    )
    assert (
        adaprompt('sweep', 'mine.py', *small_run, '--corruptions', 'fog', '--work-dir', '.').status
        == 0
    )
    pictures = {path.stem for path in Path('report').glob('*.png')}
    assert pictures == {f'results-{number}-{name}' for number in (1, 2) for name in PICTURES}
    assert list(pd.read_csv('report/results-2-classes.csv')) == [
        'Class',
        'A',
        'A, std',
        'B',
        'B, std',
    ]


def rewrite(folder, change):
    record = json.loads(Path(folder, 'results.json').read_text())
    del record['checksum']
    change(record)
    Path(folder, 'results.json').write_text(json.dumps(record))


def test_an_earlier_releases_results_show_what_their_predictions_tell(run, drawn):
    folder = run('tda_cifar10c')['work_dir']
    rewrite(folder, lambda record: record['domains']['fog'].pop('purity'))
    lines = curves(drawn(folder)['purity'].axes[0])
    assert list(lines) == ['Predictions before adapting', 'Predictions']


def test_damaged_predictions_are_named_and_left_out(adaprompt, run, drawn):
    folder = run('tda_cifar10c')['work_dir']
    (folder / 'predictions.npz').write_bytes(b'PK')
    run('zeroshot_cifar10c')
    assert [axes.get_title() for axes in drawn('.')['purity'].axes] == ['Zero-shot']
    assert 'comparable runs: TDA' in Path('report/runs-diagnosis-classes.md').read_text()


def test_a_thousand_classes_stay_legible_and_show_a_collapse(run, drawn):
    folder, rng = run('zeroshot_cifar10c')['work_dir'], np.random.default_rng(0)
    names = [f'class {number} of a very long name' for number in range(1000)]
    rewrite(folder, lambda record: record['settings'].update(classes=names))
    label = rng.permutation(20_000) % 1000
    predicted = np.where(rng.random(20_000) < np.linspace(0, 1, 20_000), 777, label)
    columns = dict(domain=0 * label, label=label, before=label, predicted=predicted)
    np.savez(folder / 'predictions.npz', format=1, domains=['fog'], **columns)

    figures = drawn(folder)
    legend = [text.get_text() for text in figures['shares'].legends[0].get_texts()]
    across = [text.get_text() for text in figures['confusions'].axes[0].get_xticklabels()]
    for labels in (legend, across):
        assert len(labels) <= 13 and max(map(len, labels)) <= 20
        assert any(label.startswith('class 777') for label in labels)
    assert len(pd.read_csv(folder / 'report/runs-diagnosis-classes.csv')) == 1000
    assert 'The worst 25 of 1,000' in (folder / 'report/runs-diagnosis-classes.md').read_text()
    assert compiled(folder / 'report/runs-diagnosis-classes.tex').pages <= 2
