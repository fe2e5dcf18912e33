"""Sweeps: what is run, what is skipped, and what happens when a run fails."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import IMAGES, assert_units_predict_as, succeeded
from small import REPOSITORY, write_cifar_c, write_clip

from adaprompt_plugin import UserError
from adaprompt_plugin.experiments.sweeps.experiment import Experiment

pytest_plugins = ['processes']

EXPERIMENT = """
seeds = [0, 1]
eager = {'model.buffer.capacity': 8, 'model.buffer.threshold': 0.2}
methods = {
    'Source': dict(config='zeroshot_cifar10c'),
    'Ours': dict(config='adaprompt_cifar10c', overrides=eager),
}
show = 'summary'
"""
FAULTY_METHOD = """
import os
from adaprompt_plugin import Method
from mmpretrain.registry import MODELS

@MODELS.register_module(force=True)
class Faulty(Method):
    def __init__(self, backbone, fault, **kwargs):
        super().__init__(backbone, **kwargs)
        self.fault = fault

    def adapt(self, features):
        if self.fault == 'dies':
            os._exit(9)
        raise ZeroDivisionError('a slip of mine')
"""


@pytest.fixture
def sweep(adaprompt, tiny_clip, data_root, undrawn):
    def run(text=EXPERIMENT, *flags, name='mine.py', backbone=tiny_clip, data=data_root):
        Path(name).write_text(text)
        small = ['--backbone', backbone, '--data-root', data, '--batch-size', 8]
        return adaprompt(
            'sweep', name, '--work-dir', 'out', *small, '--corruptions', 'fog', 'snow', *flags
        )

    return run


def finished():
    """When each stream's result was written."""
    return {path: path.stat().st_mtime_ns for path in Path('out/units').glob('*/results.json')}


def records():
    return {path.parent: json.loads(path.read_text()) for path in finished()}


def to_do(outcome):
    assert outcome.status == 0, outcome.err
    (line,) = [line for line in outcome.out.splitlines() if line.startswith('in all')]
    return int(line.split()[-2])


def test_only_what_a_change_touches_is_run_again(sweep, tiny_clip, data_root, tmp_path):
    outcome = sweep()
    assert to_do(outcome) == 8 and outcome.out.count('Device: ') == 1
    first = finished()
    assert len(first) == 8
    # Each image was encoded once, whichever method and seed came first.
    assert sum(record['stored_images'] for record in records().values()) == 6 * 40

    assert to_do(sweep()) == 0
    renamed = EXPERIMENT.replace('Ours', 'Another name')
    spelt_out = renamed.replace("capacity': 8", "capacity': 8, 'model.loss': 'nll'")
    assert to_do(sweep(spelt_out, name='other.py')) == 0
    moved_data = shutil.copytree(data_root, tmp_path / 'moved')
    moved_model = shutil.copytree(tiny_clip.removeprefix('local-dir:'), tmp_path / 'model')
    elsewhere = dict(data=moved_data, backbone=f'local-dir:{moved_model}')
    assert to_do(sweep(EXPERIMENT, '--dry-run', **elsewhere)) == 0
    assert finished() == first

    fog = moved_data / 'CIFAR-10-C/fog.npy'
    np.save(fog, 255 - np.load(fog))
    assert to_do(sweep(EXPERIMENT, '--dry-run', **elsewhere)) == 4
    write_clip(moved_model, seed=1)
    assert to_do(sweep(EXPERIMENT, '--dry-run', **elsewhere)) == 8

    assert to_do(sweep(EXPERIMENT, '--cfg-options', 'model.buffer.threshold=0.3')) == 4
    redone = [
        r['settings']['method'] for at, r in records().items() if at / 'results.json' not in first
    ]
    assert [method['buffer']['threshold'] for method in redone] == [0.3] * 4
    assert first.items() <= finished().items()


def test_a_damaged_unit_is_not_done_and_is_run_again(sweep, adaprompt):
    sweep()
    folders = sorted(records())
    predicted = [np.load(folder / 'predictions.npz')['predicted'] for folder in folders]

    def zero_the_middle(data):
        return data[: len(data) // 3] + bytes(len(data) // 3) + data[len(data) // 3 * 2 :]

    damages = [
        ('results.json', lambda data: data[:200]),
        ('results.json', lambda data: b''),
        ('results.json', lambda data: data.replace(b'"images": 40', b'"images": 41', 1)),
        ('predictions.npz', lambda data: data[:-30]),
        ('predictions.npz', zero_the_middle),
        ('adapted.pth', zero_the_middle),
    ]
    for folder, (name, damage) in zip(folders, damages, strict=False):
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    (folders[0] / 'snapshots').mkdir()
    (folders[0] / 'snapshots/stream-0.pth').write_bytes(b'PK')
    untouched = set(finished().items())

    status = adaprompt('status', 'out').out
    assert status.startswith('2 done, 0 running, 6 failed, 0 waiting')
    for folder, (name, _) in zip(folders, damages, strict=False):
        assert f'{folder / name} is damaged' in status
    outcome = sweep()
    assert to_do(outcome) == 6 and outcome.out.count('had a damaged file') == 6
    assert adaprompt('status', 'out').out.startswith('8 done')
    assert len(untouched & set(finished().items())) == 2
    for folder, expected in zip(folders, predicted, strict=True):
        np.testing.assert_array_equal(np.load(folder / 'predictions.npz')['predicted'], expected)


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_where_it_was(start, eager_run, trouble, uninterrupted):
    trouble.plan((0, 2, 'hold', 'never'))
    command = [REPOSITORY / 'tools/sweep.py', *eager_run, *trouble.flags, '--work-dir', 'out']
    first = start.program(sys.executable, *command, '--corruptions', 'fog')
    trouble.held(1, lambda: first.process.poll() is None)
    first.process.send_signal(signal.SIGINT)
    stopped = first.outcome()
    assert stopped.status == 130 and ': stopped' in stopped.out and 'Traceback' not in stopped.err

    succeeded(start.program(sys.executable, *command, '--corruptions', 'fog'))
    assert len(trouble.played()) == IMAGES
    assert_units_predict_as('out', uninterrupted, ['fog'])


def test_a_condition_can_set_options_for_one_method(sweep):
    sweep("""
methods = dict(A=dict(config='zeroshot_cifar10c'), B=dict(config='tda_cifar10c'))
conditions = [dict(severity=3, per_method=dict(B=dict(overrides={'model.alpha': 1.5})))]
show = 'summary'
""")
    assert {r['settings']['method'].get('alpha') for r in records().values()} == {None, 1.5}
    assert Path('out/report/results.csv').read_text().startswith('Method,severity 3\n')


def test_the_paper_runs_tpt_with_augmix_except_on_imagenet_r():
    parts = Experiment.read('paper', None, {}).configs(['table6'], ['TPT'])
    augmix = {entry.condition: entry.cfg.model.augmix for entry in parts['table6']}
    assert augmix == {'CIFAR-10-C, severity 5': True, 'ImageNet-R': False}


def test_workers_give_the_predictions_of_the_test_command(sweep, adaprompt, small_run):
    assert sweep(EXPERIMENT, '--seeds', 1, '--workers', 2).status == 0
    eager = ['--cfg-options', 'model.buffer.capacity=8', 'model.buffer.threshold=0.2']
    flags = [*small_run, '--seed', 1, '--no-store', '--work-dir', 'single', *eager]
    assert adaprompt('test', 'adaprompt_cifar10c', *flags).status == 0
    single = np.load('single/predictions.npz')

    tuned = {at: record for at, record in records().items() if record['updates']}
    assert len(tuned) == 2
    for folder, record in tuned.items():
        own = single['domain'] == list(single['domains']).index(*record['domains'])
        unit = np.load(folder / 'predictions.npz')
        for column in ('row', 'predicted', 'confidence'):
            np.testing.assert_array_equal(unit[column], single[column][own])


def test_a_stream_runs_from_one_fresh_start_to_the_next(sweep):
    def streams(options):
        return to_do(sweep(f'methods = dict(a=dict({options}))', '--dry-run'))

    assert streams("config='adaprompt_cifar10c'") == 2
    assert streams("config='adaprompt_cifar10c', protocol='class_sorted'") == 2
    assert streams("config='adaprompt_cifar10c', protocol='continual'") == 1
    assert streams("config='adaprompt_cifar10c', protocol='mixed'") == 1
    assert streams("config='adaprompt_released_cifar10c'") == 1


def test_a_dry_run_counts_and_changes_nothing(sweep):
    outcome = sweep(EXPERIMENT, '--dry-run', '--limit', 10)
    assert outcome.out.splitlines()[-1].split()[-3:] == ['8', '8', '80']
    assert to_do(sweep(EXPERIMENT, '--dry-run', '--methods', 'Ours')) == 4
    assert not Path('out').exists()


def test_the_paper_has_900_streams_in_its_main_table_besides_the_released_form(adaprompt):
    outcome = adaprompt('sweep', 'paper', '--only', 'table1', '--dry-run')
    assert outcome.out.splitlines()[2].split()[:2] == ['table1', str(900 + 4 * 5)]
    assert not Path('data').exists()


def test_a_plain_config_can_be_swept_over_seeds(adaprompt, small_run):
    assert to_do(adaprompt('sweep', 'tda_cifar10c', *small_run, '--seeds', 3, 4, '--dry-run')) == 6


def test_it_goes_on_past_failures_and_lists_them(sweep, adaprompt, tmp_path, monkeypatch):
    Path('faulty.py').write_text(FAULTY_METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    text = """
def faulty(fault):
    model = {'model.type': 'Faulty', 'model.fault': fault, 'custom_imports.imports': ['faulty']}
    return dict(config='zeroshot_cifar10c', overrides=model)
methods = dict(
    Dies=faulty('dies'),
    Raises=faulty('raises'),
    Unfed=dict(config='zeroshot_cifar100c', download=False),
    Sound=dict(config='zeroshot_cifar10c'),
)
custom_imports = dict(imports=['faulty'])
show = 'summary'
"""
    outcome = sweep(text)

    assert outcome.status == 1
    status = adaprompt('status', 'out').out
    assert status.strip() in outcome.err
    assert '2 done, 0 running, 6 failed, 0 waiting' in status
    for reason in ('ended without a word', 'ZeroDivisionError: a slip of mine', 'CIFAR-100-C'):
        assert reason in status
    logs = [Path(line.strip()) for line in status.splitlines() if line.endswith('output.log')]
    assert len(logs) == 6
    assert sum('Traceback' in log.read_text() for log in logs) == 2
    table = Path('out/report/results.md').read_text()
    assert table.count(' missing |') == 3


def test_flags_reach_only_the_runs_that_have_them(sweep, tmp_path):
    write_cifar_c(tmp_path / 'both/CIFAR-10-C')
    write_cifar_c(tmp_path / 'both/CIFAR-100-C', classes=100)
    text = """
methods = dict(a=dict(config='zeroshot_cifar10c'), b=dict(config='tpt_cifar10c', limit=2))
conditions = [dict(severity=3), dict(severity=5), dict(dataset='cifar100c', corruptions=['fog'])]
"""
    flags = ['--dry-run', '--severity', 1, '--limit', 10, '--cfg-options', 'model.views=4']
    outcome = sweep(text, *flags, data=tmp_path / 'both')
    assert outcome.out.splitlines()[-1].split()[-3:] == ['6', '6', str(3 * 10 + 3 * 2)]


@pytest.mark.parametrize(
    ('text', 'flags', 'expected'),
    [
        ('seeds = [0]', [], 'names no runs'),
        (EXPERIMENT + 'seeds = 5', [], 'seeds as a list'),
        (EXPERIMENT + "show = 'sumary'", [], "Did you mean 'summary'?"),
        (EXPERIMENT + 'conditions = [dict(severty=3)]', [], "Did you mean 'severity'?"),
        (EXPERIMENT + 'conditions = [dict(severity=6)]', [], 'from 1 to 5'),
        (EXPERIMENT + 'conditions = dict(severity=3)', [], 'Write conditions = ['),
        (EXPERIMENT.replace('zeroshot_', 'zeroshoot_'), [], "Did you mean 'zeroshot_cifar10c'?"),
        (EXPERIMENT.replace('capacity', 'capacty'), [], "Did you mean 'capacity'?"),
        ("methods = ['zeroshot_cifar10c']", [], 'Write methods = {'),
        ('methods = dict(a=dict(limit=3))', [], 'needs config='),
        ("parts = {'../up': dict(methods={})}", [], 'names files'),
        (EXPERIMENT, ['--only', 'result'], "Did you mean 'results'?"),
        (EXPERIMENT, ['--cfg-options', 'model.views=4'], 'No method here has'),
        (EXPERIMENT, ['--methods', 'ours'], "Did you mean 'Ours'?"),
        (EXPERIMENT, ['--partition', 'gpu'], 'need --slurm'),
        (EXPERIMENT, ['--setup', 'module load cuda'], 'need --slurm'),
        (EXPERIMENT + 'conditions = [dict(per_method=dict(ours={}))]', [], "Did you mean 'Ours'?"),
        (EXPERIMENT + "conditions = [dict(per_method=['Ours'])]", [], 'Write per_method={'),
        (EXPERIMENT, ['--workers', 0], '--workers must be'),
        (EXPERIMENT + 'condition = [dict(severity=3)]', [], 'Did you mean conditions?'),
        (EXPERIMENT + 'parts = dict(a=dict(methods=methods))', [], 'show counts only within one'),
        (EXPERIMENT + "conditions = [dict(overrides=['model.tune=False'])]", [], 'overrides={'),
        (EXPERIMENT, ['--cfg-options', 'randomness.seed=7'], '--seeds'),
        ("methods = dict(a=dict(config='adaprompt_imagenet_r'))", [], 'Leave out --corruptions'),
        (
            "z = dict(config='demo')\n"
            'parts = dict(a=dict(methods=dict(A=z)), b=dict(methods=dict(B=z)))',
            ['--only', 'a', '--methods', 'B'],
            'a has none of these methods',
        ),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(sweep, text, flags, expected):
    assert expected in sweep(text, *flags).refusal
    assert not Path('out').exists()


@pytest.mark.parametrize('images', ['severity=1', "protocol='few_classes'", 'limit=7'])
def test_the_baseline_runs_on_each_methods_own_images(sweep, images):
    text = f"""
baseline = dict(config='zeroshot_cifar10c')
methods = dict(Same=dict(baseline, {images}))
"""
    assert to_do(sweep(text, '--dry-run')) == 2  # It is that very method, on fog and on snow.


def test_a_part_without_the_chosen_methods_stays_in_the_report(sweep):
    text = """
zeroshot = dict(config='zeroshot_cifar10c')
parts = dict(a=dict(methods=dict(A=zeroshot), title='First'), b=dict(methods=dict(B=zeroshot)))
"""
    sweep(text)
    assert to_do(sweep(text, '--methods', 'B')) == 0
    assert 'First' in Path('out/report/index.html').read_text()


def test_a_condition_adds_to_a_methods_settings(sweep):
    sweep("""
small = dict(model=dict(buffer=dict(capacity=8)))
methods = dict(A=dict(config='adaprompt_cifar10c', protocol='continual', overrides=small))
conditions = [dict(protocol='class_sorted', overrides=dict(model=dict(optimizer=dict(lr=0.1))))]
""")
    (settings,) = [record['settings'] for record in records().values()]
    assert settings['protocol']['name'] == 'continual+class_sorted'
    assert settings['method']['buffer']['capacity'] == 8
    assert settings['method']['optimizer']['lr'] == 0.1


def test_notes_beside_the_weights_repeat_nothing_and_old_tables_go(sweep, tiny_clip):
    folder = shutil.copytree(tiny_clip.removeprefix('local-dir:'), Path('model'))
    sweep(EXPERIMENT, '--seeds', 0, backbone='local-dir:model')
    (folder / 'README.md').write_text('Notes')
    Path('out/report/results-edited.md').write_text('Mine')
    both = EXPERIMENT + "show = ['summary', 'domains']"
    assert to_do(sweep(both, '--seeds', 0, backbone='local-dir:model')) == 0
    tables = sorted(path.stem for path in Path('out/report').glob('*.md'))
    assert tables == ['results-domains', 'results-edited', 'results-summary']


def test_fetch_says_whether_everything_is_there(adaprompt, small_run):
    assert 'are here' in adaprompt('fetch', 'adaprompt_cifar10c', *small_run).out
    off = ['--cfg-options', 'test_dataloader.dataset.download=False']
    assert 'CIFAR-100-C.tar' in adaprompt('fetch', 'adaprompt_cifar100c', *small_run, *off).refusal


def test_status_needs_a_sweep(adaprompt):
    assert "a sweep's work directory" in adaprompt('status', '.').refusal


MEDDLER = """
import torch
from adaprompt_plugin import Method
from mmpretrain.registry import MODELS

@MODELS.register_module(force=True)
class Meddler(Method):
    def __init__(self, backbone, way, **kwargs):
        super().__init__(backbone, **kwargs)
        self.way = way

    def adapt(self, features):
        clip = self.backbone.clip
        if self.way == 'weights':
            clip.text_projection.data.neg_()
            clip.logit_scale.data.mul_(0.5)
        elif self.way == 'hook':
            clip.ln_final.register_forward_hook(lambda *args: args[-1].roll(1, -1))
        else:
            clip.ln_final.eps = 1e3
"""


@pytest.mark.parametrize('way', ['weights', 'hook', 'attribute'])
def test_what_a_method_does_to_the_backbone_reaches_no_later_unit(
    sweep, run, fitted_clip, monkeypatch, way
):
    monkeypatch.syspath_prepend(Path.cwd())
    Path('meddler.py').write_text(MEDDLER)
    Path('meddling.py').write_text(
        "_base_ = 'adaprompt::zeroshot_cifar10c.py'\ncustom_imports = dict(imports=['meddler'])\n"
        f"model = dict(type='Meddler', way='{way}')"
    )
    text = "methods = dict(A=dict(config='meddling.py'), B=dict(config='zeroshot_cifar10c'))"
    assert (
        to_do(sweep(text + "\nshow = 'summary'", '--corruptions', 'fog', backbone=fitted_clip)) == 2
    )
    (after,) = (f for f, r in records().items() if r['settings']['method']['type'] == 'ZeroShot')
    alone = run('zeroshot_cifar10c', '--seed', 0)['work_dir']
    found, expected = (np.load(folder / 'predictions.npz') for folder in (after, alone))
    np.testing.assert_allclose(found['confidence'], expected['confidence'], atol=1e-5)


ONE_METHOD = "methods = dict(A=dict(config='zeroshot_cifar10c'))\nshow = 'summary'"


def test_a_change_to_any_one_image_runs_its_stream_again(sweep, data_root, tmp_path):
    data = shutil.copytree(data_root, tmp_path / 'own')
    assert to_do(sweep(ONE_METHOD, data=data)) == 2
    images = np.load(data / 'CIFAR-10-C/fog.npy')
    images[-2] = 255 - images[-2]  # The key holds a sample of the images, and not this one.
    np.save(data / 'CIFAR-10-C/fog.npy', images)
    assert to_do(sweep(ONE_METHOD, data=data)) == 1
    assert to_do(sweep(ONE_METHOD, '--dry-run', data=data)) == 0
    assert to_do(sweep(ONE_METHOD, '--dry-run')) == 0


def test_rerun_keeps_results_that_cannot_be_made_again(sweep, monkeypatch):
    sweep(ONE_METHOD)
    before = finished()

    def offline(*_):
        raise UserError('The weights cannot be fetched.')

    monkeypatch.setattr('adaprompt_plugin.experiments.sweeps.sweep.build', offline)
    outcome = sweep(ONE_METHOD, '--rerun', 'A')
    assert outcome.status == 1 and 'its results stay' in outcome.err and finished() == before


def test_methods_that_differ_only_in_a_hook_share_no_result(sweep):
    hooked = "dict(methods['A'], overrides=dict(custom_hooks=[dict(type='EmptyCacheHook')]))"
    assert to_do(sweep(f"{ONE_METHOD}\nmethods['B'] = {hooked}", '--dry-run')) == 4
