"""What commit d2ccf5f stored opens whole: taught state, labels, sorted trees, runs and sweeps."""

import inspect
import json
import os
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from browser import opened
from photos import contents, read_rows
from released import second_uses, uses, world
from released.second_uses import CLASSES, LABEL
from released.uses import assert_holds, command, read_lines, read_run

from adaprompt_plugin import AdaPromptInferencer, Method, load_results
from adaprompt_plugin.utils.files import digest, write_checked_json


@pytest.fixture(scope='module')
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp('second')
    world.write_inputs(folder / 'inputs')
    for name in 'files', 'second':
        with tarfile.open(world.HERE / f'{name}.tar.xz') as archive:
            archive.extractall(folder / 'files', filter='tar')  # A tree's links are absolute.
    return folder


@pytest.fixture
def then(unpacked, tmp_path, offline_hub):
    """The user's folder becomes the current one. This gives what the release predicted."""
    shutil.copytree(unpacked / 'files', tmp_path, symlinks=True, dirs_exist_ok=True)
    with world.working_in(tmp_path, unpacked / 'inputs'):
        second_uses.write_album()
        for name, text in second_uses.OWN_CONFIGS.items():
            Path(name).write_text(second_uses.unrestrained(text))
        yield json.loads(Path('second/outcomes.json').read_text())


def answered(rows):
    return {row['path']: row['label'] for row in rows if row['confidence'] == 1} or pytest.fail()


def test_its_labels_teach_and_its_sample_goes_on(then, adaprompt):
    flags = f'{CLASSES} --teach second/labels.csv --report report.json --review review.html'
    outcome = adaprompt(*shlex.split(f'{LABEL} {flags} --out out.jsonl'))
    assert outcome.status == 0 and 'other files' not in outcome.out
    # Teaching has changed since, so only what the user said is the same.
    assert_holds(answered(read_lines('out.jsonl')), answered(then['taught']))
    report = json.loads(Path('report.json').read_text())
    assert report['taught'] == then['report']['taught'] > 0
    assert report['sample']['images'] == then['report']['sample']['images'] > 0
    with opened('review.html') as page:
        with page.expect_download() as download:
            page.click('#save')
        download.value.save_as('labels.csv')
    assert_holds(read_rows('labels.csv'), read_rows('second/labels.csv'))


@pytest.mark.parametrize('name', ['taught', 'numbered'])
@pytest.mark.parametrize('how', [LABEL, 'predict album'])
def test_its_state_keeps_its_labels_and_images_also_after_saving_again(then, name, how):
    state = f'second/{name}.pth'
    old = torch.load(state, weights_only=True)['state']['stages']
    for _ in range(2):
        command(f'{how} --load-state {state} --save-state {state} --out out.jsonl')
        new = torch.load(state, weights_only=True)['state']['stages']
        assert {'Restraint', 'Doubt'} <= new['stages'].keys()
        assert torch.cdist(old['features'], new['features']).amin(dim=1).max() < 0.01
        for key in 'features', 'labels':
            assert torch.equal(*(part['stages']['TaughtLabels'][key] for part in (old, new)))
        if name == 'taught':
            assert_holds(answered(read_lines('out.jsonl')), answered(then['from taught']))


def test_its_state_classifies_as_it_was_stored_until_the_next_fit(then):
    state = torch.load('second/taught.pth', weights_only=True)['state']
    features, stages = state['stages']['features'], state['stages']['stages']
    logits = features @ state['remembered']['text'].T
    for stage in stages.values():
        weight = stage.get('weight', torch.zeros(2, features.shape[1]))
        logits = stage.get('scale', 1) * logits + features @ weight.T + stage.get('bias', 0)
    untaught = torch.cdist(features, stages['TaughtLabels']['features']).amin(dim=1) > 0.01
    predicted = AdaPromptInferencer(state='second/taught.pth').model.predict(features[untaught])
    torch.testing.assert_close(predicted.exp(), logits[untaught].softmax(dim=-1), atol=1e-4, rtol=0)


def test_a_runs_state_of_auto_opens_with_todays_config(then):
    config, flags = second_uses.RUNS['auto'].split(' ', 1)
    command(f'test {config} second/runs/auto/adapted.pth --work-dir again {flags}')
    assert read_run('again')['images'] == read_run('second/runs/auto')['images']


def test_its_taught_state_is_replaced_only_by_one_with_its_labels(then):
    saving = f'{LABEL} {CLASSES} --out out.csv --save-state second/taught.pth'
    command(saving, status=1)
    command(f'{saving} --teach second/labels.csv')


@pytest.mark.parametrize('tree', ['second/links', 'second/copies'])
def test_its_sorted_trees_are_taken_over_and_lose_nothing(then, tree):
    dates = json.loads(Path(tree, '.adaprompt-tree.json').read_text())['files']
    for name, (_, date) in dates.items():  # An archive rounds them.
        os.utime(Path(tree, name), ns=(date, date), follow_symlinks=False)
    before = contents('album')
    os.remove('album/00.bmp')
    command(f'{LABEL} --classes fox dog --out out.csv --sort-into {tree}')
    assert contents(tree) == (before if 'copies' in tree else contents('album'))
    assert all(Path(tree, r['label'], Path(r['path']).name).exists() for r in read_rows('out.csv'))


@pytest.mark.parametrize('name', second_uses.RUNS)
def test_each_methods_state_goes_on_to_the_same_predictions(then, name):
    assert_holds(second_uses.go_on_from(name), then[f'from {name}'])


@pytest.mark.parametrize('name', second_uses.STOPPED)
def test_a_stopped_run_goes_on_from_its_snapshots(then, name):
    folder = f'second/stopped/{name}'
    command(f'test {second_uses.RUNS[name]} {uses.noting_batches()} --resume --work-dir {folder}')
    assert uses.images_played() == world.ROWS - 16 * (second_uses.STOPPED[name] - 8)
    assert_holds(read_run(folder), read_run(f'second/runs/{name}'))


@pytest.mark.parametrize('name', second_uses.SWEEPS)
def test_a_finished_sweep_runs_no_stream_again_and_reports_the_same(then, adaprompt, name):
    folder = Path('second/sweeps', name)

    def results():
        return sorted(path.read_bytes() for path in folder.glob('units/*/results.json'))

    stored = results()
    assert adaprompt('status', folder).out.startswith(
        f'{len(stored)} done, 0 running, 0 failed, 0 '
    )
    for _ in range(2):
        rerun = adaprompt('sweep', *shlex.split(second_uses.SWEEPS[name]), '--work-dir', folder)
        assert rerun.status == 0 and results() == stored, rerun
        assert_holds(uses.read_tables(folder / 'report'), then[f'sweep {name}'])


def sweep_again(adaprompt, name, *flags):
    """Returns the command's output, and how many streams it had to do."""
    arguments = *shlex.split(second_uses.SWEEPS[name]), '--work-dir', f'second/sweeps/{name}'
    outcome = adaprompt('sweep', *arguments, *flags)
    assert outcome.status == 0, outcome
    total = next(line for line in outcome.out.splitlines() if line.startswith('in all'))
    return outcome.out, int(total.split()[-2])


def test_its_results_count_as_made_by_the_code_that_first_finds_them(then, adaprompt):
    out, to_do = sweep_again(adaprompt, 'grid')
    assert to_do == 0 and '--rerun' in out
    assert '--rerun' not in sweep_again(adaprompt, 'grid')[0]

    code = Path('my_methods.py').read_text()
    Path('my_methods.py').write_text(code.replace('self.updates += 1', 'self.updates += 2'))
    out, to_do = sweep_again(adaprompt, 'grid', '--dry-run')
    assert to_do == 6 and 'The code of Ours has changed' in out
    Path('my_methods.py').write_text(code)
    assert sweep_again(adaprompt, 'grid', '--dry-run')[1] == 0


def test_of_several_versions_of_the_code_only_the_last_run_is_taken_over(then, adaprompt):
    folder = Path('second/sweeps/grid')
    manifest = json.loads((folder / 'sweep.json').read_text())
    text, edited = json.dumps(manifest['parts']), set()
    for claim in list(folder.glob('units/*/code.json')):  # As if edited and run again, back then.
        edited.add(key := digest([claim.parent.name, 'edited']))
        copy = shutil.copytree(claim.parent, folder / 'units' / key)
        write_checked_json(copy / 'code.json', dict(format=1, code='edited'))
        text = text.replace(claim.parent.name, key)
    write_checked_json(folder / 'sweep.json', dict(format=2, parts=json.loads(text)))

    assert sweep_again(adaprompt, 'grid')[1] == 0
    (part,) = json.loads((folder / 'sweep.json').read_text())['parts'].values()
    assert len(edited) == 6 and edited <= part['units'].keys()
    with open('my_methods.py', 'a') as file:
        file.write('EDITED = True')
    assert sweep_again(adaprompt, 'grid', '--dry-run')[1] == 6


def gain_an_option(monkeypatch):
    """As a later release might, give every method the option `added`, which state records."""
    init, signature = Method.__init__, inspect.signature(Method.__init__)

    def with_option(self, *args, added=0.5, **kwargs):
        init(self, *args, **kwargs)
        self.added, self.saved_options = added, (*self.saved_options, 'added')

    option = inspect.Parameter('added', inspect.Parameter.KEYWORD_ONLY, default=0.5)
    with_option.__signature__ = signature.replace(
        parameters=[*signature.parameters.values(), option]
    )
    monkeypatch.setattr(Method, '__init__', with_option)


@pytest.mark.parametrize('indexed', [False, True])
def test_a_new_option_repeats_no_sweep_unless_it_is_set(then, adaprompt, monkeypatch, indexed):
    if indexed:
        sweep_again(adaprompt, 'every_method')
    gain_an_option(monkeypatch)
    for value, to_do in (None, 0), (0.5, 0), (0.7, len(second_uses.METHODS) + 3):
        flags = ['--cfg-options', f'model.added={value}'] if value else []
        assert sweep_again(adaprompt, 'every_method', '--dry-run', *flags)[1] == to_do


def test_a_new_option_refuses_no_snapshot_or_state_unless_it_is_set(then, adaprompt, monkeypatch):
    gain_an_option(monkeypatch)
    other = '--cfg-options model.added=0.7'
    resume = f'test {second_uses.RUNS["auto"]} --resume --work-dir second/stopped/auto'
    assert 'method.added=0.5, not 0.7' in adaprompt(*shlex.split(f'{resume} {other}')).err
    command(resume)
    assert_holds(read_run('second/stopped/auto'), read_run('second/runs/auto'))

    assert_holds(second_uses.go_on_from('tda'), then['from tda'])
    load = f'test tda_cifar10c second/runs/tda/adapted.pth {uses.FOG} {other}'
    assert "other options: {'added': 0.5}" in adaprompt(*shlex.split(load)).err
    assert set(load_results('second/runs')['model.added']) == {0.5}


def forms_in(folder):
    results = load_results(folder)
    return set(results[results.method == 'adaprompt']['model.buffer.type'])


def test_its_sweep_keeps_its_form_of_adaprompt_in_new_streams_too(then, adaprompt, tiny_clip):
    flags = '--methods', 'adaprompt', '--backbone', tiny_clip
    for seeds in [0], [0, 1]:
        out, to_do = sweep_again(adaprompt, 'every_method', *flags, '--seeds', *seeds)
        assert to_do == 1 and 'AdaPrompt keeps the ConfidenceBuffer' in out
        assert forms_in('second/sweeps/every_method') == {'ConfidenceBuffer'}
    command(f'sweep {second_uses.SWEEPS["every_method"]} {shlex.join(flags)} --work-dir new')
    assert forms_in('new') == {'GrowingBuffer'}
