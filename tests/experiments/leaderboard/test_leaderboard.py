"""The leaderboard's records, the tables that are drawn from them, and making them again."""

import re
import runpy
import shutil
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from photos import write_photos
from PIL import Image
from small import REPOSITORY, read_results, shipped_methods, write_cifar_c

from adaprompt_plugin import UserError
from adaprompt_plugin.experiments.leaderboard import board, drawing, playing, tables
from adaprompt_plugin.experiments.leaderboard.board import RECORDS, Board
from adaprompt_plugin.experiments.leaderboard.data import Data
from adaprompt_plugin.experiments.leaderboard.layout import Column, Job, Stream, Table
from adaprompt_plugin.experiments.leaderboard.records import Record, key_of, read_records
from adaprompt_plugin.utils.files import digest

DOCS = REPOSITORY / 'docs/measurements'
STREAM = Stream('cifar10/40', 32, severity=5, domains=('fog', 'snow'))
SMALL = Table(
    'Small',
    ['zeroshot', 'tda'],
    dict(Both=Column([STREAM]), Snow=Column([STREAM], domains=('snow',))),
    ('tda', 'Snow'),
    0.01,
    seeds=(0, 1),
    style='gain',
)


def test_the_docs_show_every_table_as_the_records_give_it(tmp_path):
    docs = shutil.copytree(DOCS, tmp_path / 'docs')
    assert Board(docs, tmp_path, None).draw() == [], 'Run: python tools/leaderboard.py draw'
    pages = ''.join(page.read_text() for page in docs.glob('*.md'))
    assert sorted(re.findall(r'<!-- table: (\w+) -->', pages)) == sorted(
        [*tables.TABLES, 'samples']
    )


def test_the_records_are_those_of_the_tables_and_of_todays_configs():
    jobs = {key_of(job): job for table in tables.TABLES.values() for job in table.jobs()}
    records = read_records(DOCS / RECORDS)
    assert records.keys() == jobs.keys()
    for key, job in jobs.items():
        settings = playing.settings_digest(job.method, job.stream.source)
        assert records[key].settings == settings, f'{job.method} has changed. Run it again.'
        assert len(records[key].accuracies) == (len(job.stream.domains) or 1)


def test_every_shipped_method_is_on_the_board():
    on_board = {
        m for name in ('cifar10', 'pixels', 'costliest') for m in tables.TABLES[name].methods
    }
    assert on_board == set(shipped_methods())


@pytest.fixture
def small(adaprompt, fitted_clip, monkeypatch):
    """A board of one small table, in an empty folder."""
    monkeypatch.setattr(playing, 'BACKBONE', dict(type='OpenCLIP', name=fitted_clip))
    for module in board, drawing:
        monkeypatch.setattr(module, 'TABLES', dict(small=SMALL))
    write_cifar_c(Path('work/data/cifar10-40/CIFAR-10-C'))
    Path('docs').mkdir()
    Path('docs/page.md').write_text('Before\n\n<!-- table: small -->\nold\n<!-- end -->\n\nAfter\n')
    forget_configs()
    yield Board(Path('docs'), Path('work'), None)
    forget_configs()


def forget_configs():
    """As a new process would."""
    playing.method_config.cache_clear(), playing.settings_digest.cache_clear()


@pytest.mark.parametrize(
    ('method', 'protocol', 'flags'),
    [
        *(('tda', protocol, ['--fast']) for protocol in tables.PROTOCOLS.values()),
        ('panda', 'reset', []),
        ('mint', 'reset', []),
        ('zero', 'mixed', []),
    ],
)
def test_a_record_has_the_scores_of_adaprompt_test(
    small, adaprompt, fitted_clip, method, protocol, flags
):
    limit = 4 if method == 'zero' else 32
    stream = STREAM._replace(
        protocol=protocol, limit=limit, classes=3 if 'few' in protocol else None
    )
    small.player.play(Job(STREAM, 'tent', 0))  # It must leave no trace in the tower.
    record = small.player.play(Job(stream, method, 1))
    data = ['--data-root', 'work/data/cifar10-40', '--corruptions', 'fog', 'snow', '--limit', limit]
    run = ['--backbone', fitted_clip, '--protocol', protocol, '--seed', 1, '--amp', *flags]
    assert adaprompt('test', f'{method}_cifar10c', *data, *run, '--work-dir', 'run').status == 0
    results = read_results('run')
    assert record.images == results['images']
    assert record.accuracies == [round(d['accuracy'], 2) for d in results['domains'].values()]
    assert record.calibration_error == pytest.approx(results['calibration_error'], abs=0.01)
    assert record.auroc == pytest.approx(results.get('auroc'), abs=0.01)


def runs(capfd):
    return re.findall(r'\] (\S+) on ', capfd.readouterr().out)


def test_a_run_resumes_from_the_records_and_the_table_is_drawn_in_its_place(small, capfd):
    small.run([], ['tda'])
    assert runs(capfd) == ['tda'] * 2
    for command in small.draw, partial(small.check, []), partial(small.compare, ['oga'], []):
        with pytest.raises(UserError, match='lacks records'):
            command()
    small.run([])
    assert runs(capfd) == ['zeroshot'] * 2
    assert small.draw() == [Path('docs/page.md')] and small.draw() == []
    page = Path('docs/page.md').read_text()
    assert page.startswith('Before') and page.endswith('-->\n\nAfter\n') and 'old' not in page
    assert '| Small | Both | Snow |' in page


def test_a_users_method_runs_alone_and_again_when_it_changes(small, capfd):
    small.run([]), capfd.readouterr()
    ours = Path('docs', RECORDS).read_bytes()
    Path('mine.py').write_text("_base_ = 'adaprompt::tda_cifar10c.py'")
    *_, tda, mine = small.compare(['mine.py'], []).splitlines()
    assert runs(capfd) == ['mine.py'] * 2 and mine == tda.replace('TDA', 'mine')
    small.compare(['mine.py'], [])
    assert runs(capfd) == []
    Path('mine.py').write_text("model = dict(type='TDA', alpha=1.0)")
    forget_configs()
    small.compare(['mine.py'], [])
    assert runs(capfd) == ['mine.py'] * 2 and Path('docs', RECORDS).read_bytes() == ours


def test_a_comparison_waits_for_the_run_that_another_process_has_taken(small):
    small.run([])
    Path('mine.py').write_text("model = dict(type='TDA')")
    taken = threading.Event()

    def hold():
        with FileLock(Path('work/locks', digest(key_of(Job(STREAM, 'mine.py', 0))))):
            taken.set(), time.sleep(0.5)

    threading.Thread(target=hold).start(), taken.wait()
    assert '| mine |' in small.compare(['mine.py'], [])


def test_a_method_on_pixels_is_kept_from_the_long_tables(small):
    with pytest.raises(UserError, match='Give --tables pixels'):
        small.compare(['tent'], [])


def test_a_check_notices_a_record_that_cannot_be_made_again(small, capfd):
    small.run([])
    assert small.check([])
    record = read_records(path := Path('docs', RECORDS))[key_of(Job(STREAM, 'tda', 0))]
    board.add_record(path, record._replace(accuracies=[0, 0]), Path('work'))
    assert not small.check([]) and 'NOT within' in capfd.readouterr().out


def test_a_run_without_the_reference_data_says_what_it_needs(tmp_path):
    with pytest.raises(UserError, match='Set ADAPROMPT_REFERENCE_DATA'):
        Data(None, tmp_path).options('cifar10/2000')


def made_up(accuracies, images=64):
    """Records from each method's accuracies, which have a row for each seed."""
    records = (
        Record(str(STREAM), method, seed, images, own, 0, None, 0, '', '')
        for method, seeds in accuracies.items()
        for seed, own in enumerate(seeds)
    )
    return {key_of(record): record for record in records}


def test_gains_are_paired_by_seed_and_the_worst_is_one_domain():
    table = replace(SMALL, columns=dict(SMALL.columns, Worst=Column([STREAM], 'worst')))
    records = made_up(dict(zeroshot=[[50, 70], [30, 50]], tda=[[60, 68], [44, 48]]))
    assert drawing.draw(table, records).replace(drawing.MINUS, '-').splitlines()[2:] == [
        '| Zero-shot | 50.0 ± 14.1 | 60.0 ± 14.1 | +0.0 |',
        '| TDA | +5.0 ± 1.4 | -2.0 ± 0.0 | -2.0 |',
    ]


@pytest.mark.parametrize(
    ('images', 'cell', 'verdict'),
    [
        (100, '50.0 (40 to 60)', 'no ranking'),
        (10_000, '50.0 (49 to 51)', 'first: Mint; the others.'),
    ],
)
def test_a_table_says_whether_its_intervals_separate_the_methods(images, cell, verdict):
    methods = dict(zeroshot=[[50, 50]], tent=[[51, 51]], mint=[[56, 56]])
    table = Table('', [*methods], dict(Both=Column([STREAM])), ('', ''), 0, style='interval')
    drawn = drawing.draw(table, made_up(methods, images))
    assert cell in drawn and verdict in drawn


def test_damaged_photographs_keep_their_size_and_come_out_the_same_twice(tmp_path):
    write_photos(tmp_path / 'real/things', 4)
    roots = [
        Data(tmp_path / 'reference', tmp_path / name).options('photos/things')['data_root']
        for name in ('one', 'two')
    ]
    files = [sorted(Path(root).rglob('*.png')) for root in roots]
    assert len(files[0]) == 4 * len(tables.DAMAGES)
    for one, two in zip(*files, strict=True):
        (original,) = (tmp_path / 'real/things').glob(f'{one.parent.name}/{one.stem}.*')
        before, after = (np.asarray(Image.open(path).convert('RGB')) for path in (original, one))
        assert one.read_bytes() == two.read_bytes()
        assert before.shape == after.shape and (before != after).any()


@pytest.mark.slow
def test_the_command_makes_a_cell_again_with_real_weights(yardstick, tmp_path, monkeypatch, capfd):
    flags = ['check', '--tables', 'sets', '--work-dir', str(tmp_path)]
    monkeypatch.setattr(sys, 'argv', ['leaderboard.py', *flags])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(REPOSITORY / 'tools/leaderboard.py'), run_name='__main__')
    assert stop.value.code == 0 and 'in the records, within' in capfd.readouterr().out
