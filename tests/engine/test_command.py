"""`adaprompt test`: what it prints, what it writes, and what it refuses."""

import json
import pickle
import re
import shutil

import numpy as np
import open_clip
import pytest
import torch
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES
from PIL import Image
from small import DIM, EAGER, TEXT, VISION, build_method, read_results, shipped_methods

from adaprompt_plugin.backbones.loading.weights import Weights
from adaprompt_plugin.config.loading import shipped

CONFIG = 'adaprompt_cifar10c'


def test_a_run_prints_progress_and_a_table_and_records_how_to_repeat_it(run, fitted_clip, tmp_path):
    flags = ['--corruptions', 'snow', 'fog', '--severity', 2, '--limit', 30, '--seed', 3]
    results = run(CONFIG, *flags, *EAGER)
    out, settings, columns = results['out'], results['settings'], results['predictions']

    assert re.search(r'60/60 images, [\d,.]+ images/s \(data time \d+%\), 0:00:00 left', out)
    assert 'WARNING' not in out
    for index, (name, scores) in enumerate(results['domains'].items()):
        own = columns['domain'] == index
        right = [
            100 * np.mean((columns[k] == columns['label'])[own]) for k in ('before', 'predicted')
        ]
        assert [scores['accuracy_before'], scores['accuracy']] == pytest.approx(right)
        assert re.search(rf'\n{name} +{right[0]:.2f} +{right[1]:.2f} .* 30 +4\n', out)
    assert columns['domains'].tolist() == list(results['domains']) == ['snow', 'fog']
    assert results['format'] == columns['format'] == 1 and 'top-1 accuracy' in results['metric']
    assert results['accuracy'] == np.mean([d['accuracy'] for d in results['domains'].values()])

    assert [settings[key] for key in ('order', 'seed', 'batch_size')] == ['shuffled', 3, 8]
    assert (settings['dataset']['severity'], settings['protocol']['limit']) == (2, 30)
    assert settings['method']['buffer']['capacity'] == 8 and settings['method']['loss'] == 'nll'
    assert settings['backbone']['name'] == fitted_clip
    assert settings['classes'] == list(CIFAR10_CATEGORIES)
    assert results['versions']['open_clip_torch'] == open_clip.__version__
    assert {'adaprompt', 'python', 'torch', 'mmengine', 'mmpretrain'} <= results['versions'].keys()

    (tmp_path / 'again.py').write_text(results['config'])
    again = run('again.py', '--no-store')
    assert again['settings'] == settings
    assert np.array_equal(again['predictions']['confidence'], columns['confidence'])


def test_zero_shot_in_file_order_gives_open_clips_own_predictions(run, fitted_clip, data_root):
    results = run(
        'zeroshot_cifar10c', '--limit', 20, '--cfg-options', 'test_dataloader.sampler.shuffle=False'
    )
    clip, _, preprocess = open_clip.create_model_and_transforms(fitted_clip)
    images = map(Image.fromarray, np.load(data_root / 'CIFAR-10-C/fog.npy')[160:180])
    texts = open_clip.tokenize([f'a photo of a {name}.' for name in CIFAR10_CATEGORIES])
    logits, _ = clip.get_logits(torch.stack(list(map(preprocess, images))), texts)
    confidence, predicted = logits.detach().softmax(dim=-1).max(dim=-1)
    assert results['predictions']['predicted'].tolist() == predicted.tolist()
    np.testing.assert_allclose(results['predictions']['confidence'], confidence, atol=2e-3)
    assert results['settings']['order'] == 'file' and 'WARNING' not in results['out']


@pytest.mark.slow
@pytest.mark.parametrize('method', shipped_methods())
def test_every_method_runs_from_its_config_with_and_without_amp(
    run, fitted_clip, data_root, method
):
    exact, amp = (run(f'{method}_cifar10c', '--limit', 4, *flag) for flag in ([], ['--amp']))
    assert exact['images'] == amp['images'] == 4
    pixels = np.load(data_root / 'CIFAR-10-C/fog.npy')[160 + exact['predictions']['row']]
    model = build_method(method, fitted_clip, CIFAR10_CATEGORIES)
    samples = model.test_step(dict(inputs=torch.from_numpy(pixels).movedim(-1, 1)), adapt=False)
    assert exact['predictions']['before'].tolist() == [int(s.pred_label_before) for s in samples]
    assert exact['settings']['precision'] == 'float32'
    assert (amp['settings']['precision'] == 'float32') == ('runs in float32' in amp['out'])


def test_it_warns_of_a_buffer_that_never_filled_and_of_chance_and_tells_weights_apart(
    run, tiny_clip
):
    fitted = run(CONFIG)
    assert 'On fog, the buffer never filled its 64 slots' in fitted['out']
    assert fitted['updates'] == 0 and fitted['accuracy'] == fitted['accuracy_before']
    guessing = run(CONFIG, '--backbone', tiny_clip, '--corruptions', 'fog', 'snow', 'contrast')
    assert 'Accuracy is at chance' in guessing['out']
    assert fitted['settings']['backbone']['sha256'] != guessing['settings']['backbone']['sha256']


def test_random_weights_are_announced_loudly(run, monkeypatch):
    small = dict(embed_dim=DIM, vision_cfg=VISION, text_cfg=TEXT)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, 'Small', small)
    out = run('zeroshot_cifar10c', '--backbone', 'Small', '--pretrained', 'none')['out']
    assert 'HAS RANDOM WEIGHTS' in out and 'FIGURES COME FROM RANDOM WEIGHTS' in out


def test_a_checkpoint_goes_on_where_its_run_ended_and_resets_return_to_it(run):
    def snow(*flags):
        return run(CONFIG, *flags, *EAGER)['predictions']['confidence'][-40:].tolist()

    def snow_from(checkpoint, *corruptions):
        return snow('--cfg-options', f'load_from={checkpoint}', '--corruptions', *corruptions)

    checkpoint = run(CONFIG, *EAGER)['work_dir'] / 'adapted.pth'
    uninterrupted = snow('--corruptions', 'fog', 'snow', '--protocol', 'continual')
    assert snow_from(checkpoint, 'contrast', 'snow') == uninterrupted


def test_out_writes_the_predictions_of_every_domain(run, tmp_path):
    results = run(
        CONFIG, '--corruptions', 'fog', 'snow', '--limit', 10, '--out', 'new/p.pkl', *EAGER
    )
    samples, columns = pickle.loads((tmp_path / 'new/p.pkl').read_bytes()), results['predictions']
    assert [sample['domain'] for sample in samples] == ['fog'] * 10 + ['snow'] * 10
    assert [int(sample['gt_label']) for sample in samples] == columns['label'].tolist()
    assert [float(s['pred_score'][s['pred_label']]) for s in samples] == columns[
        'confidence'
    ].tolist()


def test_out_writes_the_metrics_with_those_of_the_evaluator(run, tmp_path):
    (tmp_path / 'own.py').write_text(
        run(CONFIG)['config'] + "\ntest_evaluator = [dict(type='Accuracy', topk=(1, 5)), "
        "dict(type='ConfusionMatrix')]"
    )
    results = run('own.py', '--out', 'm.json')
    metrics = json.loads((tmp_path / 'm.json').read_text())
    assert metrics['accuracy'] == results['accuracy'] == pytest.approx(metrics['accuracy/top1'])
    assert np.trace(metrics['confusion_matrix/result']) == round(0.4 * results['accuracy'])


def test_show_dir_draws_every_image_in_its_own_colours(run, data_root, tmp_path):
    run('zeroshot_cifar10c', '--limit', 3)  # Cached features hold no picture to draw.
    results = run('zeroshot_cifar10c', '--limit', 3, '--batch-size', 2, '--show-dir', 'shown')
    assert len(list((tmp_path / 'shown').iterdir())) == 3
    for row in results['predictions']['row']:
        (path,) = (tmp_path / 'shown').glob(f'fog_{row}_*.png')
        drawn = np.asarray(Image.open(path))[128:].mean(axis=(0, 1))
        source = np.load(data_root / 'CIFAR-10-C/fog.npy')[160 + row, 16:].mean(axis=(0, 1))
        np.testing.assert_allclose(drawn, source, atol=3)


@pytest.mark.slow
def test_tensorboard_is_one_line(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = run(CONFIG, *EAGER, 'visualizer.vis_backends.0.type=TensorboardVisBackend')
    (path,) = results['work_dir'].rglob('events.out.*')
    events = EventAccumulator(str(path)).Reload()
    for tag in ('accuracy', 'fog/running_accuracy'):
        assert events.Scalars(tag)[-1].value == pytest.approx(results['accuracy'])


def test_spaces_survive_in_cfg_options(run):
    results = run(
        'zeroshot_cifar10c', '--cfg-options', 'model.prompts.templates=[a photo of {}, a {}]'
    )
    assert results['settings']['method']['prompts']['templates'] == ['a photo of {}', 'a {}']


@pytest.fixture
def refusal(adaprompt, small_run, monkeypatch):
    """The one line of a command that must stop before it loads any weights."""
    monkeypatch.setattr(Weights, 'load', lambda _: pytest.fail('The weights were loaded first.'))
    return lambda *flags, config=(CONFIG,): adaprompt('test', *config, *small_run, *flags).refusal


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        ('--corruptions fog snwo', "Unknown corruption 'snwo'. Did you mean 'snow'?"),
        ('--corruptions fog fog', 'given twice'),
        ('--corruptions frost', 'keep to what is there: --corruptions contrast fog snow'),
        ('--severity 6', 'from 1 to 5, not 6'),
        ('--backbone ViT-B-61', "Unknown backbone 'ViT-B-61'"),
        ('--limit 0', 'limit must be'),
        ('--batch-size 0', 'batch size must be'),
        ('--seed -1', 'seed must be'),
        ('--protocol contiual', "Did you mean 'continual'?"),
        ('--dataset cifar1000c', "Did you mean 'cifar100c'?"),
        ('--dataset imagenet_r', 'ImageNetR has no corruptions'),
        ('--out p.csv', 'ends in .json'),
        ('--out-item pred', 'Give --out'),
        ('--show-dir shown --interval 0', '--interval must be'),
        ('--cfg-options model.buffer.treshold=0.5', "Did you mean 'threshold'?"),
        ('--cfg-options model.buffer.threshold=70', 'below 1, not 70'),
        ('--cfg-options modle.tune=False', "Did you mean 'model'?"),
        ('--cfg-options model.type=AdaPromt', "Did you mean 'AdaPrompt'?"),
        ('--cfg-options protocol.rest=False', "Did you mean 'reset'?"),
        ('--cfg-options test_dataloader.batchsize=4', "Did you mean 'batch_size'?"),
        ('--cfg-options test_dataloader.sampler.shufle=False', "Did you mean 'shuffle'?"),
        ('--cfg-options randomness.sed=4', "Did you mean 'seed'?"),
        ('--cfg-options test_cfg.amp=True', "Unknown test_cfg key 'amp'"),
        ('--cfg-options default_hooks.adaptaton.log_seconds=1', "Did you mean 'adaptation'?"),
        ('--cfg-options model.prompts.templates.7=a_{}', 'Cannot apply'),
        ('--cfg-options model.tune', 'KEY=VALUE'),
        ('--protocol class_sorted --protocol dirichlet', 'Choose class_sorted or dirichlet'),
        ('--cfg-options protocol=continual', '--protocol continual'),
        ('--cfg-options test_dataloader.shuffle=False', 'test_dataloader.sampler.shuffle'),
        ('--cfg-options test_dataloader.sampler.shuffle=no', 'True or False'),
        ('--cfg-options test_dataloader.sampler.seed=5', '--seed'),
        ('--cfg-options test_dataloader.drop_last=True', 'drop_last'),
        ('--cfg-options test_dataloader.num_workers=-1', 'num_workers must be'),
        ('--cfg-options default_hooks.adaptation.store_features=off', 'True or False'),
        ('--cfg-options test_cfg.fp16=no', 'True or False'),
        ('--cfg-options log_level=debug', "Did you mean 'DEBUG'?"),
        ('--cfg-options visualizer.vis_backends.0.type=Tensorboard', 'TensorboardVisBackend'),
        ('--cfg-options test_evaluator=[Accuracy]', 'dict(type='),
        ('--work-dir here --out here/results.json', 'would overwrite'),
    ],
)
def test_a_mistake_in_the_flags_gets_one_line(refusal, flags, message):
    assert message in refusal(*flags.split())


@pytest.mark.parametrize(
    ('line', 'message'),
    [
        ('protocl = dict(reset=False)', 'Did you mean protocol?'),
        ('test_dataloader = dict(batchsize=8)', "Did you mean 'batch_size'?"),
        ('test_dataloader = dict(sampler=dict(shufle=False))', "Did you mean 'shuffle'?"),
        ('randomness = dict(sed=3)', "Did you mean 'seed'?"),
    ],
)
def test_a_misspelt_key_in_a_config_gets_one_line(refusal, tmp_path, line, message):
    (tmp_path / 'own.py').write_text(f"_base_ = '{shipped()[CONFIG]}'\n{line}\n")
    assert message in refusal(config=['own.py'])
    assert 'not a protocol' in refusal('--protocol', 'own.py')


def test_faulty_data_gets_one_line(refusal, data_root, tmp_path):
    folder = shutil.copytree(data_root / 'CIFAR-10-C', tmp_path / 'CIFAR-10-C')
    (folder / 'contrast.npy').write_bytes((folder / 'contrast.npy').read_bytes()[:-1])
    assert 'contrast.npy is truncated' in refusal('--data-root', folder)
    np.save(folder / 'labels.npy', np.load(folder / 'labels.npy')[:40])
    assert 'has 200 images, but labels.npy has 40' in refusal('--data-root', folder)


def test_a_faulty_config_or_checkpoint_gets_one_line(refusal, tmp_path):
    torch.save(dict(state_dict={'fc.weight': torch.ones(1)}), tmp_path / 'foreign.pth')
    (tmp_path / 'broken.py').write_text('model = dict(')
    (tmp_path / 'empty.py').touch()
    assert 'no key matches' in refusal(config=[CONFIG, 'foreign.pth'])
    assert 'There is no adapted state at absent.pth' in refusal(config=[CONFIG, 'absent.pth'])
    assert f"Did you mean '{CONFIG}'?" in refusal(config=['configs/adapromt_cifar10c.py'])
    assert 'Cannot read broken.py: SyntaxError' in refusal(config=['broken.py'])
    assert 'not a config to test' in refusal(config=['empty.py'])


@pytest.mark.slow
def test_the_demo_needs_no_download_gains_and_ends_with_the_real_command(adaprompt, offline_hub):
    outcome = adaprompt('test', 'demo')
    results = read_results('work_dirs/demo')
    assert outcome.status == 0 and 'WARNING' not in outcome.out
    assert [scores['images'] for scores in results['domains'].values()] == [1197] * 5
    assert all(f'\n{name} ' in outcome.out for name in results['domains'])
    assert results['accuracy'] > results['accuracy_before'] + 1 > 40
    assert 'is a toy' in outcome.out
    assert outcome.out.split()[-3:] == ['python', 'tools/test.py', 'configs/adaprompt_cifar10c.py']
    assert 'Training' in outcome.out
    assert 'Training' not in adaprompt('test', 'demo', '--limit', 8).out
