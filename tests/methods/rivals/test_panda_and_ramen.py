"""Panda and Ramen have no trace. Each is held to its steps, written out for one image at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from small import build_method, pictures, write_clip
from torch import nn

from adaprompt_plugin import UserError

CLASSES = ['cat', 'dog', 'ship', 'frog']
_clean = torch.from_numpy(pictures([3, 5, 8, 6] * 6)).permute(0, 3, 1, 2)
_noise = torch.randint(256, _clean.shape, generator=torch.Generator().manual_seed(0))
PIXELS = (0.4 * _clean + 0.6 * _noise).byte()


def encode(model, tower, pixels):
    return F.normalize(tower(model.backbone.normalize(pixels)), dim=-1)


def logits_of(model, features):
    text = F.normalize(model.prompts.untouched.mean(dim=0), dim=-1)
    return model.backbone.logit_scale * features @ text.T


def entropy(logits):
    return -(logits.softmax(dim=-1) * logits.log_softmax(dim=-1)).sum(dim=-1)


def norms(tower):
    return [p for m in tower.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()]


def ramen(model, batches, capacity, k, beta):
    original, queues = copy.deepcopy(model.backbone.clip.visual), [[] for _ in CLASSES]
    for batch in batches:
        features = []
        for image in batch.split(1):
            logits = logits_of(model, z := encode(model, original, image))
            gradient = torch.autograd.grad(entropy(logits).sum(), norms(original))
            entry = z[0], entropy(logits)[0], nn.utils.parameters_to_vector(gradient)
            queues[logits.argmax()].append([part.detach().half().float() for part in entry])
            features.append(z[0].detach())
        queues = [queue[-capacity:] for queue in queues]
        for image, z in zip(batch.split(1), features, strict=True):
            near = [e for q in queues for e in sorted(q, key=lambda e: e[0].dist(z))[:k]]
            total = sum((-h - beta * key.dist(z)).exp() * g for key, h, g in near)
            own = norms(tower := copy.deepcopy(original))
            stepped = nn.utils.parameters_to_vector(own) - 0.01 * total.sign()
            nn.utils.vector_to_parameters(stepped, own)
            yield logits_of(model, encode(model, tower, image)).detach()


@pytest.mark.parametrize('chunk_size', [None, 5])
def test_ramen_steps_each_image_on_its_neighbours_gradients(fitted_clip, chunk_size):
    backbone = dict(type='OpenCLIP', name=fitted_clip, chunk_size=chunk_size)
    model = build_method('ramen', backbone, CLASSES, capacity=3, neighbours=2)
    expected = torch.cat(list(ramen(model, PIXELS.split(12), capacity=3, k=2, beta=5)))
    logits = torch.cat([model.step(batch) for batch in PIXELS.split(12)])
    torch.testing.assert_close(logits, expected, atol=0.02, rtol=0)
    assert (logits - model.predict_untouched(PIXELS)).abs().max() > 0.2


def test_ramen_refuses_a_tower_without_layer_norms(tmp_path):
    resnet = write_clip(
        tmp_path, vision_cfg=dict(image_size=96, layers=[1] * 4, width=8, head_width=16)
    )
    with pytest.raises(UserError, match='LayerNorms of a ViT'):
        build_method('ramen', resnet)


def step_and_mosaics(model, pixels):
    seen = []
    with model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        return model.step(pixels), seen[-1]


def test_panda_takes_each_cell_from_the_same_place_of_some_image(fitted_clip):
    _, mosaics = step_and_mosaics(build_method('panda', fitted_clip, CLASSES), PIXELS)
    assert len(mosaics) == 3
    cell = torch.arange(32) * 7 // 32
    for mosaic in mosaics:
        same = (mosaic == PIXELS).all(dim=1)
        cells = [
            same[:, cell == row][:, :, cell == column] for row in range(7) for column in range(7)
        ]
        sources = [int(own.flatten(1).all(dim=1).nonzero()) for own in cells]
        assert len(set(sources)) > 12


def test_panda_subtracts_the_mosaics_and_a_lone_image_uses_the_last_ones(fitted_clip):
    model = build_method('panda', fitted_clip, CLASSES)
    torch.testing.assert_close(model.step(PIXELS[:1]), model.predict_untouched(PIXELS[:1]))
    logits, mosaics = step_and_mosaics(model, PIXELS)
    z, n = (encode(model, model.backbone.clip.visual, pixels) for pixels in (PIXELS, mosaics))
    torch.testing.assert_close(logits, logits_of(model, z - 0.6 * n.mean(dim=0)), atol=1e-3, rtol=0)
    torch.testing.assert_close(model.step(PIXELS[:1]), logits[:1], atol=1e-3, rtol=0)


def test_panda_with_an_optimizer_is_tent_on_the_corrected_logits(fitted_clip):
    def play(name, **options):
        model = build_method(name, fitted_clip, CLASSES, **options)
        return torch.cat([model.step(batch) for batch in PIXELS.split(8)])

    adam = dict(type='Adam', lr=1e-3)
    torch.testing.assert_close(
        play('panda', beta=0, optimizer=adam), play('tent'), atol=1e-3, rtol=0
    )
    assert not torch.allclose(play('panda', beta=0.2, optimizer=adam), play('tent'), atol=0.1)
