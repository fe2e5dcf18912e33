"""Components as a user would write them, for `custom_imports`. They note what they get in SEEN."""

from collections import defaultdict

import numpy as np
import torch
from mmengine.dataset import default_collate
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.registry import FUNCTIONS
from mmpretrain.registry import DATA_SAMPLERS, HOOKS, METRICS, TRANSFORMS

SEEN = defaultdict(list)


@HOOKS.register_module()
class Watcher(Hook):
    def __init__(self, block=False):
        self.block = block

    def before_test(self, runner):
        if self.block:
            block = runner.model.backbone.clip.visual.transformer.resblocks[-1]
            block.register_forward_hook(lambda _, __, output: SEEN['block'].append(len(output)))

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        SEEN['given'] += data_batch['data_samples']
        SEEN['inputs'] += list(data_batch['inputs'])
        SEEN['outputs'] += outputs


@METRICS.register_module()
class WatchingMetric(BaseMetric):
    default_prefix = 'watch'

    def process(self, data_batch, data_samples):
        for image, sample in zip(data_batch['inputs'], data_samples, strict=True):
            self.results.append((sample['img_path'], int(sample['gt_label']), int(image.sum())))

    def compute_metrics(self, results):
        SEEN['metric'] = list(results)
        return dict(images=len(results))


@DATA_SAMPLERS.register_module()
class ListedSampler(torch.utils.data.Sampler):
    def __init__(self, dataset, indices, seed=None, shuffle=None):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


@FUNCTIONS.register_module()
def inverting_collate(items):
    batch = default_collate(items)
    return dict(batch, inputs=255 - batch['inputs'])


@FUNCTIONS.register_module()
def reversing_collate(items):
    return default_collate(items[::-1])


@TRANSFORMS.register_module()
class Noting:
    def __init__(self, then='keep'):
        self.then = then

    def __call__(self, sample):
        SEEN['transform'].append(dict(sample))
        changes = dict(
            keep=dict(noted=sample['sample_idx']),
            floats=dict(img=sample['img'].astype(np.float32)),
            relabel=dict(gt_label=sample['gt_label'] + 1),
        )
        return sample | changes[self.then] if self.then in changes else None
