"""The shipped configs, and our parts under mmengine's and mmpretrain's own tools."""

import ast
import copy
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import mmpretrain
import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from processes import succeeded
from small import EAGER, read_results, shipped_methods

from adaprompt_plugin.apis.testing import run_test
from adaprompt_plugin.backbones.loading.weights import Weights
from adaprompt_plugin.config.checks import check_config
from adaprompt_plugin.config.loading import load_config, read_config, shipped
from adaprompt_plugin.engine import AdaptationHook
from adaprompt_plugin.registry import DATASETS, MODELS, build

pytest_plugins = ['processes']

STOCK_TOOLS = Path(mmpretrain.__file__).parent / '.mim/tools'


@pytest.fixture
def cfg(fitted_clip, data_root, tmp_path):
    buffer = {'model.buffer.capacity': 8, 'model.buffer.threshold': 0.2}
    return load_config(
        'adaprompt_cifar10c',
        backbone=fitted_clip,
        data_root=str(data_root),
        corruptions=['fog'],
        batch_size=20,
        overrides=dict(buffer, work_dir=str(tmp_path / 'work')),
    )


@pytest.mark.parametrize('name', shipped())
def test_a_shipped_config_resolves_and_brings_its_imports(name):
    cfg = read_config(name)
    check_config(cfg)
    assert cfg.custom_imports.imports == ['adaprompt_plugin'] and cfg.default_scope == 'mmpretrain'
    if name != 'demo':
        method = max((m for m in shipped_methods() if name.startswith(f'{m}_')), key=len)
        dataset = read_config(name.removeprefix(f'{method}_'), '_base_/datasets').test_dataloader
        assert cfg.model.type == read_config(method, '_base_/methods').model.type
        assert cfg.test_dataloader.dataset == dataset.dataset
        assert cfg.model.backbone == dict(
            type='OpenCLIP', name='ViT-B-16-quickgelu', pretrained='openai'
        )


def test_every_method_has_a_cifar_config_and_adaprompt_one_for_every_data_set():
    datasets = shipped('_base_/datasets').keys() - {'digits'}
    expected = [f'{m}_cifar10c' for m in shipped_methods()] + [f'adaprompt_{d}' for d in datasets]
    assert set(expected) <= shipped().keys()


@pytest.mark.parametrize('name', shipped('_base_/backbones'))
def test_a_backbone_base_names_its_makers_weights_with_their_activation(name):
    backbone = read_config(name, '_base_/backbones').backbone
    tag = 'webli' if name.startswith('siglip') else 'openai'
    assert Weights.find(backbone.name, backbone.pretrained) == Weights(backbone.name, tag)


def test_no_config_has_an_import_that_would_make_it_lazy():
    for path in shipped()['demo'].parent.rglob('*.py'):
        nodes = ast.walk(ast.parse(path.read_text()))
        assert not any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes), path


def test_a_config_of_classes_runs_as_one_of_names_and_both_survive_a_dump(cfg, tmp_path):
    cfg.dump(tmp_path / 'names.py')
    text = (tmp_path / 'names.py').read_text()
    for name in (
        'AdaPrompt',
        'OpenCLIP',
        'PromptEnsemble',
        'ConfidenceBuffer',
        'AdamW',
        'CIFAR10C',
    ):
        text = text.replace(f"type='{name}'", f'type={name}')
    (tmp_path / 'classes.py').write_text(f"""
from torch.optim import AdamW
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.buffers import ConfidenceBuffer
from adaprompt_plugin.datasets import CIFAR10C
from adaprompt_plugin.methods import AdaPrompt
from adaprompt_plugin.prompts.ensemble import PromptEnsemble
{text}""")
    load_config(tmp_path / 'classes.py').dump(tmp_path / 'dumped.py')
    outcomes = []
    for name in ('names', 'classes', 'dumped'):
        run_test(
            load_config(tmp_path / f'{name}.py', overrides=dict(work_dir=str(tmp_path / name)))
        )
        results = read_results(tmp_path / name)
        outcomes.append((results['settings'], results['predictions']['confidence'].tolist()))
    assert outcomes[0] == outcomes[1] == outcomes[2]


@pytest.mark.parametrize(
    ('scope', 'builder'),
    # Under a foreign scope, mmengine's `MODELS.build` looks in that scope's registry.
    [(None, MODELS.build), ('mmpretrain', MODELS.build), ('mmengine', partial(build, MODELS))],
)
def test_a_model_builds_without_a_runner_or_a_warning(cfg, recwarn, warned, scope, builder):
    DefaultScope._instance_dict.clear()
    with DefaultScope.overwrite_default_scope(scope):
        model = builder(cfg.model)
        model.set_classes(['cat', 'dog'])
    assert model.step(torch.ones(3, 32)).shape == (3, 2)
    assert not recwarn.list and not warned


def test_the_stock_runner_changes_the_prompts_and_nothing_else_and_starts_afresh(cfg):
    runner = Runner.from_cfg(cfg)
    before = copy.deepcopy(runner.model.state_dict())
    metrics = runner.test()
    after = copy.deepcopy(runner.model.state_dict())
    assert [key for key in before if not torch.equal(before[key], after[key])] == [
        'prompts.context'
    ]
    assert runner.model.updates == 2
    with torch.inference_mode():
        assert runner.test() == metrics
    assert torch.equal(runner.model.prompts.context, after['prompts.context'])


@pytest.fixture
def stock(start):
    """Runs a script of mmpretrain's. Only in a new process must the config import the plugin."""

    def run(tool, *arguments, new_process=False):
        launch = partial(start.program, sys.executable) if new_process else start.script
        succeeded(launch(STOCK_TOOLS / tool, *arguments, MPLBACKEND='agg'))

    return run


@pytest.mark.slow
def test_mmpretrains_own_test_and_confusion_matrix_scripts(
    run, stock, fitted_clip, data_root, tmp_path
):
    ours = run('adaprompt_cifar10c', '--corruptions', 'fog', 'snow', '--no-store', *EAGER)
    config = shipped()['adaprompt_cifar10c']
    options = [
        *EAGER,
        f'model.backbone.name={fitted_clip}',
        f'test_dataloader.dataset.data_root={data_root}',
        'test_dataloader.dataset.corruptions=[fog,snow]',
        'test_dataloader.batch_size=8',
    ]
    flags = ['--work-dir', 'stock', '--out', 'p.pkl', '--show-dir', 'shown', '--interval', 40]
    stock('test.py', config, 'none', *flags, *options, new_process=True)
    theirs = read_results(tmp_path / 'stock')
    assert np.array_equal(theirs['predictions']['confidence'], ours['predictions']['confidence'])
    assert len(list((tmp_path / 'shown').iterdir())) == 2

    expected = np.zeros((10, 10))
    np.add.at(expected, (ours['predictions']['label'], ours['predictions']['predicted']), 1)
    tool, flags = 'analysis_tools/confusion_matrix.py', ['--out', 'c.pkl', '--show-path', 'c.png']
    stock(tool, config, 'p.pkl', *flags, *options)
    assert pickle.loads((tmp_path / 'c.pkl').read_bytes()).tolist() == expected.tolist()
    assert (tmp_path / 'c.png').stat().st_size

    stock(tool, config, 'stock/adapted.pth', '--out', 'd.pkl', *options)
    assert pickle.loads((tmp_path / 'd.pkl').read_bytes()).sum(dim=1).tolist() == [8] * 10


@pytest.mark.slow
def test_mmpretrains_own_scripts_that_draw(
    run, stock, fitted_clip, data_root, tmp_path, monkeypatch
):
    run('zeroshot_cifar10c', '--out', 'p.pkl')
    config = shipped()['zeroshot_cifar10c']
    options = [
        '--cfg-options',
        f'model.backbone.name={fitted_clip}',
        f'test_dataloader.dataset.data_root={data_root}',
        'test_dataloader.dataset.corruptions=[fog]',
    ]
    flags = ['--out-dir', 'best', '--topk', 2, '--rescale-factor', 8]
    stock('analysis_tools/analyze_results.py', config, 'p.pkl', *flags, *options)
    assert len(list(tmp_path.glob('best/success/*.png'))) == 2

    flags = ['-p', 'test', '-m', 'original', '-c', 'RGB', '-n', 3, '-o', 'browsed', '--not-show']
    stock('visualization/browse_dataset.py', config, *flags, '-r', 8, *options)
    assert len(list(tmp_path.glob('browsed/*.jpg'))) == 3

    # The script passes `n_iter`, which scikit-learn 1.7 no longer takes.
    old_tsne = 'import sklearn.manifold as m\nT = m.TSNE\n'
    old_tsne += 'm.TSNE = lambda n_iter, **options: T(max_iter=n_iter, **options)'
    (tmp_path / 'sitecustomize.py').write_text(old_tsne)
    monkeypatch.setenv('PYTHONPATH', str(tmp_path), prepend=os.pathsep)
    flags = ['--work-dir', 'tsne', '--perplexity', 5, '--max-num-samples', 2]
    stock('visualization/vis_tsne.py', config, *flags, *options, new_process=True)
    (features,) = tmp_path.glob('tsne/*/feat_0.npy')
    assert np.load(features).shape == (20, 32) and features.with_suffix('.png').is_file()


def test_a_runner_of_built_objects_needs_only_the_hook(cfg, tmp_path):
    runner = Runner(
        MODELS.build(cfg.model),
        str(tmp_path / 'built'),
        test_dataloader=torch.utils.data.DataLoader(
            DATASETS.build(cfg.test_dataloader.dataset), 20
        ),
        test_cfg={},
        test_evaluator=[],
        default_hooks=dict(adaptation=AdaptationHook()),
        default_scope='mmpretrain',
    )
    metrics, results = runner.test(), read_results(tmp_path / 'built')
    assert (results['accuracy'], results['updates']) == (metrics['accuracy'], 2)
    assert results['settings']['dataset'] == dict(type='CIFAR10C')
