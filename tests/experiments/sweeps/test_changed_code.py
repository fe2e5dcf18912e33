"""A sweep runs a user's method again when its code has changed, or when asked to."""

import sys
from pathlib import Path

import pytest
from filelock import FileLock

from adaprompt_plugin.registry import BUFFERS, MODELS, STAGES

FILES = {
    'lab/__init__.py': '',
    'lab/numbers.py': 'def scale():\n    return 1.5\n',
    'lab/unused.py': 'NUMBER = 2.5\n',
    'lab/base.py': """
from adaprompt_plugin import Method
from .numbers import scale

class Scaled(Method):
    def classify(self, features):
        return scale() * self.classify_untouched(features)
""",
    'lab/parts.py': """
from adaprompt_plugin import BUFFERS, STAGES, Buffer, Stage

@BUFFERS.register_module()
class Latest(Buffer):
    def offer(self, sample):
        self.samples = [sample]

@STAGES.register_module()
class Shift(Stage):
    def fit(self, pool):
        pass

    def classify(self, features, logits):
        return logits + 3.5
""",
    'lab/methods.py': '''
import os
from pathlib import Path
from mmpretrain.registry import MODELS
from adaprompt_plugin import BUFFERS, Method
from . import parts
from .base import Scaled

SIZE = 4

@MODELS.register_module()
class First(Scaled):
    """A docstring."""

    def adapt(self, features):
        if os.environ.get('EDIT_MEANWHILE'):
            Path('lab/numbers.py').write_text('def scale(): return 9')

@MODELS.register_module()
class Second(Method):
    def adapt(self, features):
        BUFFERS.build(dict(type='Latest', capacity=SIZE))

    def classify(self, features):
        return self.classify_untouched(features)  # A comment.
''',
    'mine.py': """
custom_imports = dict(imports=['lab.methods'])
def own(**model):
    overrides = dict(model=model, custom_imports=custom_imports)
    return dict(config='zeroshot_cifar10c', overrides=overrides)
methods = dict(
    Ours=dict(config='zeroshot_cifar10c'),
    First=own(type='First'),
    Second=own(type='Second'),
    Staged=own(stages=[dict(type='Shift')]),
)
show = 'summary'
""",
}


@pytest.fixture
def sweep(adaprompt, tiny_clip, data_root, tmp_path, monkeypatch):
    Path('lab').mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    small = ['--backbone', tiny_clip, '--data-root', data_root, '--corruptions', 'fog']
    yield lambda *flags: adaprompt('sweep', 'mine.py', '--work-dir', 'out', *small, *flags)
    for name in [name for name in sys.modules if name.partition('.')[0] == 'lab']:
        del sys.modules[name]
    del MODELS.module_dict['First'], MODELS.module_dict['Second']
    del BUFFERS.module_dict['Latest'], STAGES.module_dict['Shift']


def edit(name, old, new):
    assert old in FILES[name]
    Path(name).write_text(FILES[name].replace(old, new))


def ran(outcome):
    assert outcome.status == 0, outcome
    lines = [line for line in outcome.out.splitlines() if line.startswith('[')]
    return [line.split()[1].rstrip(',') for line in lines]


def test_an_edit_repeats_only_the_methods_that_use_that_module(sweep):
    assert ran(sweep()) == ['Ours', 'First', 'Second', 'Staged']
    edits = [
        ('lab/methods.py', 'SIZE = 4', 'SIZE = 5', ['First', 'Second']),
        ('lab/methods.py', 'A comment', 'Another', []),
        ('lab/methods.py', 'A docstring', 'Another', []),
        ('lab/base.py', 'scale() *', 'scale() +', ['First', 'Second']),
        ('lab/numbers.py', '1.5', '1.25', ['First', 'Second']),
        ('lab/parts.py', '3.5', '3.25', ['First', 'Second', 'Staged']),
        ('lab/unused.py', '2.5', '2.25', []),
    ]
    for name, old, new, expected in edits:
        edit(name, old, new)
        *notices, _, _, _, total = sweep('--dry-run').out.splitlines()
        assert [notice.split()[3] for notice in notices] == expected, new
        assert int(total.split()[-2]) == len(expected), new
        edit(name, old, old)

    before = Path('out/report/results.csv').read_text()
    edit('lab/numbers.py', '1.5', '-1.5')
    assert ran(sweep()) == ['First', 'Second']
    assert Path('out/report/results.csv').read_text() != before
    assert ran(sweep()) == []
    edit('lab/numbers.py', '1.5', '1.5')
    assert ran(sweep()) == [] and Path('out/report/results.csv').read_text() == before


def test_a_component_that_is_built_by_its_name_counts_without_an_import(sweep):
    edit('lab/methods.py', 'from . import parts\n', '')
    Path('lab/__init__.py').write_text('from . import parts\n')
    assert ran(sweep('--methods', 'Second')) == ['Second']
    edit('lab/parts.py', '[sample]', '[]')
    assert 'The code of Second has changed' in sweep('--methods', 'Second', '--dry-run').out


def test_code_that_is_edited_during_the_sweep_does_not_pass_for_the_old(sweep, monkeypatch):
    monkeypatch.setenv('EDIT_MEANWHILE', '1')
    outcome = sweep('--methods', 'First', '--seeds', 0, 1)
    assert '1 done, 0 running, 1 failed' in outcome.err and 'was edited' in outcome.err


def test_a_method_can_be_run_again_by_name(sweep):
    two = ['--methods', 'Ours', 'First']
    sweep(*two)
    results = sorted(Path('out/units').glob('*/results.json'))
    assert sweep(*two, '--rerun', 'Ours', '--dry-run').out.split()[-2] == '1'
    assert "Did you mean 'Ours'?" in sweep(*two, '--rerun', 'ours').refusal
    assert all(path.exists() for path in results)
    assert ran(sweep(*two, '--rerun', 'Ours')) == ['Ours']

    results[0].unlink()
    with FileLock(results[0].with_name('.lock')):
        assert 'Another job is running' in sweep(*two, '--rerun', 'Ours', 'First').refusal
    assert results[1].exists()
