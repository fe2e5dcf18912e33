"""AdaPrompt and zero-shot against small cases worked out from their formulas."""

import random
from collections import Counter

import open_clip
import pytest
import torch
import torch.nn.functional as F
from small import DIM, build_method
from torch import nn

from adaprompt_plugin.backbones import OpenCLIP

CLASSES = ['cat', 'dog', 'ship']
BEGINNINGS = ['an image of a', 'a colorful image of a', 'a noisy picture of a']


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    """Only for methods that leave the towers alone."""
    return OpenCLIP(fitted_clip)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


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
    model = build_method('adaprompt_paper', backbone, CLASSES, **options)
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


@pytest.mark.parametrize('made', ['adaprompt_paper', 'adaprompt'])
def test_a_state_goes_on_in_the_form_that_made_it(backbone, tmp_path, warned, made):
    def play(model, seed):
        return torch.cat([model.step(batch) for batch in randn(48, DIM, seed=seed).split(8)])

    options = {'buffer.capacity': 4, 'buffer.threshold': 0}
    play(model := build_method(made, backbone, CLASSES, **options), seed=0)
    model.save_state(path := tmp_path / 'state.pth')
    (resumed := build_method('adaprompt', backbone, CLASSES, **options)).load_state(path)
    resumed.reset()
    assert torch.equal(play(resumed, seed=1), play(model, seed=1))
    assert (len(resumed.buffer) > 4) == (made == 'adaprompt')
    assert str(warned).count('growth=0, and keeps that') == (made == 'adaprompt_paper')
