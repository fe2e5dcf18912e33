"""The open set: the model is not told of some classes, and their images stay in the stream."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from scipy.stats import mannwhitneyu

from adaprompt_plugin import load_results
from adaprompt_plugin.evaluation.metrics import auroc

SCORES = st.lists(st.sampled_from([0.1, 0.5, 0.7, 1.0]), min_size=1, max_size=12)


@given(SCORES, SCORES)
def test_auroc_is_the_share_of_pairs_in_the_right_order(known, unknown):
    found = auroc(np.array(known + unknown), np.arange(len(known + unknown)) < len(known))
    expected = mannwhitneyu(known, unknown, method='asymptotic').statistic
    assert found == pytest.approx(100 * expected / len(known) / len(unknown))


def test_accuracy_is_over_the_known_classes_and_auroc_over_all_images(run):
    closed = run('zeroshot_cifar10c')['predictions']
    results = run('zeroshot_cifar10c', '--cfg-options', 'protocol.unknown=[cat,ship]')
    names, found = results['settings']['classes'], results['predictions']
    assert names == [name for name in CLASSES if name not in ('cat', 'ship')]
    assert (found['row'] == closed['row']).all() and results['images'] == 40
    truth, known = np.array(CLASSES)[closed['label']], found['label'] >= 0
    assert set(truth[~known]) == {'cat', 'ship'}
    assert (np.array(names)[found['label'][known]] == truth[known]).all()
    right = np.array(names)[found['predicted']] == truth
    assert results['accuracy'] == pytest.approx(100 * right[known].mean())
    assert results['auroc'] == pytest.approx(auroc(found['confidence'], known))
    assert results['auroc'] > 70 and f'{results["auroc"]:.2f}' in results['out']


def test_every_seed_withholds_the_same_classes(run):
    one, other = (run('tda_cifar10c', '--protocol', 'open_set', '--seed', s) for s in (0, 1))
    assert one['settings']['classes'] == other['settings']['classes']
    assert (
        len(one['settings']['classes']) == 8 and one['settings']['protocol']['name'] == 'open_set'
    )


@pytest.mark.parametrize('other', ['mixed', 'class_sorted', 'dirichlet', 'few_classes', 'gradual'])
def test_it_combines_with_other_protocols(run, other):
    results = run('tda_cifar10c', '--protocol', 'open_set', other)
    assert (results['predictions']['label'] == -1).any() and 0 <= results['auroc'] <= 100


@pytest.mark.parametrize(
    ('option', 'words'),
    [
        ('protocol.unknown=2', 'a share between 0 and 1'),
        ('protocol.unknown=0.95', 'fewer than two classes'),
        ('protocol.unknown=[kat]', "'kat'"),
    ],
)
def test_mistakes_get_one_line(adaprompt, small_run, option, words):
    flags = ['--protocol', 'open_set', '--cfg-options', option]
    assert words in adaprompt('test', 'zeroshot_cifar10c', *small_run, *flags).refusal


def test_an_evaluator_that_needs_every_label_is_refused(adaprompt, small_run):
    base = "_base_ = 'adaprompt::zeroshot_cifar10c.py'"
    Path('own.py').write_text(f"{base}\ntest_evaluator = [dict(type='Accuracy')]")
    assert 'no label' in adaprompt('test', 'own.py', *small_run, '--protocol', 'open_set').refusal


def test_a_sweep_reports_it_beside_a_closed_set(adaprompt, fitted_clip, data_root):
    part = dict(
        methods=dict(TDA=dict(config='tda_cifar10c')),
        baseline=dict(config='zeroshot_cifar10c'),
        conditions=[dict(protocol='reset'), dict(protocol='open_set')],
        show=['auroc', 'paper', 'diagnosis'],
    )
    Path('open.py').write_text(f'seeds = [0]\nparts = dict(both={json.dumps(part)})')
    flags = ['--backbone', fitted_clip, '--data-root', data_root, '--corruptions', 'fog']
    outcome = adaprompt('sweep', 'open.py', *flags, '--work-dir', 'sweep')
    assert outcome.status == 0, outcome
    closed, opened = load_results('sweep').auroc
    assert np.isnan(closed)
    tables = [path.read_text() for path in Path('sweep/report').rglob('*auroc*.csv')]
    assert len(tables) == 2 and all(f'{opened:.4f}' in table for table in tables)
