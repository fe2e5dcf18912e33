"""Each method against a small case worked out from its formulas."""

import copy
import math
import random
from collections import Counter

import open_clip
import pytest
import torch
import torch.nn.functional as F
from small import DIM, TEXT, build_method, write_clip
from torch import nn

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.methods.core.state import State
from adaprompt_plugin.methods.rivals.cliptta import contrastive_loss

CLASSES = ['cat', 'dog', 'ship']
BEGINNINGS = ['an image of a', 'a colorful image of a', 'a noisy picture of a']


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


class PapersAdaPrompt:
    """The paper, line by line, with a plain list for a buffer and open_clip's full text pass."""

    def __init__(self, clip, capacity, threshold):
        self.clip, self.capacity, self.threshold = clip, capacity, threshold
        self.tokens = [open_clip.tokenize([f'{b} {c}.' for c in CLASSES]) for b in BEGINNINGS]
        self.contexts = [
            nn.Parameter(clip.token_embedding(tokens[0, 1 : 1 + len(beginning.split())]))
            for tokens, beginning in zip(self.tokens, BEGINNINGS, strict=True)
        ]
        self.optimizer = torch.optim.AdamW(self.contexts, lr=0.005)
        self.buffer, self.draw, self.updates = [], random.Random(1), 0
        self.branches = Counter()  # How often each branch of Algorithm 1 was taken.

    def probabilities(self, z):
        clip, each = self.clip, []
        for tokens, context in zip(self.tokens, self.contexts, strict=True):
            x = clip.token_embedding(tokens)
            x[:, 1 : 1 + len(context)] = context
            x = clip.transformer(x + clip.positional_embedding, attn_mask=clip.attn_mask)
            x = clip.ln_final(x)[range(len(CLASSES)), tokens.argmax(dim=-1)]
            t = F.normalize(x @ clip.text_projection, dim=-1)
            each.append((clip.logit_scale.exp() * F.normalize(z, dim=-1) @ t.T).softmax(dim=-1))
        return sum(each) / len(each)

    def algorithm_1(self, x, y, c):
        """Returns the name of the branch that it took."""
        if not c > self.threshold:
            return 'unsure'
        if len(self.buffer) < self.capacity:
            self.buffer.append((x, y, c))
            return 'added'
        labels = [label for _, label, _ in self.buffer]
        most = max(map(labels.count, labels))
        majority = [k for k in range(len(CLASSES)) if labels.count(k) == most]
        k = y if y in majority else self.draw.choice(majority)
        c_j, j = min((conf, j) for j, (_, label, conf) in enumerate(self.buffer) if label == k)
        if y in majority and not c_j < c:
            return 'weaker than its class'
        del self.buffer[j]
        self.buffer.append((x, y, c))
        if y in majority:
            return 'replaced in its class'
        return 'replaced in the majority' if len(majority) == 1 else 'replaced in a drawn class'

    def step(self, batch):
        for x, p in zip(batch, self.probabilities(batch).detach(), strict=True):
            self.branches[self.algorithm_1(x, int(p.argmax()), float(p.max()))] += 1
        if len(self.buffer) == self.capacity:
            self.optimizer.zero_grad()
            stored = self.probabilities(torch.stack([x for x, _, _ in self.buffer]))
            losses = [-p[y].log() for p, (_, y, _) in zip(stored, self.buffer, strict=True)]
            (sum(losses) / len(losses)).backward()
            self.optimizer.step()
            self.updates += 1
        return self.probabilities(batch)


def test_adaprompt_takes_the_papers_steps(backbone):
    # Five places cannot be shared evenly among three classes, so majorities keep changing.
    paper = PapersAdaPrompt(backbone.clip, capacity=5, threshold=0.5)
    options = {'buffer.capacity': 5, 'buffer.threshold': 0.5}
    model = build_method('adaprompt', backbone, CLASSES, **options)
    labels = [0, 0, 0, 0, 1, 0, 2, 0, 1, 2, 2, 1, 0, 0, 1, 2, 1, 1, 2, 0, 2, 2, 0, 1]
    images = model.prompts.untouched.mean(dim=0)[labels] + 0.3 * randn(len(labels), DIM)
    # The first batch leaves the buffer unfilled. The blank ones add nothing, yet bring an update.
    blank = torch.zeros(2, DIM)

    for batch in (*images.split(4), blank, blank):
        expected = paper.step(batch)
        torch.testing.assert_close(model.step(batch).softmax(-1), expected, atol=1e-4, rtol=0)
        assert model.updates == paper.updates
        for ours, (x, y, c) in zip(model.buffer.samples, paper.buffer, strict=True):
            torch.testing.assert_close(ours.feature, F.normalize(x, dim=-1))
            assert (ours.label, ours.confidence) == (y, pytest.approx(c, abs=1e-4))

    assert paper.updates == 7
    assert set(paper.branches) == {
        *('unsure', 'added', 'weaker than its class'),
        *('replaced in its class', 'replaced in the majority', 'replaced in a drawn class'),
    }
    tuned = model.predict(images)
    torch.testing.assert_close(tuned.softmax(-1), paper.probabilities(images), atol=1e-4, rtol=0)
    assert not torch.allclose(tuned, model.predict_untouched(images), atol=1e-2)


@pytest.mark.parametrize(('source', 'by'), [('tuned', 'predict'), ('reset', 'predict_untouched')])
def test_pseudo_labels_come_from_the_chosen_prompts(backbone, source, by):
    options = {'buffer.capacity': 1, 'buffer.threshold': 0, 'labels_from': source}
    model = build_method('adaprompt', backbone, CLASSES, **options)
    model.step(randn(1, DIM))
    model.buffer.reset()
    image = randn(1, DIM, seed=1)
    confidence = {
        name: float(getattr(model, name)(image).exp().max())
        for name in ('predict', 'predict_untouched')
    }
    assert abs(confidence['predict'] - confidence['predict_untouched']) > 1e-3
    model.step(image)
    assert model.buffer.samples[0].confidence == pytest.approx(confidence[by], abs=1e-6)


def test_the_released_form_keeps_its_prompts_over_a_reset_and_nothing_else(backbone):
    options = {'buffer.capacity': 4, 'buffer.threshold': 0}
    model = build_method('adaprompt_released', backbone, CLASSES, **options)
    images = randn(8, DIM)
    tuned = model.step(images)
    model.reset()
    assert torch.equal(model.predict(images), tuned)
    assert not model.buffer.samples and not model.optimizer.state
    model.set_classes(CLASSES)
    torch.testing.assert_close(model.predict(images), model.predict_untouched(images))


def test_with_one_prompt_and_no_tuning_adaprompt_is_zero_shot(backbone):
    options = {'tune': False, 'prompts.templates': ['a photo of a {}.'], 'buffer.capacity': 1}
    model, images = build_method('adaprompt', backbone, CLASSES, **options), randn(20, DIM)
    expected = build_method('zeroshot', backbone, CLASSES).step(images)
    torch.testing.assert_close(model.step(images).softmax(-1), expected.softmax(-1))
    assert model.updates == 0 and model.idle_advice() is None


def test_an_update_costs_one_text_pass(backbone):
    model = build_method(
        'adaprompt', backbone, CLASSES, **{'buffer.capacity': 1, 'buffer.threshold': 0}
    )
    passes = []
    with backbone.clip.ln_final.register_forward_hook(lambda *_: passes.append(1)):
        for seed in range(4):
            model.test_step(dict(features=randn(2, DIM, seed=seed)))
    assert len(passes) == model.updates == 4


def test_a_gradient_that_is_not_finite_reaches_neither_prompts_nor_optimizer(backbone):
    model = build_method(
        'adaprompt', backbone, CLASSES, **{'buffer.capacity': 1, 'buffer.threshold': 0}
    )
    before = model.prompts.context.detach().clone()
    with model.prompts.context.register_hook(lambda gradient: gradient / 0):
        assert model.step(randn(2, DIM)).isfinite().all()
    assert torch.equal(model.prompts.context, before)
    assert not model.optimizer.state and model.updates == 0
    assert model.step(randn(2, DIM)).isfinite().all() and model.updates == 1


def test_zero_shot_averages_the_templates_unit_features(backbone):
    templates = ['a {}.', 'art of the {}']
    model = build_method(
        'zeroshot', backbone, ['sea_lion', 'cat'], **{'prompts.templates': templates}
    )
    texts = [open_clip.tokenize([t.format('sea lion'), t.format('cat')]) for t in templates]
    text = F.normalize(sum(backbone.clip.encode_text(t, normalize=True) for t in texts), dim=-1)
    images = randn(4, DIM)
    expected = backbone.clip.logit_scale.exp() * F.normalize(images, dim=-1) @ text.T
    torch.testing.assert_close(model.step(images), expected)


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


@pytest.mark.parametrize(
    ('config', 'key', 'value', 'message'),
    [
        ('adaprompt', 'ensemble', 'logit', "Did you mean 'logits'"),
        ('adaprompt', 'tune', 'no', 'tune must be True or False'),
        ('adaprompt', 'optimizer.lr', math.inf, 'lr must be a number'),
        ('adaprompt', 'optimizer.betas', (2, 2), 'Cannot use the optimizer'),
        ('adaprompt', 'prompts.templates', ['a photo'], 'needs one {}'),
        ('adaprompt', 'prompts.templates', [], 'needs one {}'),
        ('adaprompt', 'prompts.templates', ['{}, a photo'], 'nothing to tune'),
        ('tpt', 'optimizer.lr', -1, 'lr must be a number'),
        ('tpt', 'keep', 10, 'keep must be a number from 0 to 1'),
        ('zero', 'keep', 'half', 'keep must be a number'),
        ('zero', 'views', 1, 'views must be a whole number of at least 2'),
        ('tda', 'alpha', math.nan, 'alpha must be a number'),
        ('cliptta', 'steps', 0, 'steps must be a whole number'),
    ],
)
def test_an_impossible_option_is_refused_before_any_image(backbone, config, key, value, message):
    with pytest.raises(UserError, match=message):
        build_method(config, backbone, CLASSES, **{key: value})


@pytest.mark.parametrize('classes', [[], ['cat'], 'cat', ['cat', ' '], ['cat', 3]])
def test_impossible_classes_are_refused_and_leave_the_old_ones(backbone, classes):
    model = build_method('zeroshot', backbone, CLASSES)
    with pytest.raises(UserError, match='class name'):
        model.set_classes(classes)
    assert model.step(randn(1, DIM)).shape == (1, 3)


def test_repeated_names_and_braces_stay_classes_of_their_own(backbone):
    logits = build_method('adaprompt', backbone, ['crane', '{x}', 'crane']).step(randn(2, DIM))
    assert torch.equal(logits[:, 0], logits[:, 2]) and not torch.equal(logits[:, 0], logits[:, 1])


@pytest.mark.parametrize(
    ('config', 'classes', 'options', 'message'),
    [
        ('tpt', CLASSES, {}, 'other method'),
        ('adaprompt', CLASSES[::-1], {}, 'other classes'),
        ('adaprompt', CLASSES, {'prompts.templates': ['a {}']}, 'other templates'),
        ('adaprompt', CLASSES, {'tune': False}, 'different parameters'),
        ('adaprompt', CLASSES, {}, 'other options'),
    ],
)
def test_the_state_of_something_else_is_refused(
    backbone, tmp_path, config, classes, options, message
):
    own = {
        'buffer.capacity': 1,
        'buffer.threshold': 0,
        'optimizer.type': 'SGD',
        'optimizer.momentum': 0.9,
    }
    saved = build_method('adaprompt', backbone, CLASSES, **own)
    saved.step(randn(2, DIM))
    saved.save_state(tmp_path / 'state.pth')
    model = build_method(config, backbone, classes, **options)
    with pytest.raises(UserError, match=message):
        model.load_state(tmp_path / 'state.pth')
    torch.testing.assert_close(model.predict(randn(2, DIM)), model.predict_untouched(randn(2, DIM)))


def test_a_state_that_is_not_finite_is_refused(backbone, tmp_path):
    model = build_method('adaprompt', backbone, CLASSES)
    model.save_state(tmp_path / 'state.pth')
    model.prompts.context.data[0, 0] = torch.nan
    with pytest.raises(UserError, match='has diverged'):
        model.save_state(tmp_path / 'state.pth')
    saved = torch.load(tmp_path / 'state.pth', weights_only=True)
    torch.save(dict(saved, state=State(model).get()), tmp_path / 'state.pth')
    with pytest.raises(UserError, match='not finite'):
        build_method('adaprompt', backbone, CLASSES).load_state(tmp_path / 'state.pth')
