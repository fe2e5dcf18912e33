"""Options, classes and saved state that a method cannot use."""

import math

import pytest
import torch
from small import DIM, build_method

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.methods.core.state import State

CLASSES = ['cat', 'dog', 'ship']


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    """Only for methods that leave the towers alone."""
    return OpenCLIP(fitted_clip)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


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
