"""Mistakes in a config, lists as people save them, many classes, and the device."""

import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import trees
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from photos import write_photos
from small import build_method, pictures

from adaprompt_plugin import AdaPromptInferencer, UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.datasets.opening import open_dataset
from adaprompt_plugin.utils.devices import device_notice, exact_float32


@pytest.mark.parametrize(
    ('option', 'told'),
    [
        ('randomness=3', 'randomness is written dict'),
        ('test_evaluator=Accuracy', 'is written dict(type='),
        ('model.optimizer.type=SparseAdam', 'Cannot use the optimizer SparseAdam'),
        ('model.optimizer.type=LBFGS', 'Cannot use the optimizer LBFGS'),
        ('model.optimizer.betas=3', 'Cannot use the optimizer AdamW'),
        ('model.backbone=RN50', 'is written dict(type='),
        ('model=adaprompt', 'model is written dict'),
        ('model.type=3', 'Unknown model type 3'),
        ('model.prompts.templates=3', 'Cannot use model'),
        ('model.stages=[x]', 'is written dict(type='),
        ('data_preprocessor=3', 'data_preprocessor is written dict'),
        ('data_preprocessor.mean=[1,2,3]', 'Cannot use data_preprocessor'),
        ('test_cfg.type=ValLoop', 'ValLoop is no test loop'),
        ('custom_imports=x', 'Cannot use custom_imports'),
        ('custom_imports.imports=nowhere', 'Failed to import nowhere'),
        ('test_dataloader=3', 'test_dataloader'),
        ('runner_type=x', "Unknown runner type 'x'"),
        ('load_from=3', 'load_from is a text'),
        ('log_level=[x]', 'Unknown log_level'),
        ('custom_hooks=3', 'custom_hooks'),
        ('default_hooks.timer=3', 'default_hooks'),
        ('env_cfg.mp_cfg=3', 'env_cfg'),
        ('log_processor=3', 'log_processor'),
        ('test_dataloader.collate_fn=fast', 'test_dataloader'),
        ('test_dataloader.prefetch_factor=4', 'prefetch_factor'),
        ('test_dataloader.dataset.pipeline=3', 'Cannot open the data set'),
    ],
)
def test_a_value_of_the_wrong_kind_gets_one_line(adaprompt, small_run, option, told):
    assert (
        told in adaprompt('test', 'adaprompt_cifar10c', *small_run, '--cfg-options', option).refusal
    )


@pytest.mark.parametrize(
    ('line', 'told'),
    [
        ('data_preprocessor = dict(mean=[1, 2], std=[1, 2])', 'mean needs a value for each'),
        ('default_hooks = dict(visualization=dict(enable=True, interval=0))', 'interval must be'),
        ("test_evaluator = [dict(type='Accuracy', topk=20)]", 'test_evaluator: Top-20'),
    ],
)
def test_a_part_that_fails_once_it_is_used_gets_one_line(adaprompt, small_run, line, told):
    Path('own.py').write_text(f"_base_ = 'adaprompt::zeroshot_cifar10c.py'\n{line}")
    assert told in adaprompt('test', 'own.py', *small_run).refusal


def test_a_file_of_classes_may_have_empty_rows_and_a_loading_option_is_warned_of(tmp_path, warned):
    (tmp_path / 'names.txt').write_text('\ncat \n\ndog\n \n')
    (tmp_path / 'list.txt').write_text('0.png 0')
    cfg = dict(type='CustomDataset', data_root=str(tmp_path), ann_file='list.txt')
    pipeline = [dict(type='LoadImageFromFile', color_type='grayscale')]
    dataset = open_dataset(dict(cfg, classes=f'{tmp_path}/names.txt', pipeline=pipeline))
    assert dataset.CLASSES == ('cat', 'dog')
    assert 'color_type has no effect' in warned[-1]


ROWS = [('cat/my 0.png', 0), ('dog/1.png', 1)]


@pytest.mark.parametrize(
    ('head', 'row', 'tail'),
    [
        ('', '{} {}\n', ' \n'),
        ('\ufeff', '{} {}\r\n', '\r\n'),
        ('', '{}\t{}\n\n', ''),
        ('', '{}   {} \r', ''),
        ('', '{} {}\n# day 2\n', '# end'),
        ('My images, of May 2024\npath,label\n', '"{}",{}\n', ',\n'),
    ],
)
def test_an_annotation_file_is_read_as_people_save_it(tmp_path, head, row, tail):
    text = head + ''.join(row.format(*pair) for pair in ROWS) + tail
    (tmp_path / 'list.txt').write_bytes(text.encode())
    cfg = dict(type='CustomDataset', data_root=str(tmp_path), ann_file='list.txt', classes=CLASSES)
    dataset = open_dataset(dict(type='ConcatDataset', datasets=[cfg]))
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    assert [(i['img_path'], i['gt_label']) for i in infos] == [
        (f'{tmp_path}/{path}', label) for path, label in ROWS
    ]


@pytest.mark.parametrize('text', ['a.png\nb.png 1', 'a.png 0\nb.png dog', 'a.png 0\nthe end'])
def test_a_line_without_a_class_number_is_named(tmp_path, text):
    (tmp_path / 'list.txt').write_text(text)
    cfg = dict(type='CustomDataset', ann_file=str(tmp_path / 'list.txt'), classes=CLASSES)
    with pytest.raises(UserError, match=r'list\.txt has the line'):
        open_dataset(cfg)


def test_a_run_reads_such_a_file(run, tmp_path):
    paths = sorted(
        trees.write_class_folders(tmp_path, CLASSES[:2], 2, suffix='.png').glob('*/*.png')
    )
    Path('list.txt').write_text(
        ''.join(f'{path} {n // 2}\n' for n, path in enumerate(paths)) + ' \n'
    )
    dataset = dict(_delete_=True, type='CustomDataset', ann_file=f'{tmp_path}/list.txt')
    loader = dict(dataset=dict(dataset, classes=CLASSES))
    Path('own.py').write_text(
        f"_base_ = 'adaprompt::zeroshot_cifar10c.py'\ntest_dataloader = {loader}"
    )
    assert run('own.py')['images'] == 4


def test_tdas_memory_grows_with_the_classes_and_not_with_their_square(tiny_clip):
    def state_bytes(classes):
        model = build_method('tda', backbone, [f'c{number}' for number in range(classes)])
        model.step(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)))
        return sum(b.nbytes for cache in (model.positive, model.negative) for b in cache.buffers())

    backbone = OpenCLIP(tiny_clip)
    assert state_bytes(400) == 4 * state_bytes(100)


def test_cliptta_replays_and_remembers_no_more_than_its_bounds(fitted_clip, monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.methods.rivals.cliptta.MOST_REMEMBERED', 12)
    model, sizes = build_method('cliptta', fitted_clip, CLASSES, replay=3, steps=1), []
    model.backbone.register_forward_hook(lambda _, pixels, __: sizes.append(len(pixels[0])))
    model.step(torch.from_numpy(pictures(np.arange(30) % 10)).permute(0, 3, 1, 2))
    assert sizes == [30, 3, 30] and sum(map(len, model.memory)) == 12


def test_a_loaded_state_is_advised_by_its_own_schedule(adaprompt, fitted_clip):
    model = build_method('adaprompt_plus', fitted_clip, CLASSES)
    features = torch.randn(84, 32, generator=torch.Generator().manual_seed(0))
    model.step(features[:64])
    model.save_state('state.pth')
    model.load_state('state.pth')
    model.step(features[64:])
    assert model.updates == 0 and 'at least 64' in model.idle_advice()


def test_every_run_names_its_device(run, adaprompt, fitted_clip):
    write_photos('photos')
    flags = ['--class-folders', '--backbone', fitted_clip, '--out', 'p.csv', '--device', 'cpu']
    assert 'Device: ' in run('zeroshot_cifar10c', '--limit', 1)['out']
    assert 'No GPU is used, since' in adaprompt('predict', 'photos', *flags, '--workers', 1).out


def test_the_notice_says_why_a_gpu_was_passed_over(monkeypatch):
    def too_old():
        raise RuntimeError(
            'The NVIDIA driver on your system is too old (found 11040). Please update'
        )

    cpu = torch.device('cpu')
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    assert 'the CPU was asked for' in device_notice(cpu)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    assert 'CUDA_VISIBLE_DEVICES' in device_notice(cpu)
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES')
    monkeypatch.setattr(torch.backends.cuda, 'is_built', lambda: False)
    assert 'built without CUDA' in device_notice(cpu)
    monkeypatch.setattr(torch.backends.cuda, 'is_built', lambda: True)
    monkeypatch.setattr(torch.cuda, 'init', too_old)
    assert device_notice(cpu).endswith('is too old (found 11040).')
    monkeypatch.setattr('multiprocessing.parent_process', object)
    assert device_notice(cpu).endswith('since torch finds none.')


def test_float32_on_a_gpu_is_not_tf32_and_the_callers_choice_comes_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', True)
    with exact_float32(torch.device('cuda')):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_a_daemonic_process_starts_no_workers(fitted_clip):
    inferencer = AdaPromptInferencer(
        'zeroshot', None, 'cpu', CLASSES, backbone=fitted_clip, workers=2
    )
    context = multiprocessing.get_context('fork')
    task = context.Process(target=inferencer, args=(list(pictures([0, 1])),), daemon=True)
    task.start()
    task.join(120)
    assert task.exitcode == 0


def test_a_launcher_in_the_config_is_warned_of(run, warned):
    out = run('zeroshot_cifar10c', '--cfg-options', 'launcher=slurm')['out']
    assert "launcher 'slurm' has no effect" in ' '.join([out, *warned])


def test_deterministic_algorithms_are_used_when_asked_for(run, monkeypatch):
    monkeypatch.setattr(os, 'environ', dict(os.environ))
    monkeypatch.setattr(torch.backends.cudnn, 'deterministic', False)
    try:
        run('adaprompt_cifar10c', '--cfg-options', 'randomness.deterministic=True')
        assert torch.are_deterministic_algorithms_enabled()
        assert 'CUBLAS_WORKSPACE_CONFIG' in os.environ
    finally:
        torch.use_deterministic_algorithms(False)
