"""A run in a folder that also holds files of the user's."""

from pathlib import Path

import pytest


@pytest.fixture
def run_here(adaprompt, small_run):
    def run(*flags):
        outcome = adaprompt('test', 'zeroshot_cifar10c', *small_run, '--work-dir', '.', *flags)
        assert outcome.status == 0, outcome.err

    return run


SAVED = Path('zeroshot_cifar10c.py')


def test_a_file_with_the_configs_name_stays(run_here):
    SAVED.write_text('print("my script")\n')
    run_here()
    assert SAVED.read_text() == 'print("my script")\n'


def test_a_saved_config_is_replaced_until_it_is_edited(run_here):
    run_here()
    Path('.adaprompt-files.json').unlink()  # Earlier releases wrote none.
    run_here('--seed', 7)
    assert 'seed=7' in SAVED.read_text()
    SAVED.write_text(edited := SAVED.read_text().replace('seed=7', 'seed=8'))
    run_here()
    assert SAVED.read_text() == edited


def test_checkpoints_beside_the_snapshots_stay_where_they_are(run_here):
    Path('snapshots').mkdir()
    own = [Path('snapshots/epoch_3.pth'), Path('snapshots/.upload.part')]
    for path in own:
        path.touch()
    run_here()
    run_here()
    assert all(path.exists() for path in own)
    assert Path('earlier/1/snapshots/stream-000.pth').exists()
