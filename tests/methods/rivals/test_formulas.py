"""Each rival against a small case worked out from its formulas."""

import copy
import math

import open_clip
import pytest
import torch
from small import TEXT, build_method, write_clip
from torch import nn

from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.methods.rivals.cliptta import contrastive_loss

CLASSES = ['cat', 'dog', 'ship']


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    """Only for methods that leave the towers alone."""
    return OpenCLIP(fitted_clip)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def entropy(p):
    return -(p * p.log()).sum(dim=-1)


def features_with_logits(model, logits):
    """Unit features whose zero-shot logits are these."""
    text = (model.backbone.logit_scale * model.prompts.untouched[0]).double()
    inside = torch.as_tensor(logits).double() @ torch.linalg.pinv(text).T
    outside = torch.linalg.svd(text).Vh[-1]
    return (inside + (1 - inside.square().sum(-1, keepdim=True)).sqrt() * outside).float()


@pytest.mark.parametrize(
    ('views', 'keep', 'votes'),
    [
        # The three surest vote, though most views say class 2.
        ([[0, 0, 1], [6, 0, 0], [0, 5, 0], [0, 0, 2], [4, 0, 0], [0, 0, 3]], 0.5, [2, 1, 0]),
        # A tie. The first reserve names no tied class, so the second decides.
        ([[1, 0, 0], [6, 0, 0], [0, 5, 0], [1, 0, 4], [0, 2, 0]], 0.4, [1, 2, 0]),
        # No reserve names one: the first reserve's higher logit decides.
        ([[1, 0, 2], [6, 0, 0], [0, 5, 0], [0, 1, 4]], 0.5, [1, 2, 0]),
        # No reserves at all.
        ([[6, 0, 0], [0, 5, 0]], 1, [1, 1, 0]),
    ],
)
def test_zero_counts_the_votes_of_its_surest_views(backbone, views, keep, votes):
    model = build_method('zero', backbone, CLASSES, views=len(views), keep=keep)
    image = features_with_logits(model, views)
    shares = model.step(torch.stack([image, image.flip(0)])).softmax(dim=-1)
    torch.testing.assert_close(shares, torch.tensor([votes, votes]) / sum(votes))


def test_tda_adds_its_positive_cache_and_subtracts_its_negative_one(backbone):
    model = build_method('tda', backbone, CLASSES)
    # Entropy over log2(3) is 0.02 for the first, and 0.45 for the second, which is unsure.
    logits = torch.tensor([[6.0, 0, 0], [-3, 0.3, 0]])
    z = features_with_logits(model, logits)
    expected = logits.clone()
    expected[0, 0] += 2
    expected[1, 0] += 2 * math.exp(-5 * (1 - z[0] @ z[1]))
    expected[1, 1] += 2
    expected[1, 1:] -= 0.117  # Class 0 has a probability of 0.02, below the floor.
    torch.testing.assert_close(model.step(z), expected, atol=1e-4, rtol=0)


def test_tda_with_views_takes_the_mean_of_the_surest_tenth(backbone):
    model = build_method('tda', backbone, CLASSES, views=20)
    z = features_with_logits(model, [[0, 0, 1]] * 18 + [[7, 0, 0], [6, 1, 0]])
    mean = z[18:].mean(dim=0)
    expected = torch.tensor([[6.5 + 2 * math.exp(-5 * (1 - mean @ mean)), 0.5, 0]])
    torch.testing.assert_close(model.step(z[None]), expected, atol=1e-4, rtol=0)


def image_tuning_reference(name, template, kind):
    """open_clip's model with its `kind` layers trainable, and its logits."""
    clip = open_clip.create_model(name).eval().requires_grad_(False)
    layers = [layer for layer in clip.visual.modules() if isinstance(layer, kind)]
    tuned = [p.requires_grad_() for layer in layers for p in (layer.weight, layer.bias)]
    text = clip.encode_text(
        open_clip.tokenize([template.format(c) for c in CLASSES]), normalize=True
    )
    return (
        clip,
        tuned,
        lambda x: clip.logit_scale.exp() * clip.encode_image(x, normalize=True) @ text.T,
    )


@pytest.fixture(scope='module')
def resnet_clip(tmp_path_factory):
    vision = dict(image_size=32, layers=[1, 1, 1, 1], width=4, head_width=32)
    return write_clip(tmp_path_factory.mktemp('resnet'), vision_cfg=vision, text_cfg=TEXT)


@pytest.mark.parametrize(
    ('fixture', 'kind', 'layers'),
    [('fitted_clip', nn.LayerNorm, 6), ('resnet_clip', nn.BatchNorm2d, 19)],
)
def test_tent_predicts_and_then_lowers_the_entropy(request, fixture, kind, layers):
    name = request.getfixturevalue(fixture)
    clip, tuned, logits_of = image_tuning_reference(name, 'a photo of a {}.', kind)
    optimizer = torch.optim.Adam(tuned, lr=1e-3)
    model = build_method('tent', name, CLASSES).train()
    statistics = copy.deepcopy(dict(model.backbone.clip.named_buffers()))
    for seed in range(3):
        images = randn(6, 3, 32, 32, seed=seed)
        logits = logits_of(images)
        torch.testing.assert_close(model.step(images), logits.detach(), atol=1e-4, rtol=0)
        optimizer.zero_grad()
        entropy(logits.softmax(dim=-1)).mean().backward()
        optimizer.step()
    assert len(model.tuned_parameters.named) == 2 * layers
    torch.testing.assert_close(
        model.backbone.clip.state_dict(), clip.state_dict(), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        dict(model.backbone.clip.named_buffers()), statistics, atol=0, rtol=0
    )


def test_clipttas_loss_on_a_worked_case():
    p = torch.tensor([[0.5, 0.25, 0.25], [0.6, 0.2, 0.2], [0.1, 0.8, 0.1]])
    # The pseudo-labels are 0, 0 and 1, so each image chooses among those three captions.
    to_captions = torch.tensor([[0.4, 0.4, 0.2], [3 / 7, 3 / 7, 1 / 7], [0.1, 0.1, 0.8]])
    expected = entropy(to_captions).mean() - entropy(torch.tensor([1.2, 1.25, 0.55]) / 3)
    torch.testing.assert_close(contrastive_loss(p.log() + 7), expected)


def test_cliptta_steps_on_the_batch_and_its_most_confident_images_and_then_predicts(fitted_clip):
    clip, tuned, logits_of = image_tuning_reference(fitted_clip, 'a photo of a {}', nn.LayerNorm)
    optimizer = torch.optim.SGD(tuned, lr=0.05)
    # Every remembered image is drawn, so the draw does not matter.
    options = {
        'optimizer.type': 'SGD',
        'optimizer.lr': 0.05,
        'steps': 2,
        'per_class': 2,
        'replay': 6,
    }
    model = build_method('cliptta', fitted_clip, CLASSES, **options)

    def loss(images):
        logits = logits_of(images)
        s = torch.stack([logits[:, y] for y in logits.argmax(dim=-1)], dim=1)
        return entropy(s.softmax(dim=-1)).mean() - entropy(logits.softmax(dim=-1).mean(dim=0))

    seen = []
    for seed in range(2):
        images = randn(10, 3, 1, 1, seed=seed) + 0.3 * randn(10, 3, 32, 32, seed=seed)
        cosines = logits_of(images).detach() / clip.logit_scale.exp()
        seen += zip(*cosines.softmax(dim=-1).max(dim=-1), images, strict=True)
        seen.sort(key=lambda entry: -entry[0])
        memory = [x for k in range(3) for x in [x for _, y, x in seen if y == k][:2]]
        for _ in range(2):
            optimizer.zero_grad()
            (loss(images) + loss(torch.stack(memory))).backward()
            optimizer.step()
        torch.testing.assert_close(
            model.step(images), logits_of(images).detach(), atol=1e-3, rtol=0
        )
    assert model.updates == 4
    assert not torch.allclose(model.predict(images), model.predict_untouched(images), atol=0.1)
