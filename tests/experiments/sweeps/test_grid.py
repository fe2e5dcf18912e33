"""Grids: the choice is made on validation domains, and only the others are reported."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from photos import write_photos
from small import read_results

pytest_plugins = ['local_slurm']

# A cache that outweighs CLIP so far does harm.
EXPERIMENT = """
seeds = [0, 1]
validation = ['fog']
baseline = dict(config='zeroshot_cifar10c')
methods = {
    'Source': baseline,
    'TDA': dict(config='tda_cifar10c', grid={'model.alpha': [1000.0, 0.0]}),
}
show = ['summary', 'gain', 'domains']
"""
ONLY_THE_GRID = """
validation = ['fog']
methods = dict(TDA=dict(config='tda_cifar10c', grid={'model.alpha': [1000.0, 0.0]}))
show = 'summary'
"""


@pytest.fixture
def sweep(adaprompt, fitted_clip, data_root, undrawn):
    def run(text, *flags, data=('--data-root', data_root, '--corruptions', 'fog', 'snow')):
        Path('mine.py').write_text(text)
        small = ['--backbone', fitted_clip, '--batch-size', 8, *data]
        return adaprompt('sweep', 'mine.py', '--work-dir', 'out', *small, *flags)

    return run


def counts(outcome):
    """The streams, and those to do."""
    assert outcome.status == 0, outcome
    (line,) = [line for line in outcome.out.splitlines() if line.startswith('in all')]
    return tuple(map(int, line.split()[-3:-1]))


def accuracies():
    """Over the seeds, by TDA's alpha and the domains of the stream."""
    found = {}
    for path in Path('out/units').glob('*/results.json'):
        record = json.loads(path.read_text())
        key = (record['settings']['method'].get('alpha'), *record['domains'])
        found.setdefault(key, []).append(record['accuracy'])
    return {key: np.mean(values) for key, values in found.items()}


def table(name):
    return pd.read_csv(f'out/report/results-{name}.csv', index_col=0)


def test_the_best_on_validation_is_run_and_reported_on_the_other_domains(sweep):
    # For each seed: two candidates on fog, and the winner and zero-shot on snow.
    assert counts(sweep(EXPERIMENT, '--dry-run')) == (8, 8) and not Path('out').exists()
    outcome = sweep(EXPERIMENT)
    assert outcome.status == 0 and 'TDA: chose alpha=0.0 on fog' in outcome.out, outcome

    found = accuracies()
    assert found.keys() == {(1000, 'fog'), (0, 'fog'), (0, 'snow'), (None, 'snow')}
    assert found[1000, 'fog'] < found[0, 'fog'] != found[0, 'snow']
    expected = dict(Source=found[None, 'snow'], TDA=found[0, 'snow'])
    assert table('summary').iloc[:, 0].to_dict() == pytest.approx(expected, abs=0.01)
    assert list(table('domains').index) == ['snow', 'Mean']
    scores = {'TDA, alpha=1000.0': found[1000, 'fog'], 'TDA, alpha=0.0': found[0, 'fog']}
    assert table('grid').iloc[:, 0].to_dict() == pytest.approx(scores, abs=0.01)
    lines = Path('out/report/results-grid.md').read_text().splitlines()
    assert ['alpha=0.0' in line for line in lines if '(chosen)' in line] == [True]
    assert 'alpha=0.0, best of 2' in Path('out/report/results-summary.md').read_text()

    assert counts(sweep(EXPERIMENT, '--dry-run')) == (8, 0)
    assert counts(sweep(EXPERIMENT.replace('0.0]', '0.0, 1.0]'), '--dry-run')) == (10, 4)
    assert counts(sweep(EXPERIMENT, '--dry-run', '--rerun', 'TDA')) == (8, 6)
    assert counts(sweep(EXPERIMENT, '--dry-run', '--cfg-options', 'model.alpha=0.0')) == (4, 0)


def test_under_continual_nothing_passes_from_validation_to_the_report(sweep, run):
    text = ONLY_THE_GRID.replace('1000.0, 0.0', '2.0') + "conditions = [dict(protocol='continual')]"
    assert sweep(text).status == 0
    assert accuracies().keys() == {(2, 'fog'), (2, 'snow')}
    (cell,) = json.loads(Path('out/sweep.json').read_text())['parts']['results']['cells']
    reported = read_results(f'out/units/{cell["runs"][0][0]}')['predictions']
    alone = run('tda_cifar10c', '--corruptions', 'snow')['predictions']
    np.testing.assert_allclose(reported['confidence'], alone['confidence'], atol=1e-5)


def test_folders_are_split_too_and_a_condition_may_name_its_own_domains(sweep):
    for domain in ('art', 'photo', 'sketch'):
        write_photos(f'set/{domain}', 6)
    text = ONLY_THE_GRID + "conditions = [dict(dataset='domain_folders', validation=['photo'])]"
    data = ('--data-root', 'set')
    assert sweep(text, data=data).status == 0
    assert sorted(key[1:] for key in accuracies()) == [('art', 'sketch'), ('photo',), ('photo',)]
    assert "Did you mean 'photo'?" in sweep(text.replace("'photo'", "'foto'"), data=data).refusal
    mixed = text.replace('])]', "]), dict(validation=['fog'], data_root='data')]")
    mixed = mixed.replace('dict(dataset=', "dict(data_root='set', dataset=")
    plan = sweep(
        mixed, '--dry-run', '--domains', 'art', data=()
    ).out  # CIFAR-10-C has no such flag.
    assert plan.splitlines()[-1].split()[4:6] == [str(3 + 2 + 14), str(1 + 2 + 14)]
    one_domain = text.replace('domain_folders', 'class_folders')
    assert 'cannot be kept out' in sweep(one_domain, data=('--data-root', 'set/art')).refusal


def test_there_is_no_choice_while_a_candidate_fails(sweep):
    outcome = sweep(ONLY_THE_GRID.replace('1000.0', "'much'"))
    assert outcome.status == 1 and '1 done, 0 running, 1 failed, 1 waiting' in outcome.err
    summary = Path('out/report/results-summary.md').read_text()
    assert ' missing |' in summary and 'not yet chosen' in summary


@pytest.mark.parametrize(
    ('old', 'new', 'expected'),
    [
        ('model.alpha', 'model.alfa', "Did you mean 'alpha'?"),
        ('model.alpha', 'modle.alpha', "Did you mean 'model'?"),
        ('model.alpha', 'randomness.seed', '--seeds'),
        ('model.alpha', 'test_dataloader.dataset.severity', 'would choose the images'),
        ("model.alpha': [1000.0, 0.0]", "protocol': [dict(limit=2)]", 'would choose the images'),
        ('[1000.0, 0.0]', '2.0', 'a list of values for model.alpha'),
        ('[1000.0, 0.0]', '[]', 'a list of values for model.alpha'),
        ('[1000.0, 0.0]', "range(100), 'model.beta': range(100)", '10,000 candidates'),
        ("{'model.alpha': [1000.0, 0.0]}", '[1, 2]', 'Write grid={'),
        ("['fog']", "['fogg']", "Did you mean 'fog'?"),
        ("['fog']", "'fog'", 'Write validation as a list'),
        ("['fog']", "['fog', 'snow']", 'no domain is left'),
        ("validation = ['fog']", '', 'Name the domains to choose on'),
        ('validation =', 'validaton =', 'Did you mean validation?'),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(sweep, old, new, expected):
    assert expected in sweep(ONLY_THE_GRID.replace(old, new)).refusal
    assert not Path('out').exists()


@pytest.mark.slow
def test_on_slurm_a_second_array_runs_the_choice(sweep, slurm):
    outcome = sweep(ONLY_THE_GRID, '--slurm', '--gpus', 0)
    assert outcome.status == 0 and outcome.out.count('Submitted') == 2, outcome
    assert accuracies().keys() == {(1000, 'fog'), (0, 'fog'), (0, 'snow')}

    flags = ['--slurm', '--gpus', 0, '--no-wait']
    assert 'the same command' in sweep(ONLY_THE_GRID, *flags, '--rerun', 'TDA').out
    slurm.wait_until_empty()
    assert accuracies().keys() == {(1000, 'fog'), (0, 'fog')}
    assert counts(sweep(ONLY_THE_GRID, '--dry-run')) == (3, 1)
