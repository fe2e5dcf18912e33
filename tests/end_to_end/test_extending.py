"""Runs the code of docs/extending/ as it stands. walkthrough.py runs the tutorial's commands."""

import re
import shlex
import sys

import numpy as np
import pytest
from small import REPOSITORY, read_results

from adaprompt_plugin.registry import BUFFERS, MODELS, STAGES

PAGES = ''.join(
    (REPOSITORY / 'docs/extending' / name).read_text() for name in ('tutorial.md', 'reference.md')
)


def blocks(language):
    return re.findall(rf'```{language}\n(.*?)```', PAGES, re.DOTALL)


@pytest.fixture
def example(tmp_path, monkeypatch):
    parts = re.findall(r'`my_methods.py`:\n\n```python\n(.*?)```', PAGES, re.DOTALL)
    (tmp_path / 'my_methods.py').write_text('\n\n'.join(parts))
    (tmp_path / 'my_config.py').write_text(blocks('python')[1])
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop('my_methods', None)
    MODELS.module_dict.pop('Prototypes', None)
    MODELS.module_dict.pop('TailEntropy', None)
    STAGES.module_dict.pop('MedianOffset', None)
    BUFFERS.module_dict.pop('RecentBuffer', None)


def test_the_pages_commands_run_the_new_method_and_the_new_buffer(
    example, adaprompt, fitted_clip, data_root
):
    _, script = blocks('bash')
    commands = re.findall(r'adaprompt test (.*)', script.replace('\\\n', ''))
    small = ['--backbone', fitted_clip, '--data-root', data_root, '--batch-size', 8]
    for command in commands:
        arguments = [*shlex.split(command), *small, '--cfg-options', 'model.buffer.capacity=4']
        outcome = adaprompt('test', *arguments)
        assert outcome.status == 0 and 'WARNING' not in outcome.out, outcome
    for work_dir, method in [('my_config', 'Prototypes'), ('recent', 'AdaPrompt')]:
        results = read_results(f'work_dirs/{work_dir}')
        assert results['settings']['method']['type'] == method and results['updates'] == 5
        assert results['settings']['method']['buffer']['type'] == 'RecentBuffer'


def test_the_new_method_is_reset_and_saved_like_ours(example, run):
    def confidences(*flags):
        results = run('my_config.py', *flags)
        return results['predictions']['confidence'][-40:], results['work_dir'] / 'adapted.pth'

    _, after_fog = confidences('--corruptions', 'fog')
    continual, _ = confidences('--corruptions', 'fog', 'snow', '--protocol', 'continual')
    reset, _ = confidences('--corruptions', 'fog', 'snow')
    resumed, _ = confidences('--corruptions', 'snow', '--cfg-options', f'load_from={after_fog}')
    assert np.array_equal(resumed, continual) and not np.array_equal(reset, continual)


def test_the_method_that_tunes_the_tower_starts_from_zero_shot(example, run, tmp_path):
    (tmp_path / 'tail.py').write_text(
        "_base_ = 'my_config.py'\nmodel = dict(_delete_=True, type='TailEntropy', "
        "backbone=dict(type='OpenCLIP', name='RN50'))"
    )
    plain = run('zeroshot_cifar10c')['predictions']
    results = run('tail.py', '--corruptions', 'fog')
    tuned = results['predictions']
    assert results['updates'] == 15 and np.array_equal(tuned['before'], plain['predicted'])
    assert 0 < np.abs(tuned['confidence'] - plain['confidence'])[:8].max() < 0.2


def test_the_stage_runs_on_a_rival(example, run, tmp_path):
    (line,) = (block for block in blocks('python') if "type='MedianOffset'" in block)
    imports = "custom_imports = dict(imports=['my_methods'])"
    (tmp_path / 'staged.py').write_text(f"_base_ = 'adaprompt::tda_cifar10c.py'\n{imports}\n{line}")
    plain, staged = run('tda_cifar10c'), run('staged.py', '--corruptions', 'fog')
    assert not np.allclose(plain['predictions']['confidence'], staged['predictions']['confidence'])
