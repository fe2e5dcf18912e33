"""Writes `second.tar.xz`. Run it with the Python of a checkout of d2ccf5f, and no other:

OMP_NUM_THREADS=1 <that checkout>/.venv/bin/python tests/support/released/write_second.py
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from browser import opened

from released import second_uses, uses, world
from released.second_uses import CLASSES, LABEL
from released.uses import command
from released.write import CHECKOUT, LOGS, git


def store_labels(outcomes):
    """Two rounds of a review. The user calls two of the suggested images by the other name."""
    second_uses.write_album()
    command(f'{LABEL} {CLASSES} --out first.csv --review review.html')
    with opened('review.html') as page:
        for key in '2', '1', *['Enter'] * 4, 'n', *['Enter'] * 10:
            page.keyboard.press(key)
        with page.expect_download() as download:
            page.click('#save')
        download.value.save_as('second/labels.csv')
    shutil.copy('second/labels.csv', '.')
    teach = f'{LABEL} {CLASSES} --teach labels.csv --out out.jsonl'
    command(f'{teach} --save-state second/taught.pth --report report.json --sort-into second/links')
    outcomes['taught'] = uses.read_lines('out.jsonl')
    outcomes['report'] = json.loads(Path('report.json').read_text())
    command(f'{teach} --sort-into second/copies --copy')
    command(f'{LABEL} --load-state second/taught.pth --out out.jsonl')
    outcomes['from taught'] = uses.read_lines('out.jsonl')
    command(f'{LABEL} --classes "1. cat" "2. dog" --save-state second/numbered.pth --out out.jsonl')
    command(f'{LABEL} --load-state second/numbered.pth --out out.jsonl')
    outcomes['from numbered'] = uses.read_lines('out.jsonl')


def store_runs(outcomes):
    for name, arguments in second_uses.RUNS.items():
        command(f'test {arguments} --work-dir second/runs/{name}')
        outcomes[f'from {name}'] = second_uses.go_on_from(name)
    for name, batches in second_uses.STOPPED.items():
        flags = f'{uses.noting_batches(stop_at=batches)} --work-dir second/stopped/{name}'
        command(f'test {second_uses.RUNS[name]} {flags}', 143)
    for name, text in second_uses.OWN_CONFIGS.items():
        Path(name).write_text(text)
    for name, arguments in second_uses.SWEEPS.items():
        command(f'sweep {arguments} --work-dir second/sweeps/{name}')
        outcomes[f'sweep {name}'] = uses.read_tables(f'second/sweeps/{name}/report')


def without_logs(entry):
    entry.uname = entry.gname = ''
    return None if LOGS.fullmatch(Path(entry.name).name) else entry


if __name__ == '__main__':
    if not git('rev-parse', 'HEAD').startswith('d2ccf5f') or git('diff', 'HEAD'):
        sys.exit(f'{CHECKOUT} is not the released commit d2ccf5f. Use the Python of one that is.')
    with tempfile.TemporaryDirectory() as scratch:
        inputs, user, outcomes = Path(scratch, 'inputs'), Path(scratch, 'user'), {}
        world.write_inputs(inputs)
        with tarfile.open(world.HERE / 'files.tar.xz') as archive:
            archive.extractall(user, filter='data')
        with world.working_in(user, inputs):
            Path('second').mkdir()
            store_labels(outcomes)
            store_runs(outcomes)
            Path('second/outcomes.json').write_text(json.dumps(outcomes))
            with tarfile.open(world.HERE / 'second.tar.xz', 'w:xz') as archive:
                archive.add('second', filter=without_logs)
