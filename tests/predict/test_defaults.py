"""The method and the model that a user gets who names neither, or who gives saved state."""

from pathlib import Path

import pytest
import torch
from photos import CLASSES, read_rows, write_photos
from small import EAGER

from adaprompt_plugin import AdaPromptInferencer, UserError
from adaprompt_plugin.backbones.loading.weights import Weights

SIGLIP, OPENAI = 'ViT-B-16-SigLIP2 webli', 'ViT-B-16-quickgelu openai'


@pytest.fixture
def predict(adaprompt):
    write_photos('photos')
    return lambda *flags, out='out.csv': adaprompt('predict', 'photos', '--out', out, *flags)


@pytest.fixture
def small(tiny_clip):
    return ['--classes', *CLASSES, '--backbone', tiny_clip]


@pytest.fixture
def named_weights(monkeypatch, offline_hub):
    """In the place of loading, a run stops with the name of the weights that it wanted."""

    def stop(weights):
        raise UserError(f'{weights.name} {weights.pretrained and Path(weights.pretrained).name}')

    monkeypatch.setattr(Weights, 'load', stop)


@pytest.mark.parametrize(
    ('flags', 'weights'),
    [
        ('', SIGLIP),
        ('--method zeroshot', SIGLIP),
        ('--prompts openai80 --cfg-options model.backbone.chunk_size=2', SIGLIP),
        ('--method adaprompt', OPENAI),
        ('--method auto_tower', OPENAI),
        ('--method auto_cifar10c', OPENAI),
        ('--method adaprompt --backbone ViT-B-16-SigLIP2', SIGLIP),
        ('--prompts coop.pth', OPENAI),
        ('--pretrained openai', OPENAI),
        ('--pretrained mine.pt', 'ViT-B-16-quickgelu mine.pt'),
        ('--backbone ViT-B-32', 'ViT-B-32-quickgelu openai'),
        ('--cfg-options model.backbone.name=RN50', 'RN50-quickgelu openai'),
        ('--cfg-options model.backbone.pretrained=openai', OPENAI),
        ('--method zeroshot --cfg-options model.type=TDA', OPENAI),
    ],
)
def test_the_model_suits_the_method_and_what_was_given(predict, named_weights, flags, weights):
    torch.save({}, 'mine.pt')
    torch.save(dict(state_dict=dict(ctx=torch.ones(4, 512))), 'coop.pth')
    assert predict('--classes', *CLASSES, *flags.split()).refusal == f'error: {weights}'


def test_the_inferencer_has_the_commands_default_model(named_weights):
    with pytest.raises(UserError, match=SIGLIP):
        AdaPromptInferencer(classes=CLASSES)


def test_the_default_method_is_auto(predict, small, tiny_clip):
    assert predict(*small).status == predict(*small, '--method', 'auto', out='auto.csv').status == 0
    assert read_rows('out.csv') == read_rows('auto.csv')
    assert type(AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip).model).__name__ == 'Auto'


@pytest.mark.parametrize('option', ['buffer.capacity=8', 'optimizer.lr=0.1', 'type=AdaPromptPlus'])
def test_an_option_of_adaprompt_asks_for_that_method(predict, small, option):
    assert '--method adaprompt' in predict(*small, '--cfg-options', f'model.{option}').refusal


def test_state_of_the_default_method_is_not_taken_for_adaprompts(adaprompt, predict, small):
    predict(*small, '--save-state', 'state.pth')
    exported = adaprompt('export', 'adaprompt', 'state.pth', '--out', 'classifier.safetensors')
    assert 'make the state with --method adaprompt.' in exported.refusal
    assert '--method adaprompt' in predict('--load-state', 'state.pth', *EAGER).refusal


@pytest.mark.parametrize(
    'method', [['auto'], ['adaprompt_released', *EAGER], ['tda', '--cfg-options', 'model.alpha=9']]
)
def test_state_brings_its_method_and_options(predict, small, method):
    predict(*small, '--method', *method, '--save-state', 'state.pth')
    assert predict('--load-state', 'state.pth').status == 0
    assert predict('--load-state', 'state.pth', '--method', *method, out='named.csv').status == 0
    assert read_rows('out.csv') == read_rows('named.csv')


def test_an_inferencer_takes_another_methods_state_only_when_it_is_built(predict, small, tiny_clip):
    predict(*small, '--method', 'adaprompt', '--save-state', 'state.pth')
    assert type(AdaPromptInferencer(state='state.pth').model).__name__ == 'AdaPrompt'
    with pytest.raises(UserError, match='give the state and name no method'):
        AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip).load('state.pth')


def test_state_of_a_method_that_is_not_imported_asks_for_its_config(predict, small):
    predict(*small, '--method', 'zeroshot', '--save-state', 'state.pth')
    saved = torch.load('state.pth')
    saved['method'] = saved['settings']['type'] = 'Absent'
    torch.save(saved, 'state.pth')
    assert 'config that imports it' in predict('--load-state', 'state.pth').refusal
