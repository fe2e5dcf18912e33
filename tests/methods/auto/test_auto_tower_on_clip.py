"""`auto_tower` with OpenAI's ViT-B/32 on real images."""

import runpy

import numpy as np
import pytest
import torch
from small import build_method

pytestmark = pytest.mark.slow


def test_its_cheap_setting_wins_back_most_of_what_impulse_noise_costs(yardstick):
    clean, maker = (
        np.load(yardstick / 'cifar10_test.npz'),
        runpy.run_path(yardstick / 'make_cifar_c.py'),
    )
    images = maker['corrupt'](clean['images'][:96], maker['impulse_noise'], 5)
    backbone = dict(type='OpenCLIP', name='ViT-B-32-quickgelu', pretrained='openai')
    model = build_method(
        'auto_tower', backbone, clean['classes'], budget=0.4, broad_templates=False
    )
    batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(64)
    samples = [sample for batch in batches for sample in model.test_step(dict(inputs=batch))]
    before, after = (
        np.mean([int(sample.get(key)) for sample in samples] == clean['labels'][:96])
        for key in ('pred_label_before', 'pred_label')
    )
    assert after > before + 0.25
    assert (
        model.findings()['tower'].items() >= dict(filter='despeckle', side=128, tuned_on=32).items()
    )
