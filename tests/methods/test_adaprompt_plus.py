"""Each part of AdaPrompt+, on synthetic features whose bias, skew and order are known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.classes.names import Name
from adaprompt_plugin.methods.core.classifier import Classifier
from adaprompt_plugin.registry import MODELS

NOTHING = dict(class_prior='none', discriminant=0, calibrate=False, local_prior=False)


@pytest.fixture(scope='module')
def make(fitted_clip):
    backbone = OpenCLIP(fitted_clip)

    def make(classes=CLASSES, **options):
        model = MODELS.build(
            dict(dict(type='AdaPromptPlus', tune=False, backbone=backbone), **options)
        )
        model.set_classes(classes)
        return model

    return make


@pytest.fixture(scope='module')
def stream(make):
    """Noisy copies of the text. `bias` favours class 0; `hidden` is what the text cannot see."""
    text = F.normalize(Classifier.of(make()).text[0], dim=-1)
    unseen_by_text = torch.linalg.svd(text).Vh[10:20]

    def stream(present=range(10), images=768, bias=0.0, hidden=0.0, noise=0.5, seed=0):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.tensor(present)[torch.randint(len(present), (images,), generator=generator)]
        features = text[labels] + bias * text[0] + hidden * unseen_by_text[labels]
        return features + noise * torch.randn(features.shape, generator=generator), labels

    return stream


def play(model, features, batch_size=64):
    return torch.cat([model.step(batch) for batch in features.split(batch_size)])


def accuracy(logits, labels):
    return 100 * (logits.argmax(dim=-1) == labels).float().mean().item()


def confidence(logits):
    return 100 * logits.softmax(dim=-1).amax(dim=-1).mean().item()


def gain(model, features, labels, batch_size=64):
    before = accuracy(model.predict_untouched(features), labels)
    return accuracy(play(model, features, batch_size), labels) - before


def test_with_every_part_off_it_is_adaprompts_logit_ensemble(make, stream):
    features, _ = stream(images=192)
    tuned = dict(tune=True, ensemble='logits', buffer=dict(type='ConfidenceBuffer', threshold=0.3))
    plain = make(type='AdaPrompt', **tuned)
    expected = play(plain, features).softmax(dim=-1)
    assert plain.updates
    actual = play(make(**tuned, **NOTHING), features).softmax(dim=-1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_the_class_prior_removes_a_bias(make, stream):
    biased = stream(bias=1.0)
    assert gain(make(**dict(NOTHING, class_prior='detect')), *biased) > 5


@pytest.mark.parametrize('present', [[1, 4, 8], [3]])
def test_skew_is_not_taken_for_bias(make, stream, present):
    skewed = stream(present, noise=0.35)
    assert gain(make(class_prior='balanced'), *skewed) < -10
    assert gain(make(), *skewed) > -2


def test_absent_classes_are_predicted_less(make, stream):
    skewed = stream([1, 4, 8], noise=0.35)
    assert gain(make(), *skewed) > gain(make(class_prior='none'), *skewed) + 3


def test_the_discriminant_finds_what_the_text_cannot_see(make, stream):
    clustered = stream(hidden=1.5)
    assert gain(make(), *clustered) > gain(make(discriminant=0), *clustered) + 15


def test_the_local_prior_gains_on_runs_and_costs_nothing_without(make, stream):
    def worth(features, labels):
        return gain(make(), features, labels) - gain(make(local_prior=False), features, labels)

    features, labels = stream()
    order = labels.argsort(stable=True)
    assert worth(features[order], labels[order]) > 10
    assert abs(worth(features, labels)) < 1


def test_a_second_pass_does_not_favour_the_last_run(make, stream):
    features, labels = stream()
    model = make()
    play(model, features[labels.argsort(stable=True)])
    shares = model.predict(features).argmax(dim=-1).bincount() / len(features)
    assert shares[-1] < 0.15


def test_calibration_keeps_the_prompts_confidence_in_both_passes(make, stream):
    features, _ = stream(hidden=1.5, images=256)
    model = make()
    untouched = confidence(model.predict_untouched(features))
    assert confidence(model.step(features)) == pytest.approx(untouched, abs=2)
    assert confidence(model.predict(features)) == pytest.approx(untouched, abs=2)
    assert confidence(make(calibrate=False).step(features)) > untouched + 10


def test_the_schedule_counts_images_not_batches(make, stream):
    features, _ = stream(images=192, bias=1.0)
    tuned = dict(tune=True, buffer=dict(type='ConfidenceBuffer', capacity=8, threshold=0.3))
    single, batched = make(**tuned), make(**tuned)
    play(single, features, batch_size=1)
    play(batched, features, batch_size=8)
    assert single.updates == batched.updates == len([8, 16, 32, 64, 128, 192])
    torch.testing.assert_close(single.predict(features), batched.predict(features))


def test_images_beyond_the_memory_are_forgotten(make, stream):
    latest, _ = stream(images=128)
    model, fresh = make(memory=128), make(memory=128)
    play(model, torch.cat([stream(images=256, bias=2.0, seed=1)[0], latest]))
    play(fresh, latest)
    torch.testing.assert_close(model.predict(latest), fresh.predict(latest))


def test_the_exported_classifier_is_what_predicts(make, stream):
    model = make()
    play(model, stream(bias=1.0, hidden=1.0)[0])
    features = F.normalize(stream(seed=1)[0], dim=-1)
    text, weight, bias = Classifier.of(model)
    logits = (features @ text.mT).softmax(dim=-1).mean(dim=0).log() + features @ weight.T + bias
    torch.testing.assert_close(logits.softmax(dim=-1), model.predict(features).softmax(dim=-1))


@pytest.mark.parametrize('class_prior', ['detect', 'balanced'])
@pytest.mark.parametrize('classes', [CLASSES, CLASSES[:2], [Name('cat', fixed=True)] * 2])
@pytest.mark.parametrize('distinct', [0, 1, 2])
def test_repeated_and_blank_features_stay_finite(make, stream, class_prior, classes, distinct):
    features, _ = stream(images=128)
    features = features[torch.arange(128) % distinct] if distinct else torch.zeros_like(features)
    model = make(classes, class_prior=class_prior)
    assert play(model, features, batch_size=8).isfinite().all()
    assert model.predict(stream(images=8)[0]).isfinite().all()


def test_it_is_idle_exactly_as_long_as_its_advice_says(make, stream):
    features, _ = stream(images=8)
    model = make()
    torch.testing.assert_close(model.step(features[:7]), model.predict_untouched(features[:7]))
    assert model.updates == 0 and 'at least 8' in model.idle_advice()
    model.step(features[7:])
    assert model.updates == 1


@pytest.mark.parametrize(
    'option',
    [
        dict(class_prior='uniform'),
        dict(discriminant=-1),
        dict(calibrate='no'),
        dict(local_prior='off'),
        dict(interval=0),
        dict(memory=64),
    ],
)
def test_a_bad_option_is_named(make, option):
    with pytest.raises(UserError, match=next(iter(option))):
        make(**option)


@pytest.mark.slow
def test_it_gains_on_real_features_whether_balanced_sorted_or_skewed(yardstick):
    trace = np.load(yardstick / 'traces/adaprompt_cifar10.npz')
    features, labels = (torch.from_numpy(trace[key]) for key in ('features', 'labels'))
    backbone = dict(type='OpenCLIP', name=f'local-dir:{yardstick}/model')
    model = MODELS.build(dict(type='AdaPromptPlus', backbone=backbone))
    model.set_classes(trace['classes'].tolist())

    streams = torch.arange(len(labels)), labels.argsort(stable=True), labels % 3 == 1
    for rows, least in zip(streams, (8, 4, 2), strict=True):
        model.reset()
        assert gain(model, features[rows], labels[rows]) > least
