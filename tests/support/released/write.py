"""Writes this folder's record. Run it with the Python of a checkout of 7e74a9e, and no other:

    OMP_NUM_THREADS=1 <that checkout>/.venv/bin/python tests/support/released/write.py

Stored files are kept as that commit wrote them, but for one edit: a sweep's units name their work
directory in full, and the scratch folder is cut from that. `weights.npz` is made only if missing.
"""

import importlib
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES

import adaprompt_plugin

sys.path.insert(0, str(Path(__file__).parents[1]))
from released import interface, uses, world

CHECKOUT = Path(adaprompt_plugin.__file__).parents[1]
# Where the docs tell the reader to save an example.
SAVED_AS = dict(
    extending_1='my_methods',
    extending_2='my_config',
    datasets_1='my_data',
    experiments_1='my_experiment',
)
MEMBERS = dict(
    AdaPromptInferencer='__call__ reset save load export list_models',
    Method='set_classes step predict reset save_state load_state start adapt classify '
    'adapt_and_classify classify_untouched similarity unfreeze build_optimizer descend',
    Buffer='offer add contents reset state_dict load_state_dict',
)
LOGS = re.compile(r'\d{8}_\d{6}.*|.*\.(log|lock|py)|report')

world.shrink_backbone(pytest.MonkeyPatch())  # Here, since a sweep's workers import this file.


def git(*arguments):
    return subprocess.check_output(['git', '-C', CHECKOUT, *arguments], text=True)


def write_weights():
    """Random towers, with both projections fitted to tell the classes of `world.pictures`."""
    torch.manual_seed(0)
    clip = open_clip.CLIP(**world.ARCHITECTURE).requires_grad_(False).eval()
    clip.token_embedding.weight.copy_(torch.from_numpy(world.token_table()))
    pixels = torch.from_numpy(world.pictures(np.arange(400) % 10, seed=99)) / 255
    mean, std = map(torch.tensor, (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD))
    starts = ['a photo of a', 'an image of a', 'a colorful image of a', 'a noisy picture of a']
    texts = [f'{start} {word}.' for start in starts for word in CIFAR10_CATEGORIES]
    tokens = open_clip.tokenize(texts + [text.removesuffix('.') for text in texts[:10]])
    for projection, encode, inputs, penalty in (
        (clip.visual.proj, clip.encode_image, ((pixels - mean) / std).permute(0, 3, 1, 2), 10),
        (clip.text_projection, clip.encode_text, tokens, 0.1),
    ):
        projection.copy_(torch.eye(32))
        x = encode(inputs)
        targets = torch.eye(32)[torch.arange(len(x)) % 10]
        projection.copy_(torch.linalg.solve(x.T @ x + penalty * torch.eye(32), x.T @ targets))
    clip.logit_scale.fill_(3.5)  # Sure enough for the default buffer to fill early.
    weights = {key: value.half().numpy() for key, value in clip.state_dict().items()}
    del weights['token_embedding.weight']
    np.savez_compressed(world.HERE / 'weights.npz', **weights)


def copy_configs_and_examples(files):
    for name in git('ls-files', 'configs').split():
        (files / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, files / name)
    (files / 'examples').mkdir()
    for page in CHECKOUT.glob('docs/*.md'):
        blocks = re.findall(r'```python\n(.*?)```', page.read_text('utf-8'), re.DOTALL)
        for number, code in enumerate(blocks, 1):
            name = f'{page.stem}_{number}'
            (files / f'{SAVED_AS.get(name, f"examples/{name}")}.py').write_text(code)
    for name, code in uses.OWN_CONFIGS.items():
        (files / name).write_text(code)


def store_files(session):
    for name, arguments in uses.RUNS.items():
        with session() as keep:
            uses.command(f'test {arguments} --work-dir stored/runs/{name}')
            keep(f'stored/runs/{name}')
            if name == 'adaprompt':
                shutil.copytree('cache/features', 'stored/features')
                keep('stored/features')
    for name, batches in uses.STOPPED.items():
        with session() as keep:
            stop = uses.noting_batches(stop_at=batches)
            uses.command(f'test {uses.RUNS[name]} {stop} --work-dir stored/stopped/{name}', 143)
            keep(f'stored/stopped/{name}')
    with session() as keep:
        Path('stored/predict').mkdir()
        uses.command(f'{uses.PREDICT} {uses.PREDICT_OUTPUTS.format("stored/predict")}')
        keep('stored/predict')
    tables = {}
    with session() as keep:
        for name, arguments in uses.SWEEPS.items():
            uses.command(f'sweep {arguments} --work-dir stored/sweeps/{name}')
            tables[f'sweep {name}'] = uses.read_tables(f'stored/sweeps/{name}/report')
        for path in Path('stored/sweeps').rglob('results.json'):
            path.write_text(path.read_text().replace(f'{Path.cwd()}/', ''))
        keep('stored/sweeps')
    return tables


def use_files(session):
    outcomes = {}
    for name in uses.LEARNING:
        with session():
            outcomes[f'from {name}'] = again = uses.go_on_from(name)
            first = uses.read_run(f'stored/runs/{name}')['predictions']
            change = np.abs(np.subtract(again['confidence'], first['confidence'])).max()
            assert change > 5 * uses.TOLERANCE, f'A test could not tell if {name} lost its state.'
    for name, program in uses.PROGRAMS.items():
        with session():
            outcomes[name] = program()
    return outcomes


def describe_interface():
    found = pkgutil.iter_modules(adaprompt_plugin.__path__, 'adaprompt_plugin.')
    packages = ['adaprompt_plugin', *(module.name for module in found if module.ispkg)]
    described = {}
    for package in map(importlib.import_module, packages):
        for name in getattr(package, '__all__', ()):
            value = getattr(package, name)
            ours = isinstance(value, type) and not issubclass(value, Exception)
            signature = interface.constructor(value) if ours else None
            described[f'export {package.__name__}:{name}'] = signature
    for cls, members in MEMBERS.items():
        for member in members.split():
            function = getattr(getattr(adaprompt_plugin, cls), member)
            described[f'member {cls}:{member}'] = interface.signature(function)
    for kind, registry in interface.REGISTRIES.items():
        for name, cls in registry.module_dict.items():
            if cls.__module__.startswith('adaprompt_plugin.'):
                described[f'type {kind}:{name}'] = interface.constructor(cls)
    return described | {f'command {name}': own for name, own in interface.flags().items()}


def write_json(name, entries):
    """An entry a line, with six decimals."""
    entries = json.loads(json.dumps(entries), parse_float=lambda text: round(float(text), 6))
    lines = [f'{json.dumps(key)}: {json.dumps(value)}' for key, value in entries.items()]
    (world.HERE / name).write_text('{\n' + ',\n'.join(lines) + '\n}\n')


def write_archive(files, scratch):
    with tarfile.open(world.HERE / 'files.tar.xz', 'w:xz') as archive:
        for path in sorted(path for path in files.rglob('*') if path.is_file()):
            content = path.read_bytes()
            assert not any(bytes(place) in content for place in (scratch, CHECKOUT)), path
            entry = tarfile.TarInfo(str(path.relative_to(files)))
            entry.size = len(content)
            with path.open('rb') as file:
                archive.addfile(entry, file)


def write_all(scratch):
    inputs, files = scratch / 'inputs', scratch / 'files'
    world.write_inputs(inputs)
    copy_configs_and_examples(files)
    (files / 'stored').mkdir()

    def keep(folder):
        shutil.copytree(
            folder, files / folder, ignore=lambda _, all: [*filter(LOGS.fullmatch, all)]
        )

    @contextmanager
    def session():
        folder = shutil.copytree(files, tempfile.mkdtemp(dir=scratch), dirs_exist_ok=True)
        with world.working_in(Path(folder), inputs):
            yield keep

    write_json('interface.json', describe_interface())
    write_json('outcomes.json', store_files(session) | use_files(session))
    write_archive(files, scratch)


if __name__ == '__main__':
    if not git('rev-parse', 'HEAD').startswith('7e74a9e') or git('diff', 'HEAD'):
        sys.exit(f'{CHECKOUT} is not the released commit 7e74a9e. Use the Python of one that is.')
    if not (world.HERE / 'weights.npz').exists():
        write_weights()
    with tempfile.TemporaryDirectory() as scratch:
        write_all(Path(scratch).resolve())
