"""Our methods against the outputs of their authors' own programs, on the same features.

All come within 1e-5 but AdaPrompt's on CIFAR-10. There one element of the first gradient is as
small as Adam's epsilon, so float32 rounding decides its step, and through it the sign of another
after the reset. That gives up to 1.7e-3; with the text tower in float64 it is 6e-5.
"""

import numpy as np
import pytest
import torch
from small import build_method

TOLERANCE = 2e-3

pytestmark = pytest.mark.slow


def follow(yardstick, config, file, batch_size):
    """The trace, and our probabilities on its features."""
    trace = dict(np.load(yardstick / 'traces' / file))
    model = build_method(config, f'local-dir:{yardstick}/model', trace['classes'])
    features = torch.from_numpy(trace['features'])
    domains = trace.get('domain', np.zeros(len(features)))
    logits = []
    for domain in dict.fromkeys(domains):
        model.reset()
        logits += [model.step(batch) for batch in features[domains == domain].split(batch_size)]
    assert model.updates
    return trace, torch.cat(logits).softmax(dim=-1)


@pytest.mark.parametrize(
    ('config', 'file', 'batch_size', 'column'),
    [
        ('adaprompt_released', 'adaprompt_cifar10.npz', 64, 'logits'),
        ('adaprompt_released', 'adaprompt_cifar100.npz', 64, 'logits'),
        ('tpt', 'tpt_cifar10.npz', 1, 'logits'),
        ('tpt_continual', 'tpt_cifar10.npz', 1, 'logits_continual'),
        ('tda', 'tda_cifar10.npz', 1, 'logits'),
        ('tda', 'tda_cifar10.npz', 64, 'logits'),
    ],
)
def test_method_follows_its_authors_program(yardstick, config, file, batch_size, column):
    trace, ours = follow(yardstick, config, file, batch_size)
    error = (ours - torch.from_numpy(trace[column]).float().softmax(dim=-1)).abs().max()
    print(f'{config} on {file}: {error:.1e}')
    assert error < TOLERANCE


@pytest.mark.parametrize(
    ('config', 'batches', 'tolerance'),
    [
        ('mint', 3, TOLERANCE),
        ('batclip', 3, TOLERANCE),
        ('tent', 3, TOLERANCE),
        ('sar', 3, 1e-4),  # It moves so little.
        ('cliptta', 1, TOLERANCE),  # Ten updates, and already far from zero-shot.
    ],
)
def test_a_method_that_tunes_the_tower_follows_its_authors_program(
    yardstick, config, batches, tolerance
):
    trace = np.load(yardstick / 'traces/tower_clip.npz')
    backbone = dict(type='OpenCLIP', name='ViT-B-32-quickgelu', pretrained='openai')
    model = build_method(config, backbone, trace['classes'])
    images = torch.from_numpy(trace['images'][: 16 * batches]).permute(0, 3, 1, 2)
    samples = [s for batch in images.split(16) for s in model.test_step(dict(inputs=batch))]
    ours = torch.stack([sample.pred_score for sample in samples])
    error = (ours - torch.from_numpy(trace[config][: len(ours)])).abs().max()
    print(f'{config}: {error:.1e}')
    assert error < tolerance
