"""Whatever a config mixes in takes effect, is refused, or is warned of."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trees
from mmengine.runner import Runner
from parts import SEEN
from PIL import Image
from small import EAGER, build_method, read_results

from adaprompt_plugin import Method, UserError
from adaprompt_plugin.config.checks import check_config
from adaprompt_plugin.config.loading import load_config
from adaprompt_plugin.streams import cache as store

CLASSES = ['airplane', 'automobile', 'bird']
INVERT = "dict(type='Invert', prob=1.0)"


@pytest.fixture
def folder(tmp_path):
    SEEN.clear()
    return trees.write_class_folders(tmp_path / 'mine', CLASSES, 4, suffix='.png')


@pytest.fixture
def config(tmp_path, folder):
    """Writes a config outside the checkout, on `folder` unless it has `cifar`."""

    def write(*lines, base='zeroshot_cifar10c', loader='', dataset='', cifar=False):
        own = f"dataset=dict(_delete_=True, type='CustomDataset', data_root='{folder}', {dataset}),"
        text = [
            f"_base_ = 'adaprompt::{base}.py'",
            "custom_imports = dict(imports=['adaprompt_plugin', 'parts'])",
            f'test_dataloader = dict({"" if cifar or "dataset=" in loader else own} {loader})',
        ]
        (tmp_path / 'own.py').write_text('\n'.join([*text, *lines]))
        return 'own.py'

    return write


@pytest.fixture
def attempt(adaprompt, fitted_clip):
    return lambda *arguments: adaprompt(
        'test', *arguments, '--backbone', fitted_clip, '--batch-size', 5, '--work-dir', 'work'
    )


@pytest.fixture
def play(attempt):
    def play(*arguments):
        outcome = attempt(*arguments)
        assert outcome.status == 0, outcome.err
        return dict(read_results('work'), out=outcome.out)

    return play


@pytest.fixture
def cifar(data_root):
    return ['--data-root', data_root, '--corruptions', 'fog', 'snow']


def pixels_of(path):
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)


@pytest.fixture
def scored_as(folder, fitted_clip):
    """Whether a run's confidences are zero-shot's on the images after `change`."""
    model = build_method('zeroshot', fitted_clip, CLASSES)
    pixels = torch.stack([pixels_of(path) for path in sorted(folder.glob('*/*'))])

    def scored_as(results, change):
        expected = model.step(model.backbone(change(pixels))).softmax(dim=-1).amax(dim=-1)
        columns = results['predictions']
        return np.allclose(columns['confidence'], expected[columns['row']], atol=1e-4)

    return scored_as


def test_hooks_and_metrics_get_paths_labels_and_pixels_also_from_cached_features(config, play):
    own = config(
        "custom_hooks = [dict(type='Watcher')]", "test_evaluator = [dict(type='WatchingMetric')]"
    )
    for flags, stored in [([], 0), ([], 12), (['--resume'], 12)]:
        SEEN.clear()
        results = play(own, *flags)
        assert results['stored_images'] == stored and 'watch/images: 12' in results['out']
        for path, label, total in SEEN['metric']:
            assert (CLASSES[label], total) == (Path(path).parent.name, pixels_of(path).sum())
        assert len(SEEN['outputs']) == (0 if flags else 12)
        for given, image, output in zip(
            SEEN['given'], SEEN['inputs'], SEEN['outputs'], strict=True
        ):
            assert given.img_path == output.img_path and image.equal(pixels_of(given.img_path))
            assert CLASSES[output.gt_label] == Path(output.img_path).parent.name


def test_a_hook_sees_the_true_paths_while_pictures_are_drawn(config, play):
    play(config("custom_hooks = [dict(type='Watcher')]"), '--show-dir', 'shown')
    assert all(Path(output.img_path).is_file() for output in SEEN['outputs'])
    assert {path.name for path in Path('shown').iterdir()} == {f'all_{n}_0.png' for n in range(12)}


def test_a_forward_hook_on_a_block_fires_though_the_features_are_cached(config, play):
    play(config())
    assert play(config("custom_hooks = [dict(type='Watcher', block=True)]"))['stored_images'] == 0
    assert sum(SEEN['block']) == 12


def test_a_sampler_orders_the_stream_and_is_part_of_the_runs_identity(config, play, attempt, cifar):
    def listed(indices):
        return config(loader=f"sampler=dict(type='ListedSampler', indices={indices})", cifar=True)

    results = play(listed([45, 41, 7, 3, 9]), *cifar)
    columns = results['predictions']
    assert (columns['domain'].tolist(), columns['row'].tolist()) == (
        [1, 1, 0, 0, 0],
        [5, 1, 7, 3, 9],
    )
    assert results['settings']['sampler']['indices'] == [45, 41, 7, 3, 9]
    assert 'Cannot resume' in attempt(listed([45, 41, 7, 9, 3]), *cifar, '--resume').refusal

    interleaved = play(listed([0, 40, 1, 41]), *cifar)
    assert interleaved['predictions']['domain'].tolist() == [0, 1, 0, 1]
    assert 'no reset between them' in interleaved['out']
    assert list(play(listed([41, 42]), *cifar)['domains']) == ['snow']
    assert 'from 0 to 79' in attempt(listed([80]), *cifar).refusal
    assert 'is not used' in play(listed([1]), *cifar, '--protocol', 'gradual', '--limit', 1)['out']


def test_a_collate_fn_takes_effect_and_may_not_reorder(config, play, attempt, scored_as):
    assert scored_as(play(config()), lambda pixels: pixels)
    results = play(config(loader="collate_fn=dict(type='inverting_collate')"))
    assert scored_as(results, lambda pixels: 255 - pixels)
    assert results['settings']['collate_fn'] == dict(type='inverting_collate')
    reversing = config(loader="collate_fn=dict(type='reversing_collate')")
    assert 'in the same order' in attempt(reversing).refusal


@pytest.mark.parametrize('place', ['data_preprocessor = {}', 'model = dict(data_preprocessor={})'])
def test_a_data_preprocessor_takes_effect_and_the_model_still_gets_rgb(
    config, play, scored_as, place
):
    plain = play(config())
    results = play(config(place.format('dict(mean=[9, 8, 7], std=[200] * 3, to_rgb=True)')))
    mean = torch.tensor([9, 8, 7]).view(3, 1, 1)
    assert scored_as(results, lambda pixels: (pixels - mean) / 200)
    assert results['settings'] != plain['settings'] and "not the backbone's own" in results['out']
    unnormalised = play(config(place.format("dict(type='ClsDataPreprocessor', to_rgb=True)")))
    assert scored_as(unnormalised, lambda pixels: pixels)


def test_a_transform_gets_the_whole_sample_in_rgb_and_hooks_get_what_it_adds(config, play):
    steps = "[dict(type='LoadImageFromFile'), dict(type='Noting'), dict(type='PackInputs')]"
    play(config("custom_hooks = [dict(type='Watcher')]", dataset=f'pipeline={steps}'))
    assert len(SEEN['transform']) == 12
    for sample in SEEN['transform']:
        assert np.array_equal(sample['img'], Image.open(sample['img_path']))
        assert CLASSES[sample['gt_label']] == Path(sample['img_path']).parent.name
        assert sample['ori_shape'] == (32, 32)
    assert all(output.noted == output.sample_idx for output in SEEN['outputs'])


def test_a_step_may_leave_a_tensor(config, play, scored_as):
    results = play(config(dataset="pipeline=[dict(type='ImageToTensor', keys=['img'])]"))
    assert scored_as(results, lambda pixels: pixels)


@pytest.mark.parametrize(
    ('step', 'told'),
    [
        ("type='Normalize', mean=[0] * 3, std=[1] * 3", 'Take Normalize out of the pipeline'),
        ("type='Noting', then='floats'", 'The pipeline (Noting) must leave'),
        ("type='torchvision/Normalize', mean=[0], std=[1]", 'fails with TypeError'),
        ("type='Transpose', keys=['mask'], order=[0]", '(Transpose) fails with KeyError'),
        ("type='ToTensor', keys=['img']", 'An image tensor is RGB (3, height, width)'),
        ("type='Noting', then='relabel'", 'Noting may neither drop nor relabel'),
        ("type='Noting', then='drop'", 'Noting may neither drop nor relabel'),
    ],
)
def test_a_step_that_cannot_work_is_blamed_and_not_the_image(config, attempt, step, told):
    refusal = attempt(config(dataset=f'pipeline=[dict({step})]')).refusal
    assert told in refusal and 'Mend or remove' not in refusal


def test_the_parts_of_wrapped_data_sets_keep_their_own_pipelines(config, play, folder, scored_as):
    plain = f"dict(type='CustomDataset', data_root='{folder}')"
    inverted = f"dict(type='RepeatDataset', times=1, dataset=dict({plain}, pipeline=[{INVERT}]))"
    both = f"dataset=dict(_delete_=True, type='ConcatDataset', datasets=[{plain}, {inverted}])"
    results = play(config(loader=both))
    assert scored_as(results, lambda pixels: torch.cat([pixels, 255 - pixels]))


def test_our_data_sets_keep_their_domains_when_concatenated(config, play, data_root):
    parts = [
        dict(type='CIFAR10C', data_root=str(data_root), corruptions=['fog'], severity=severity)
        for severity in (1, 5)
    ]
    both = f"dataset=dict(_delete_=True, type='ConcatDataset', datasets={parts})"
    assert list(play(config(loader=both))['domains']) == ['1.fog', '2.fog']


def test_mmengines_names_and_its_loop_and_runner_give_our_predictions(
    config, play, cifar, fitted_clip, data_root
):
    options = dict(base='adaprompt_cifar10c', cifar=True)
    expected = play(config(**options), *cifar, *EAGER)
    assert expected['updates']
    for loop in ('dict(_delete_=True)', "dict(type='TestLoop')"):
        own = config(f'test_cfg = {loop}', loader="sampler=dict(type='DefaultSampler')", **options)
        ours = play(own, *cifar, *EAGER)
        flags = dict(backbone=fitted_clip, data_root=str(data_root), batch_size=5)
        cfg = load_config(own, **flags, corruptions=['fog', 'snow'], overrides=dict(work_dir='mm'))
        cfg.model.buffer.update(capacity=8, threshold=0.2)
        Runner.from_cfg(cfg).test()
        for results in (ours, read_results('mm')):
            np.testing.assert_equal(results['predictions'], expected['predictions'])
            assert results['settings'] == expected['settings']


def test_training_keys_are_warned_of_and_other_idle_keys_are_refused(config, play):
    assert 'no use for train_cfg' in play(config('train_cfg = dict(max_epochs=1)'))['out']
    for key, loader in dict(
        batch_sampler="batch_sampler=dict(type='Any')",
        in_order='in_order=False',
        round_up="sampler=dict(type='DefaultSampler', round_up=True)",
    ).items():
        with pytest.raises(UserError, match=key):
            check_config(load_config(config(loader=loader)))


def test_a_data_set_base_of_mmpretrains_mixes_with_ours(play, folder):
    Path('own.py').write_text(f"""
_base_ = [
    'adaprompt::_base_/methods/zeroshot.py',
    'adaprompt::_base_/runtime.py',
    'mmpretrain::_base_/datasets/imagenet_bs32.py',
]
model = dict(backbone=dict(type='OpenCLIP', name='RN50'))
test_dataloader = dict(
    num_workers=0, dataset=dict(_delete_=True, type='CustomDataset', data_root='{folder}')
)
test_evaluator = dict(topk=(1,))
""")
    results = play('own.py')
    assert f'accuracy/top1: {results["accuracy"]:.3f}'[:18] in results['out']
    assert 'no use for train_dataloader' in results['out']


def test_mixed_domains_read_each_partition_of_the_cache_once(run, monkeypatch):
    flags = ['--corruptions', 'fog', 'snow', '--protocol', 'mixed', 'batch_size_1']
    run('zeroshot_cifar10c', '--corruptions', 'fog', 'snow')
    partitions, index = [], store.Shards
    monkeypatch.setattr(
        store, 'Shards', lambda *given: partitions.append(given[0]) or index(*given)
    )
    assert run('zeroshot_cifar10c', *flags, '--batch-size', 1)['stored_images'] == 80
    assert len(partitions) == len(set(partitions)) == 2


def test_the_before_pass_is_no_part_of_a_methods_time(run, monkeypatch):
    clock, untouched = [0.0], Method.predict_untouched

    def ticking():
        clock[0] += 0.001
        return clock[0]

    def slow(self, inputs):
        clock[0] += 1000
        return untouched(self, inputs)

    monkeypatch.setattr('time.perf_counter', ticking)
    monkeypatch.setattr(Method, 'predict_untouched', slow)
    assert 0 < run('tent_cifar10c', '--limit', 16)['seconds'] < 1000 < clock[0]
