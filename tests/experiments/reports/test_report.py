"""Reports: what is averaged, what is shown as missing, and that names stay text."""

import csv
import html
import json
import re
import shutil
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import opened, picture_widths
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import RendererAgg
from records import write_run

from adaprompt_cli import main
from adaprompt_plugin import UserError
from adaprompt_plugin.datasets.corruptions import BENCHMARK
from adaprompt_plugin.experiments.sweep_folder import read_manifest

AWKWARD = ['<b>', 'a&b_c%', '=1+1', r'_$\no{$|*x*']
EVERY_VIEW = [
    *('summary', 'domains', 'gain', 'calibration', 'class_accuracy', 'worst_domain', 'cost'),
    *('against_mean', 'against_baseline', 'curve', 'running', 'reliability', 'tradeoff'),
]
EXPERIMENT = f"""
seeds = [0, 1]
baseline = dict(config='zeroshot_cifar10c')
methods = {{name: dict(config='tda_cifar10c') for name in {AWKWARD!r}}}
methods['=1+1'] = dict(config='tda_cifar10c', limit=20)
title = '<i>100%</i>'
show = {EVERY_VIEW!r}
"""


@pytest.fixture(scope='module')
def swept(tmp_path_factory, tiny_clip, data_root):
    folder = tmp_path_factory.mktemp('swept')
    (folder / 'mine.py').write_text(EXPERIMENT)
    small = ['--backbone', tiny_clip, '--data-root', str(data_root), '--corruptions', 'fog', 'snow']
    assert main(['sweep', str(folder / 'mine.py'), '--work-dir', str(folder), *small]) == 0
    return folder


@pytest.fixture
def template(swept):
    """A real record, of one stream of TDA."""
    records = (json.loads(path.read_text()) for path in swept.rglob('results.json'))
    return next(r for r in records if r['settings']['method']['type'] == 'TDA')


def write_manifest(runs, method='AdaPrompt', baseline=None, show=('summary', 'domains')):
    cell = dict(method=method, condition='C', runs=runs, baseline=baseline)
    part = dict(title='T', show=show, cells=[cell], units={})
    Path('sweep.json').write_text(json.dumps(dict(format=1, parts=dict(t=part))))


def table(adaprompt, name):
    outcome = adaprompt('report', '.')
    assert outcome.status == 0, outcome.err
    return pd.read_csv(f'report/{name}.csv', index_col=0)


def test_seeds_give_a_mean_and_a_standard_deviation(adaprompt, template, undrawn):
    for seed, (fog, snow) in enumerate([(50, 70), (52, 72), (57, 77)]):
        write_run(f'run{seed}', template, dict(fog=fog, snow=snow), dict(seed=seed))

    assert table(adaprompt, 'runs-summary').loc['TDA'].tolist() == [63, round(13**0.5, 4)]
    assert table(adaprompt, 'runs-domains')['TDA'].to_dict() == dict(fog=53, snow=73, Mean=63)
    assert '63.00 ± 3.61' in Path('report/runs-summary.md').read_text()
    assert r'TDA & 63.00 $\pm$ 3.61 \\' in Path('report/runs-summary.tex').read_text()


@pytest.mark.parametrize(
    'change',
    [
        {'method.alpha': 1.0},
        {'batch_size': 7},
        {'precision': 'bfloat16'},
        {'backbone.sha256': 'f' * 64},
        {'protocol.limit': 7},
        {'order': 'file'},
        {'data.fog': 'another copy'},
        {'classes': list('abcdefghij')},
    ],
    ids=lambda change: next(iter(change)),
)
def test_unlike_runs_are_never_averaged(adaprompt, template, undrawn, change):
    write_run('units/a', template, dict(fog=10), dict(seed=0))
    write_run('units/b', template, dict(fog=30), dict(change, seed=1))
    write_manifest([['a'], ['b']], show=['summary'])
    assert table(adaprompt, 't').loc['AdaPrompt', 'C, remark'] == 'unlike runs'
    assert 'Not averaged' in Path('report/t.md').read_text()

    Path('sweep.json').unlink()
    figures = table(adaprompt, 'runs-summary').select_dtypes('number').stack().dropna()
    assert sorted(figures) == [10, 30]


def test_a_missing_stream_shows_as_missing(adaprompt, template):
    write_run('units/fog0', template, dict(fog=10), dict(seed=0))
    write_run('units/snow0', template, dict(snow=20), dict(seed=0))
    write_run('units/fog1', template, dict(fog=90), dict(seed=1))
    write_manifest([['fog0', 'snow0'], ['fog1', 'snow1']])
    rows = table(adaprompt, 't-domains')
    assert rows['AdaPrompt'].to_dict() == dict(fog=50, snow=20, Mean=15)
    assert rows['AdaPrompt, remark'].fillna('').tolist() == ['', *['(1 of 2 seeds)'] * 2]

    Path('units/snow0/results.json').write_text('{"format": 1, "acc')
    assert table(adaprompt, 't-summary').loc['AdaPrompt', 'C, remark'] == 'missing'
    assert '2 of 4 streams are missing' in Path('report/t-summary.md').read_text()


@pytest.mark.parametrize('text', ['{"format": 1}', '[1]', '{"format": 1, "domains": []}', ''])
def test_a_file_that_is_no_whole_result_is_named_and_left_out(
    adaprompt, template, warned, undrawn, text
):
    write_run('bad', template, dict(fog=90))
    Path('bad/results.json').write_text(text)
    assert 'no results.json' in adaprompt('report', '.').refusal
    write_run('good', template, dict(fog=10))
    assert table(adaprompt, 'runs-summary').loc['TDA'].tolist() == [10]
    assert 'bad/results.json' in warned[-1]


def test_every_view_can_be_drawn_before_any_run_has_ended(adaprompt, swept):
    shutil.copy(swept / 'sweep.json', '.')
    assert set(table(adaprompt, 'results-summary').iloc[:, 1]) == {'missing'}
    assert len(list(Path('report').glob('*.png'))) == 6


@pytest.mark.parametrize(
    'place',
    ['', 'parts', 'parts.t', 'parts.t.units', 'parts.t.cells', 'parts.t.cells.0.runs'],
)
@pytest.mark.parametrize('wrong', [None, 3, 'text', [], [1]])
def test_a_manifest_of_the_wrong_shape_is_refused(adaprompt, place, wrong):
    write_manifest([['a']])
    root = dict(file=json.loads(Path('sweep.json').read_text()))
    *path, last = [0 if key == '0' else key for key in ['file', *place.split('.')] if key]
    reduce(getitem, path, root)[last] = wrong
    Path('sweep.json').write_text(json.dumps(root['file']))
    for command in ('status', 'report'):
        assert 'sweep.json is damaged' in adaprompt(command, '.').refusal


def test_a_manifest_that_names_what_cannot_be_is_refused(adaprompt):
    write_manifest([['a']], show=['sumary'])
    assert "Did you mean 'summary'?" in adaprompt('report', '.').refusal
    write_manifest([['../a']])
    assert 'sweep.json is damaged' in adaprompt('report', '.').refusal


@given(st.data())
def test_damage_to_a_manifest_is_noticed_or_harmless(swept, tmp_path_factory, data):
    damaged = bytearray((swept / 'sweep.json').read_bytes())
    place = data.draw(st.sampled_from([i for i, byte in enumerate(damaged) if byte > 32]))
    damaged[place] ^= 1 << data.draw(st.integers(0, 7))
    (folder := tmp_path_factory.mktemp('damaged')).joinpath('sweep.json').write_bytes(damaged)
    with suppress(UserError):
        assert read_manifest(folder) == json.loads((swept / 'sweep.json').read_text())['parts']


def test_gains_are_paired_by_seed(adaprompt, template):
    for key, accuracy in dict(a0=50, a1=60, b0=48, b1=58).items():
        write_run(f'units/{key}', template, dict(fog=accuracy), dict(seed=int(key[1])))
    write_manifest([['a0'], ['a1']], baseline=[['b0'], ['b1']], show=['gain'])
    assert table(adaprompt, 't').loc['AdaPrompt'].tolist() == [2, 0]


@pytest.mark.parametrize('protocol', ['continual', 'gradual', 'reset'])
def test_running_accuracy_starts_again_only_where_the_method_does(
    adaprompt, run, undrawn, protocol
):
    flags = ['--protocol', protocol, '--corruptions', 'fog', 'snow', 'contrast']
    folder = run('tda_cifar10c', *flags)['work_dir']
    assert adaprompt('report', folder).status == 0

    (axes,) = {f.axes[0] for f in undrawn if f.axes[0].get_xlabel() == 'Images seen'}
    seen, drawn = axes.lines[0].get_xydata().T
    columns = np.load(folder / 'predictions.npz')
    correct = columns['predicted'] == columns['label']
    assert 0 < correct.mean() < 1
    if protocol == 'reset':
        correct = correct.reshape(3, -1).mean(axis=0)
    assert seen.tolist() == list(range(1, len(correct) + 1))
    np.testing.assert_allclose(drawn, 100 * correct.cumsum() / seen, atol=1e-3)


PAPER = {
    'backbone.name': 'ViT-B-16-quickgelu',
    'backbone.pretrained': 'openai',
    'dataset.severity': 5,
    'protocol.limit': None,
}


@pytest.mark.parametrize('method', ['AdaPrompt', 'AdaPrompt (released code)'])
def test_published_figures_stand_beside_the_papers_weights_and_data(adaprompt, template, method):
    write_run('units/a', template, dict.fromkeys(BENCHMARK, 66), PAPER, published_data=True)
    write_manifest([['a']], method)
    rows = table(adaprompt, 't-domains')
    assert rows.loc['Mean'].tolist() == [66, 66.12, -0.12]
    assert rows.loc['gaussian_noise'].tolist() == [66, 42.48, 23.52]


@pytest.mark.parametrize(
    ('domains', 'change', 'published_data'),
    [
        (BENCHMARK, {}, False),
        (BENCHMARK[:14], {}, True),
        (BENCHMARK, {'backbone.pretrained': 'laion2b_s34b_b88k'}, True),
        (BENCHMARK, {'backbone.name': 'ViT-L-14-quickgelu'}, True),
        (BENCHMARK, {'protocol.limit': 1000}, True),
        (BENCHMARK, {'protocol.name': 'continual'}, True),
        (BENCHMARK, {'dataset.severity': 4}, True),
    ],
)
def test_and_beside_nothing_else(adaprompt, template, domains, change, published_data):
    accuracies = dict.fromkeys(domains, 66)
    write_run('units/a', template, accuracies, PAPER | change, published_data=published_data)
    write_manifest([['a']])
    assert list(table(adaprompt, 't-summary')) == ['C']


def test_a_method_on_fewer_images_is_marked_and_compared_on_those(swept):
    text = (swept / 'report/results-gain.md').read_text()
    assert '† Ran on fewer images of each domain: =1+1 on 20.' in text
    assert [line.split()[1] for line in text.splitlines() if line.endswith('† |')] == ['=1+1']
    cell = json.loads((swept / 'sweep.json').read_text())['parts']['results']['cells'][2]
    baseline = swept / 'units' / cell['baseline'][0][0] / 'results.json'
    assert json.loads(baseline.read_text())['images'] == 20


def test_names_stay_text_on_the_page(swept):
    with opened(swept / 'report/index.html') as page:
        assert page.locator('table').first.locator('tbody th').all_inner_texts() == AWKWARD
        assert page.inner_text('h2') == '<i>100%</i>'
        assert page.locator('b, i').count() == 0
        assert [width > 0 for width in picture_widths(page)] == [True] * 6


def test_names_stay_text_in_csv_latex_and_markdown(swept):
    report = swept / 'report'
    with (report / 'results-summary.csv').open(encoding='utf-8') as file:
        assert [row[0] for row in csv.reader(file)][1:] == ['<b>', 'a&b_c%', "'=1+1", AWKWARD[3]]
    assert ",'=1+1" in (report / 'results-domains.csv').read_text().splitlines()[0]

    latex = (report / 'results-summary.tex').read_text()
    assert r'\textless{}i\textgreater{}100\%' in latex
    assert re.findall(r'^(\S+) & \d', latex, re.MULTILINE) == [
        r'\textless{}b\textgreater{}',
        r'a\&b\_c\%',
        '=1+1',
        r'\_\$\textbackslash{}no\{\$\textbar{}{*}x{*}',
    ]

    markdown = MarkdownIt().enable('table').render((report / 'results-summary.md').read_text())
    assert re.findall(r'<td style="text-align:left">(.*)</td>', markdown) == [
        html.escape(name) for name in AWKWARD
    ]


def test_names_stay_text_in_figures(adaprompt, swept, monkeypatch):
    drawn, draw_text = [], RendererAgg.draw_text

    def note(self, gc, x, y, text, prop, angle, ismath=False, mtext=None):
        drawn.append((text.removesuffix(' †'), ismath))
        draw_text(self, gc, x, y, text, prop, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, 'draw_text', note)
    assert adaprompt('report', swept, '--out', 'elsewhere').status == 0
    assert all(drawn.count((name, False)) >= 6 for name in AWKWARD)


def test_a_folder_without_results_is_refused(adaprompt):
    assert 'no results.json' in adaprompt('report', 'nowhere').refusal


@pytest.fixture
def small_sweep(adaprompt, template):
    write_run('units/a', template, dict(fog=50))
    write_manifest([['a']])


def test_a_report_removes_only_its_own_stale_files_and_keeps_edits(adaprompt, small_sweep):
    adaprompt('report', '.')
    own = ['report/t-2.tex', 'report/t-domains.tex', 'report/t.tex', 'report/index.html']
    for path in own:
        Path(path).write_text('mine')
    write_manifest([['a']], show=['summary'])
    assert adaprompt('report', '.').status == adaprompt('report', '.').status == 0
    kept = [*own[:2], 'report/earlier/1/t.tex', 'report/earlier/1/index.html']
    assert [Path(path).read_text() for path in kept] == ['mine'] * 4
    assert not Path('report/t-domains.md').exists() and not Path('report/earlier/2').exists()


@pytest.mark.parametrize('name', ['index.html', 't-summary.tex'])
def test_out_never_replaces_a_file_that_no_report_wrote(adaprompt, small_sweep, name):
    Path('paper').mkdir()
    Path('paper', name).write_text('mine')
    assert f'would overwrite {name}' in adaprompt('report', '.', '--out', 'paper').refusal
    assert [path.read_text() for path in Path('paper').iterdir()] == ['mine']


def test_a_report_without_a_ledger_is_written_again_and_kept(adaprompt, small_sweep):
    adaprompt('report', '.', '--out', 'paper')
    Path('paper/.adaprompt-files.json').unlink()
    before = Path('paper/t-summary.tex').read_text()
    write_manifest([['a']], method='Renamed')
    assert adaprompt('report', '.', '--out', 'paper').status == 0
    assert Path('paper/earlier/1/t-summary.tex').read_text() == before
