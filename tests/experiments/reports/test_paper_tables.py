"""The tables for a paper: their names, marks and tests, their fit in LaTeX, and the data frame."""

import json
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import opened
from pdflatex import compiled, require_latex
from records import write_run
from scipy import stats

import adaprompt_plugin
from adaprompt_cli import main
from adaprompt_plugin.datasets.corruptions import BENCHMARK

EXPERIMENT = """
seeds = [0, 1]
baseline = dict(config='zeroshot_cifar10c')
methods = {'CLIP': baseline, 'TDA': dict(config='tda_cifar10c')}
methods['Short'] = dict(config='tda_cifar10c', limit=20)
conditions = [dict(severity=5, protocol='reset'), dict(severity=5, protocol='class_sorted')]
show = ['paper', 'summary', 'domains', 'gain', 'cost']
"""
SHOW = ('paper', 'summary')


@pytest.fixture(scope='module')
def swept(tmp_path_factory, fitted_clip, data_root):
    folder = tmp_path_factory.mktemp('swept')
    (folder / 'mine.py').write_text(EXPERIMENT)
    small = ['--backbone', fitted_clip, '--data-root', str(data_root)]
    flags = ['--work-dir', str(folder), '--corruptions', 'fog', 'snow', *small]
    assert main(['sweep', str(folder / 'mine.py'), *flags]) == 0
    return folder


@pytest.fixture
def template(swept):
    """A real record, of one stream of TDA on all images."""
    records = (json.loads(path.read_text()) for path in sorted(swept.rglob('results.json')))
    return next(r for r in records if r['settings']['method']['type'] == 'TDA' and r['images'] > 20)


@pytest.fixture
def report(adaprompt, template):
    """Reports a sweep with these accuracies: by method, a list over seeds of a value or a dict."""

    def report(methods, *flags, changes={}, scores={}, show=SHOW):
        cells = []
        for number, (name, seeds) in enumerate(methods.items()):
            (own,) = template['domains'].values()
            record = dict(template, domains=dict(fog=own | scores.get(name, {})))
            for seed, value in enumerate(seeds):
                settings = {'seed': seed, 'method.alpha': number, **changes.get(name, {})}
                domains = value if isinstance(value, dict) else dict(fog=value)
                write_run(f'units/{number}-{seed}', record, domains, settings)
            runs = [[f'{number}-{seed}'] for seed in range(len(seeds))]
            cells.append(dict(method=name, condition='', runs=runs, baseline=None))
        part = dict(title='T', show=show, cells=cells, units={})
        Path('sweep.json').write_text(json.dumps(dict(format=1, parts=dict(t=part))))
        outcome = adaprompt('report', '.', *flags)
        assert outcome.status == 0, outcome.err
        return Path('report/t-paper.tex').read_text()

    return report


def marked(latex, command):
    return re.findall(rf'^(\w+).* & \\{command}{{', latex, re.MULTILINE)


def test_the_best_two_are_marked_and_what_prints_alike_ties(report):
    latex = report(dict(A=[70.001], B=[69.999], C=[60], D=[60.004], E=[59.99]))
    assert (marked(latex, 'textbf'), marked(latex, 'underline')) == (['A', 'B'], ['C', 'D'])
    markdown = Path('report/t-paper.md').read_text()
    assert (markdown.count('**70.00**'), markdown.count('<u>60.00</u>')) == (2, 2)
    with opened(Path('report/index.html').absolute()) as page:
        styles = (
            page.locator('table')
            .first.locator('td')
            .evaluate_all(
                'cells => cells.map(getComputedStyle).map(s => s.fontWeight + s.textDecorationLine)'
            )
        )
    assert styles == [*['700none'] * 2, *['400underline'] * 2, '400none']


def test_lower_is_better_for_calibration_and_cost(report):
    scores = {n: dict(calibration_error=v, seconds=v) for n, v in dict(A=3, B=1, C=2).items()}
    report(dict(A=[70], B=[50], C=[60]), scores=scores)
    for name in ('calibration', 'cost'):
        latex = Path(f'report/t-paper-{name}.tex').read_text()
        assert (marked(latex, 'textbf'), marked(latex, 'underline')) == (['B'], ['C'])


def test_the_test_pairs_the_seeds(report):
    """The seeds differ far more than the methods do, so an unpaired test would find nothing."""
    methods = dict(Base=[50, 60, 70], Up=[52, 62.1, 72.2], Down=[48, 58.1, 68], Noisy=[55, 58, 73])
    latex = report(methods, '--baseline', 'Base')
    found = pd.read_csv('report/t-paper.csv', index_col=0)['Fog, p']
    for name in ('Up', 'Down', 'Noisy'):
        expected = stats.ttest_rel(methods[name], methods['Base']).pvalue
        assert found[name] == pytest.approx(expected, abs=1e-4)
    arrows = re.findall(r'^(\w+) & .*\\(\w+)arrow', latex, re.MULTILINE)
    assert arrows == [('Up', 'up'), ('Down', 'down')]
    assert r'Base & 60.00$^{}_{\pm10.00}$' in latex
    assert 'below Base at' in latex and 'pairs the runs of each seed on the same images' in latex


@pytest.mark.parametrize(
    ('ours', 'options', 'reason'),
    [
        ([90], {}, 'fewer than two seeds'),
        ([90.1, 91.1, 92.1], {}, 'the same difference for every seed'),
        ([90, 91.1, 92], dict(scores=dict(Ours=dict(images=20))), 'other images'),
        ([90, 91.1, 92], dict(changes=dict(Ours={'data.fog': 'another copy'})), 'other images'),
        ([90, 91.1, 92], dict(changes=dict(Ours={'protocol.classes': 3})), 'other images'),
    ],
)
def test_no_claim_is_made_without_a_test(report, ours, options, reason):
    latex = report(dict(Base=[50, 51, 52], Ours=ours), '--baseline', 'Base', **options)
    assert 'arrow' not in latex and f'No test against Base: {reason}.' in latex
    assert 'Fog, p' not in Path('report/t-paper.csv').read_text()


def test_a_method_on_fewer_images_is_not_ranked(report):
    latex = report(dict(A=[50], B=[60], Few=[99]), scores=dict(Few=dict(images=20)))
    assert (marked(latex, 'textbf'), marked(latex, 'underline')) == (['B'], ['A'])
    assert r'Few $\dagger$ & 99.00' in latex


def test_an_unknown_baseline_is_refused(adaprompt, swept):
    assert "Did you mean 'TDA'?" in adaprompt('report', swept, '--baseline', 'TDa').refusal


def test_single_runs_go_by_their_papers_names_and_are_tested_against_zero_shot(adaprompt, template):
    methods = {
        'Zero-shot': dict(type='ZeroShot'),
        'AdaPrompt+': dict(type='AdaPromptPlus'),
        'StatA': dict(type='StatA'),
        'TDA, alpha=1': dict(type='TDA', alpha=1),
        'TDA, alpha=2': dict(type='TDA', alpha=2),
        'TPT': dict(type='TPT', continual=False),
        'TPT-Continual': dict(type='TPT', continual=True),
    }
    for number, method in enumerate(methods.values()):
        for seed in (0, 1):
            accuracies = dict(fog=50 + number * (5 + seed / 100))
            write_run(f'{number}-{seed}', template, accuracies, dict(method=method, seed=seed))
    assert adaprompt('report', '.').status == 0
    assert list(pd.read_csv('report/runs-paper.csv').Method) == list(methods)
    markdown = Path('report/runs-paper.md').read_text()
    assert 'below Zero-shot at' in markdown and len(re.findall(r'↑\S* \|', markdown)) == 6


def test_a_sweeps_conditions_go_across_and_each_has_its_domains(swept):
    def means(name):
        table = pd.read_csv(swept / f'report/results-{name}.csv', index_col=0)
        return table.loc[:, ~table.columns.str.contains(', (?:std|p|remark)$')]

    overview = means('paper')
    assert list(overview) == ['reset', 'class sorted']
    assert list(overview.index) == ['CLIP', 'TDA', 'Short †']
    np.testing.assert_equal(overview.values, means('summary').values)
    assert list(means('paper-domains-2')) == ['Fog', 'Snow', 'Mean']
    assert means('paper-domains-2').Mean.equals(overview['class sorted'])
    # The baseline has run on the fewer images too.
    text = (swept / 'report/results-paper.md').read_text()
    assert 'other images' not in text and re.search('(below|against) CLIP', text)


def corruptions(methods):
    values = np.random.default_rng(0).uniform(60, 70, (len(methods), 3, len(BENCHMARK)))
    return {
        name: [dict(zip(BENCHMARK, seed + number, strict=True)) for seed in values[number]]
        for number, name in enumerate(methods)
    }


@pytest.mark.parametrize('options', ['', 'twocolumn'])
def test_fifteen_corruptions_fit_one_page_at_a_legible_size(report, options):
    names = ['AdaPrompt (released code)', *(f'Rival {number}' for number in range(15))]
    report(corruptions(names), '--baseline', names[0])
    printed = compiled('report/t-paper.tex', options=options)
    assert printed.pages == 1 and re.search(r'Gauss\..*JPEG +Mean', printed.text, re.DOTALL)
    means = [size for word, size in printed.points.items() if re.fullmatch(r'\d\d\.\d', word)]
    assert len(means) > 50 and min(means) >= 6.5


def test_every_table_compiles_and_fits_whatever_the_names(report):
    names = ['a&b_c%#', r'$\no{~^', '[x]*<|>', 'Müller–Ørsted ± † α', 'Việt 猫🙂', 'a--b', 'W' * 90]
    names += [f'Rival {number}' for number in range(15)]
    report(corruptions(names), '--baseline', names[-1], show=(*SHOW, 'domains', 'cost'))
    printed = compiled(*Path('report').glob('*.tex'))
    assert min(size for word, size in printed.points.items() if word == 'Rival') >= 5
    text = unicodedata.normalize('NFC', compiled('report/t-summary.tex').text)
    for name in ('a&b', 'c%#', r'$\no{', '[x]*<|>', 'Müller–Ørsted ± † α', '[U+732B]', 'a--b'):
        assert name in text


def test_a_real_sweeps_tables_compile_and_a_narrow_one_needs_only_booktabs(swept):
    assert 'Short' in compiled(*swept.glob('report/*.tex'), options='twocolumn').text
    assert 'Short' in compiled(swept / 'report/results-gain.tex', packages='booktabs').text


def test_what_does_not_fit_fails(tmp_path):
    (tmp_path / 'wide.tex').write_text(r'\noindent\rule{20cm}{1pt}')
    with pytest.raises(AssertionError, match='Overfull'):
        compiled(tmp_path / 'wide.tex')


@pytest.mark.parametrize(('required', 'outcome'), [('', pytest.skip), ('1', pytest.fail)])
def test_without_latex_these_tests_skip_unless_it_is_required(monkeypatch, required, outcome):
    monkeypatch.setenv('PATH', '')
    monkeypatch.setenv('ADAPROMPT_REQUIRE_LATEX', required)
    with pytest.raises(outcome.Exception, match='texlive'):
        require_latex()


def test_a_sweep_is_a_tidy_frame(swept):
    frame = adaprompt_plugin.load_results(str(swept))
    keys = ['method', 'condition', 'seed', 'domain']
    assert len(frame) == 3 * 2 * 2 * 2 and not frame.duplicated(keys).any()
    frame['gain'] = frame.accuracy - frame.baseline_accuracy
    for column, name in dict(accuracy='summary', gain='gain').items():
        means = frame.pivot_table(column, 'method', 'condition')
        table = pd.read_csv(swept / f'report/results-{name}.csv', index_col=0)
        np.testing.assert_allclose(means, table.loc[means.index, means.columns], atol=1e-4)
    assert set(frame['model.type']) == {'TDA', 'ZeroShot'}


def test_so_is_a_single_run_and_an_empty_folder_is_refused(run):
    results = run('tda_cifar10c')
    (row,) = adaprompt_plugin.load_results(results['work_dir']).to_dict('records')
    assert (row['method'], row['domain'], row['accuracy']) == ('TDA', 'fog', results['accuracy'])
    with pytest.raises(adaprompt_plugin.UserError, match=r'no results\.json'):
        adaprompt_plugin.load_results('nowhere')


@pytest.mark.slow
def test_importing_the_package_loads_no_reports():
    code = 'import sys, adaprompt_plugin; assert "adaprompt_plugin.experiments" not in sys.modules'
    subprocess.run([sys.executable, '-c', code], check=True)


def test_methods_that_share_cached_features_are_charged_alike_for_encoding(adaprompt, template):
    def write(name, seconds, **fields):
        (own,) = template['domains'].values()
        record = dict(template, domains=dict(fog=dict(own, seconds=seconds)))
        write_run(name, record, dict(fog=50), {'method.type': name}, **fields)

    def milliseconds():
        assert adaprompt('report', '.').status == 0
        return pd.read_csv('report/runs-paper-cost.csv', index_col=0).iloc[:, 0].to_dict()

    assert template['images'] == 40 and template['loading_seconds'] > 0
    write('ZeroShot', 1.48, stored_images=0, loading_seconds=1.44)
    write('TDA', 0.12, stored_images=40, loading_seconds=0.04)
    write('TPT', 80, stored_images=0, loading_seconds=None)
    assert milliseconds() == {'Zero-shot': 37, 'TDA': 38, 'TPT': 2000}
    assert marked(Path('report/runs-paper-cost.tex').read_text(), 'underline') == ['TDA']

    write('OGA', 0.08, stored_images=40, loading_seconds=None)  # As earlier releases wrote it.
    assert np.isnan(milliseconds()['OGA'])
    assert (
        'timed only with store_features=False: OGA' in Path('report/runs-paper-cost.md').read_text()
    )


def test_a_caption_names_the_data_and_the_weights_in_a_readers_words(adaprompt, template):
    changes = {
        'dataset': dict(type='DomainFolders'),
        'backbone.name': 'ViT-B-32-quickgelu',
        'backbone.pretrained': 'openai',
    }
    config = "dataset=dict(data_root='data/pacs', type='DomainFolders')"
    write_run('units/a', template, dict(photo=50), changes, config=config)
    condition = 'domain_folders, data_root data/pacs, batch_size 16'
    cell = dict(method='TDA', condition=condition, runs=[['a']], baseline=None)
    part = dict(title='results', show=['paper'], cells=[cell], units={})
    Path('sweep.json').write_text(json.dumps(dict(format=1, parts=dict(results=part))))
    assert adaprompt('report', '.').status == 0
    heading = Path('report/results.md').read_text().splitlines()[0]
    assert heading == '### Accuracy (%) on pacs with ViT-B-32 (openai): batch size 16'
