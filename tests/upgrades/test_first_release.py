"""The two promises of docs/extending/interface.md, held against the record in `released/`.

Programs written against the first release keep working, and what it stored opens whole.
"""

import importlib
import json
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from mmengine.config import Config
from released import interface, uses, world
from released.uses import assert_holds, command, images_played, read_run

import adaprompt_plugin

OUTCOMES = json.loads((world.HERE / 'outcomes.json').read_text())
INTERFACE = json.loads((world.HERE / 'interface.json').read_text())
# The changelog lists these: the method is now that of the state, or else `auto`.
INTERFACE['command predict']['--method']['default'] = None
INTERFACE['command export']['argument 1']['nargs'] = '?'
for package in 'adaprompt_plugin', 'adaprompt_plugin.apis':
    INTERFACE[f'export {package}:AdaPromptInferencer']['defaults']['model'] = None


@pytest.fixture(scope='module')
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp('released')
    world.write_inputs(folder / 'inputs')
    with tarfile.open(world.HERE / 'files.tar.xz') as archive:
        archive.extractall(folder / 'files', filter='data')
    return folder


@pytest.fixture
def user(unpacked, tmp_path, offline_hub):
    """A user's folder outside the checkout, as the release left it."""
    shutil.copytree(unpacked / 'files', tmp_path, dirs_exist_ok=True)
    with world.working_in(tmp_path, unpacked / 'inputs'):
        yield


@pytest.mark.parametrize('name', uses.RUNS)
def test_a_copied_config_or_a_users_component_predicts_the_same(user, name):
    command(f'test {uses.RUNS[name]} --work-dir again')
    assert_holds(read_run('again'), read_run(f'stored/runs/{name}'))


@pytest.mark.parametrize('name', uses.PROGRAMS)
def test_a_program_gives_the_same(user, name):
    assert_holds(uses.PROGRAMS[name](), OUTCOMES[name])


@pytest.mark.parametrize('name', uses.LEARNING)
def test_stored_state_goes_on_to_the_same_predictions(user, name):
    assert_holds(uses.go_on_from(name), OUTCOMES[f'from {name}'])


@pytest.mark.parametrize('name', uses.STOPPED)
def test_a_stopped_run_goes_on_from_its_snapshots(user, name):
    folder = f'stored/stopped/{name}'
    command(f'test {uses.RUNS[name]} {uses.noting_batches()} --resume --work-dir {folder}')
    # All of fog was done, in 8 batches, and the other batches were of snow.
    assert images_played() == world.ROWS - 16 * (uses.STOPPED[name] - 8)
    assert_holds(read_run(folder), read_run(f'stored/runs/{name}'))


@pytest.mark.parametrize('name', ['adaprompt', 'adaprompt_plus', 'tent'])
def test_a_finished_run_resumes_without_work(user, name):
    folder = shutil.copytree(f'stored/runs/{name}', Path('again'))
    if name != 'adaprompt':  # As if killed just before the end.
        (folder / 'results.json').unlink()
        (folder / 'predictions.npz').unlink()
    command(f'test {uses.RUNS[name]} {uses.noting_batches()} --resume --work-dir again')
    assert images_played() == 0
    assert_holds(read_run(folder), read_run(f'stored/runs/{name}'))


def test_a_stopped_run_keeps_its_form_under_todays_config_however_often_it_resumes(user):
    folder, flags = Path('stored/stopped/adaprompt'), uses.RUNS['adaprompt'].split(' ', 1)[1]
    for _ in range(2):
        command(f'test adaprompt_cifar10c {flags} --resume --work-dir {folder}')
        assert_holds(read_run(folder), read_run('stored/runs/adaprompt'))
        (folder / 'snapshots/stream-000.pth').unlink()  # Only today's snapshots are left.
        (folder / 'results.json').unlink()


def test_the_config_in_stored_results_runs_as_it_is(user):
    record = json.loads(Path('stored/runs/plus_sorted/results.json').read_text())
    Path('saved.py').write_text(record['config'])
    command('test saved.py --work-dir again')
    assert_holds(read_run('again'), read_run('stored/runs/plus_sorted'))


def test_stored_features_change_no_prediction(user):
    shutil.copytree('stored/features', 'cache/features')
    command(f'test {uses.RUNS["adaprompt_plus"]} --work-dir again')
    assert_holds(read_run('again'), read_run('stored/runs/adaprompt_plus'))
    command('store --clear')
    assert not list(Path('cache').rglob('*.features'))


@pytest.mark.parametrize('name', uses.SWEEPS)
def test_a_stored_sweep_is_done_and_reports_the_same(user, adaprompt, name):
    folder = Path('stored/sweeps', name)

    def units():
        return {path: path.read_bytes() for path in folder.glob('units/*/*')}

    stored = units()
    status = adaprompt('status', folder).out
    assert status.startswith(f'{len(list(folder.glob("units/*")))} done, 0 running, 0 failed, 0 ')
    command(f'report {folder} --out first')
    assert_holds(uses.read_tables('first'), OUTCOMES[f'sweep {name}'])

    rerun = adaprompt('sweep', *shlex.split(uses.SWEEPS[name]), '--work-dir', folder)
    assert rerun.status == 0 and units() == stored, rerun
    assert_holds(uses.read_tables(folder / 'report'), OUTCOMES[f'sweep {name}'])


def test_predict_writes_the_same_outputs(user):
    def outputs(folder):
        report = json.loads(Path(folder, 'report.json').read_text())
        exported = uses.read_export(f'{folder}/classifier.safetensors')
        return [uses.read_lines(f'{folder}/out.jsonl'), report, exported]

    # The changelog's step for a program that names the shipped `adaprompt`.
    predict = uses.PREDICT.replace('--method adaprompt', '--method adaprompt_paper')
    command(f'{predict} {uses.PREDICT_OUTPUTS.format(".")}')
    assert_holds(outputs('.'), outputs('stored/predict'))


def test_every_copied_config_loads(user):
    loaded = [Config.fromfile(path) for path in Path('configs').rglob('[!_]*.py')]
    assert len(loaded) == 78 and all(loaded)


@pytest.mark.slow
def test_every_config_is_accepted_as_a_copy_and_by_its_name(user, adaprompt):
    paths = sorted(Path('configs').glob('[!_]*.py'))
    methods = {str(name): dict(config=str(name)) for p in paths for name in (p, p.stem)}
    Path('all.py').write_text(f'seeds = [0]\nmethods = {methods}\n')
    outcome = adaprompt('sweep', 'all.py', '--dry-run')
    assert len(paths) == 31 and outcome.status == 0, outcome.err


@pytest.mark.slow
@pytest.mark.parametrize('name', ['leaderboard', 'paper', 'plus_ablation', 'plus_demo'])
def test_a_copied_experiment_is_accepted(user, name):
    command(f'sweep configs/experiments/{name}.py --dry-run --seeds 0')


def recorded(kind):
    """Each entry of that kind: what holds it, its name, and what was recorded."""
    entries = ((key.split(), value) for key, value in INTERFACE.items())
    return [
        pytest.param(*name.split(':'), value, id=name)
        for (its_kind, name), value in entries
        if its_kind == kind
    ]


def assert_takes_the_same_calls(now, then):
    assert now['positional'][: len(then['positional'])] == then['positional']
    for name, default in then['defaults'].items():
        assert name in now['defaults']
        assert default in (interface.REQUIRED, now['defaults'][name]), name
    added = {name: now['defaults'][name] for name in now['defaults'].keys() - then['defaults']}
    assert interface.REQUIRED not in added.values()


@pytest.mark.parametrize(('package', 'name', 'then'), recorded('export'))
def test_an_export_stays(package, name, then):
    value = getattr(importlib.import_module(package), name)
    if then:
        assert_takes_the_same_calls(interface.constructor(value), then)


@pytest.mark.parametrize(('registry', 'name', 'then'), recorded('type'))
def test_a_registered_type_keeps_its_options(registry, name, then):
    cls = interface.REGISTRIES[registry].module_dict[name]
    assert_takes_the_same_calls(interface.constructor(cls), then)


@pytest.mark.parametrize(('cls', 'name', 'then'), recorded('member'))
def test_a_documented_member_keeps_its_arguments(cls, name, then):
    member = getattr(getattr(adaprompt_plugin, cls), name)
    assert_takes_the_same_calls(interface.signature(member), then)


@pytest.mark.parametrize(('name', 'then'), recorded('command'))
def test_a_command_keeps_its_flags(name, then):
    now = interface.flags()[name]
    for flag, was in then.items():
        assert (now[flag]['default'], now[flag]['nargs']) == (was['default'], was['nargs']), flag
        if choices := now[flag]['choices']:
            assert was['choices'] and set(was['choices']) <= set(choices), flag
    required = {flag for flag in now if now[flag]['required']}
    assert required <= {flag for flag in then if then[flag]['required']}


def test_the_command_runs_as_a_module(tmp_path):
    line = [sys.executable, '-m', 'adaprompt_cli', '--help']
    assert 'predict' in subprocess.check_output(line, cwd=tmp_path, text=True)
