"""`--sort-into`: the tree follows the labels, and never loses the last copy of a picture."""

import multiprocessing
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
from photos import CLASSES, contents, read_rows, write_photos

from adaprompt_cli import main


@pytest.fixture
def flags(adaprompt, tiny_clip):
    write_photos('card', 9)
    model = ['--backbone', tiny_clip, '--method', 'zeroshot']
    return ['predict', 'card', *model, '--out', 'out.csv', '--sort-into', 'tree']


@pytest.fixture
def sort(adaprompt, flags):
    return lambda *more, classes=CLASSES: adaprompt(*flags, '--classes', *classes, *more)


def files():
    return sorted(Path('tree').glob('*/*'))


def sorted_as_labelled():
    wanted = [(row['label'], Path(row['path']).read_bytes()) for row in read_rows('out.csv')]
    return sorted(wanted) == sorted((file.parent.name, file.read_bytes()) for file in files())


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize('again', [['--copy'], []])
def test_copies_stay_when_the_card_is_wiped_and_filled_again(sort, again):
    sort('--copy')
    first = contents('card')
    shutil.rmtree('card')
    write_photos('card', 9, seed=1)
    for _ in range(2):
        outcome = sort(*again)
        assert outcome.status == 0 and 'Copies kept' in outcome.out
        assert contents('tree') == first | contents('card') and len(files()) == 18


@pytest.mark.parametrize('keeps_its_date', [False, True])
def test_the_copy_of_an_original_that_has_gone_bad_stays(sort, keeps_its_date):
    sort('--copy')
    good, original = contents('card'), Path('card/bear/000.png')
    before = original.stat()
    original.write_bytes(bytes(before.st_size))
    if keeps_its_date:
        os.utime(original, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sort('--copy').status == 3 and contents('tree') == good


def test_copies_follow_their_labels_and_stay_copies_without_the_flag(sort):
    sort('--copy')
    Path('card/bear').rename('card/elsewhere')
    assert sort(classes=['cat', 'dog']).status == 0
    assert sorted_as_labelled() and not any(file.is_symlink() for file in files())
    assert set(os.listdir('tree')) <= {'cat', 'dog', '.adaprompt-tree.json'}


def test_links_become_copies_when_copies_are_asked_for(sort):
    sort()
    sort('--copy')
    assert sorted_as_labelled() and not any(file.is_symlink() for file in files())


def test_a_run_on_fewer_images_removes_the_copies_that_it_could_make_again(adaprompt, flags, sort):
    sort('--copy')
    adaprompt('predict', 'card/bear', *flags[2:], '--classes', *CLASSES, '--copy')
    assert contents('tree') == contents('card/bear')


def test_an_edited_copy_is_never_replaced(sort):
    sort('--copy')
    (edited := files()[0]).write_bytes(b'retouched')
    assert 'would be lost' in sort('--copy').refusal and edited.read_bytes() == b'retouched'


@pytest.mark.parametrize('made_before', [False, True])
def test_private_originals_give_a_private_tree_with_their_dates(sort, made_before):
    if made_before:
        os.mkdir('tree', 0o700)
    for path in Path('card').glob('*/*'):
        path.chmod(0o600)
        os.utime(path, (10**9, 10**9))
    sort('--copy')
    assert {mode(folder) for folder in ('tree', *(file.parent for file in files()))} == {0o700}
    assert {(mode(file), file.stat().st_mtime) for file in files()} == {(0o600, 10**9)}


def test_a_private_tree_stays_so_and_copies_close_with_their_originals(sort):
    os.mkdir('tree', 0o700)
    sort('--copy')
    assert {mode(folder) for folder in ('tree', *(file.parent for file in files()))} == {0o700}
    for path in Path('card').glob('*/*'):
        path.chmod(0o400)
    sort('--copy')
    assert {mode(file) for file in files()} == {0o400}


@pytest.mark.parametrize('call', ['os.fsync', 'os.rename', 'os.replace', 'os.unlink'])
@pytest.mark.parametrize('turn', [2, 7])
def test_the_next_run_clears_up_after_a_killed_one(flags, sort, call, turn):
    sort('--copy')
    shutil.rmtree('card/bear')
    write_photos('card/new', 6, seed=1)
    everything = contents('card') | contents('tree')

    def run_until_killed():
        name, calls = call.removeprefix('os.'), iter(range(turn))
        real = getattr(os, name)

        def dying(*arguments, **options):
            if Path('tree/cat').exists() and next(calls, None) is None:
                signal.raise_signal(signal.SIGKILL)
            return real(*arguments, **options)

        setattr(os, name, dying)
        Path('tree/cat').mkdir()
        main([*flags, '--classes', 'cat', 'dog', '--copy'])

    job = multiprocessing.get_context('fork').Process(target=run_until_killed)
    job.start()
    job.join(60)
    assert job.exitcode == -signal.SIGKILL or (call, turn) == ('os.rename', 7)
    assert sort('--copy', classes=['cat', 'dog']).status == 0
    assert contents('tree') == everything and len(files()) == len(everything)
    assert [path.name for path in Path().rglob('.*')] == ['.adaprompt-tree.json']
