"""What `Restraint`, `Doubt` and `TaughtLabels` guarantee, whatever the stages before them do."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from adaprompt_plugin.ops.familiarity import Familiarity
from adaprompt_plugin.ops.recognition import agreement, label_shares
from adaprompt_plugin.stages import Doubt, Pool, Restraint, TaughtLabels

SIZES = dict(seed=st.integers(0, 10**6), images=st.integers(1, 80), classes=st.integers(2, 9))


def made_up(seed, labels, classes, signal=1.0):
    """Unit features around their classes' texts, the texts, and a function for more noise."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    text = F.normalize(noise(classes, 64))
    features = F.normalize(signal * text[labels] + noise(64) / 8 + noise(len(labels), 64) / 16)
    return features, 20 * text, noise


def fitted(stage, features, text, logits):
    stage.start(text)
    stage.fit(pool := Pool(features, text, features @ text.T, logits, logits))
    return pool.logits


@settings(max_examples=60)
@given(**SIZES, signal=st.floats(0, 2))
def test_no_class_loses_more_than_its_allowance_on_a_folder_that_is_not_varied(
    seed, images, classes, signal
):
    features, text, noise = made_up(seed, torch.zeros(images, dtype=int), classes, signal)
    plain = features @ text.T
    assume(agreement(plain) < 0.2)
    logits = fitted(Restraint(), features, text, 9 * noise(images, classes) + 9 * noise(classes))
    lost = label_shares(plain) - label_shares(logits)
    assert lost.max() <= 0.19 + 1e-6 and lost[label_shares(plain).argmax()] <= 0.095 + 1e-6


def test_the_whole_step_is_taken_on_a_varied_folder_and_lasts():
    features, text, noise = made_up(0, torch.arange(200) % 5, 5)
    proposed = features @ text.T + noise(5)
    assert torch.allclose(fitted(stage := Restraint(), features, text, proposed), proposed)
    assert torch.allclose(stage.classify(features, proposed), proposed)


def test_a_step_on_one_class_serves_its_stream_but_no_later_images():
    features, text, _ = made_up(0, torch.zeros(50, dtype=int), 5, signal=2)
    plain = features @ text.T
    fitted(stage := Restraint(), features, text, proposed := plain + 9 * torch.eye(5)[0])
    assert torch.allclose(stage.classify_next(features, proposed), proposed)
    assert torch.allclose(stage.classify(features, proposed), plain, atol=1e-5)


@settings(max_examples=40)
@given(**SIZES)
def test_doubt_changes_no_label(seed, images, classes):
    features, text, noise = made_up(seed, torch.arange(images) % classes, classes, signal=0.2)
    logits = 3 * noise(images, classes)
    assert torch.equal(fitted(Doubt(), features, text, logits).argmax(-1), logits.argmax(-1))


@pytest.mark.parametrize(('signal', 'low', 'high'), [(0, 0.2, 0.45), (1, 0.95, 1)])
def test_confidence_is_low_only_if_the_names_say_nothing(signal, low, high):
    features, text, _ = made_up(1, torch.arange(200) % 5, 5, signal)
    logits = fitted(Doubt(), features, text, features @ text.T)
    assert low < logits.softmax(dim=-1).amax(dim=-1).mean() <= high


@pytest.mark.parametrize('seed', range(4))
def test_correcting_only_the_mistakes_spoils_few_other_images(seed):
    labels = torch.arange(400) % 4
    features, text, noise = made_up(seed, labels, 4)
    logits = 4 * F.one_hot(labels) + 2 * noise(400, 4)
    wrong = logits.argmax(dim=-1) != labels
    (stage := TaughtLabels()).start(text)
    stage.add(features[wrong], labels[wrong], [''] * int(wrong.sum()))
    stage.fit(pool := Pool(features, text, logits, logits, logits))
    assert wrong.sum() > 20 and (pool.logits.argmax(dim=-1) != labels)[~wrong].sum() <= 4


def test_images_from_elsewhere_are_unfamiliar_and_further_ones_are_not():
    features, _, _ = made_up(0, torch.arange(400) % 4, 4)
    familiarity = Familiarity.of(features[:200])
    assert familiarity.unfamiliar(features[200:]).float().mean() < 0.05
    assert familiarity.unfamiliar(made_up(1, torch.arange(50) % 4, 4)[0]).all()
    assert Familiarity.of(features[:5].repeat(20, 1)) is None
