"""Stages on any method, and `fit`."""

import numpy as np
import pytest
import torch
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from small import build_method, pictures

from adaprompt_plugin import Stage, UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.methods.core.classifier import Classifier

FOUR = [dict(type=name) for name in ('ClassPrior', 'Discriminant', 'Calibration', 'LocalPrior')]


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    return OpenCLIP(fitted_clip)


@pytest.fixture(scope='module')
def features(backbone):
    pixels = torch.from_numpy(pictures(np.arange(100) % 10)).permute(0, 3, 1, 2)
    return backbone(pixels)


def play(model, features, batch_size=20):
    return torch.cat([model.step(batch) for batch in features.split(batch_size)]).softmax(dim=-1)


def test_adaprompt_plus_is_a_list_of_stages(backbone, features):
    one = {'prompts.templates': ['a photo of a {}.']}
    plus = build_method('adaprompt_plus', backbone, CLASSES, tune=False, **one)
    listed = build_method('zeroshot', backbone, CLASSES, stages=FOUR)
    plain = play(build_method('zeroshot', backbone, CLASSES), features)
    torch.testing.assert_close(staged := play(listed, features), play(plus, features))
    assert (staged - plain).abs().max() > 0.01 and listed.updates == plus.updates == 3


class FavourLast(Stage):
    def classify(self, features, logits):
        return logits + 1000 * (torch.arange(logits.shape[1]) == 9)


@pytest.mark.parametrize(
    ('method', 'options'), [('adaprompt', {}), ('tda', {}), ('tent', {}), ('zero', dict(views=4))]
)
def test_a_users_stage_corrects_any_method_which_then_has_no_export(fitted_clip, method, options):
    model = build_method(method, fitted_clip, CLASSES, stages=[dict(type=FavourLast)], **options)
    pixels = torch.from_numpy(pictures(np.arange(12) % 9)).permute(0, 3, 1, 2)
    inputs = pixels if model.tunes_image_tower else model.backbone(pixels)
    for call in (model.step, model.step, model.predict, model.fit):
        assert call(inputs).argmax(dim=-1).tolist() == [9] * 12
    assert model.predict_untouched(inputs).argmax(dim=-1).tolist() != [9] * 12
    assert Classifier.of(model) is None


def test_stages_are_listed_in_a_config_and_recorded_with_their_defaults(run, tmp_path):
    (tmp_path / 'staged.py').write_text(
        f"_base_ = 'adaprompt::tda_cifar10c.py'\nmodel = dict(stages={FOUR[:2]}, interval=8)"
    )
    plain, staged = run('tda_cifar10c'), run('staged.py', '--corruptions', 'fog')
    assert plain['settings']['method']['stages'] is None
    assert staged['settings']['method']['stages'] == [
        dict(type='ClassPrior', balanced=False),
        dict(type='Discriminant', strength=5.0),
    ]
    assert not np.allclose(plain['predictions']['confidence'], staged['predictions']['confidence'])


def test_state_is_refused_by_a_model_with_other_stages(backbone, tmp_path):
    models = [build_method('tda', backbone, CLASSES, stages=FOUR[:n]) for n in (0, 1, 2)]
    for saver in models:
        saver.save_state(tmp_path / 'state.pth')
        for loader in (model for model in models if model is not saver):
            with pytest.raises(UserError, match='other stages'):
                loader.load_state(tmp_path / 'state.pth')


@pytest.mark.parametrize(
    ('options', 'told'),
    [
        (dict(stages=[dict(type='ClassPrio')]), "Did you mean 'ClassPrior'"),
        (dict(stages=[dict(type='Discriminant', strenght=1)]), "Did you mean 'strength'"),
        (dict(stages=dict(type='ClassPrior')), r'is written \['),
        (dict(memory=500), 'List some'),
    ],
)
def test_a_mistake_in_the_stages_is_named(backbone, options, told):
    with pytest.raises(UserError, match=told):
        build_method('tda', backbone, **options)


def test_fit_adapts_on_a_seeded_shuffle_and_then_predicts_every_row(backbone, features):
    fitted, by_hand = (build_method('tda', backbone, CLASSES) for _ in range(2))
    play(by_hand, features[torch.randperm(100, generator=torch.Generator().manual_seed(0))], 64)
    torch.testing.assert_close(fitted.fit(features), by_hand.predict(features))
    assert fitted.updates and fitted.fit(features[:0]).shape == (0, 10)


def test_fit_keeps_what_a_method_learns_for_each_image_alone(fitted_clip, features):
    model, views = build_method('tpt', fitted_clip, CLASSES, views=10), features.view(10, 10, -1)
    torch.testing.assert_close(model.fit(views), model.step(views))
    assert not torch.allclose(model.fit(views), model.predict(views))
