"""The contract, and what our methods promise beyond it. New ones join by themselves."""

import copy
import random

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from small import pictures, shipped_methods

from adaprompt_plugin import Method, UserError, check_method
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.config.defaults import resolve
from adaprompt_plugin.config.loading import read_config
from adaprompt_plugin.methods.core.state import State
from adaprompt_plugin.registry import MODELS, parameters

VIEWS = 10
# Each applies wherever a method has that option.
QUICK = dict(views=VIEWS, steps=2, per_class=2, replay=10, reset_keeps_prompts=False)


def every_method():
    configs = {name: read_config(name, '_base_/methods').model for name in shipped_methods()}
    for name, cls in MODELS.module_dict.items():
        ours = cls.__module__.startswith('adaprompt_plugin.') and issubclass(cls, Method)
        if ours and all(cfg['type'] != name for cfg in configs.values()):
            configs[name] = dict(type=name)
    stages = [dict(type=name) for name in ('ClassPrior', 'Discriminant', 'Calibration')]
    for name in ('zeroshot', 'tent'):
        configs[f'{name}_with_stages'] = dict(configs[name], stages=stages, interval=8)
    return configs | dict(tda_with_views=dict(configs['tda'], views=VIEWS))


METHODS = every_method()


@pytest.fixture(scope='module')
def loaded(fitted_clip):
    return OpenCLIP(fitted_clip)


@torch.inference_mode(False)
def clone(module):
    """The tokenizer is slow to copy, and holds no state of a method's."""
    tokenizer = getattr(module, 'backbone', module).text.tokenizer
    return copy.deepcopy(module, {id(tokenizer): tokenizer})


@pytest.fixture(params=METHODS)
def name(request):
    return request.param


@pytest.fixture
def make(name, loaded):
    cfg = dict(METHODS[name])
    defaults = parameters(MODELS.get(cfg['type']))
    cfg |= {key: value for key, value in QUICK.items() if cfg.get(key, defaults.get(key, 1)) != 1}
    if 'reset_keeps_prompts' in defaults:
        cfg['reset_keeps_prompts'] = False
    if buffer := cfg.get('buffer', defaults.get('buffer')):
        cfg['buffer'] = dict(buffer, capacity=6, threshold=0.3)

    def make(classes=CLASSES, **prompts):
        model = MODELS.build(dict(cfg, backbone=clone(loaded)))
        vars(model.prompts).update(prompts)
        if classes is not None:
            model.set_classes(classes)
        return model

    return make


def pixel_batches(model, seed):
    size, views = (2, model.views) if model.views > 1 else (8, 1)
    labels = np.random.default_rng(seed).integers(10, size=3 * size).repeat(views)
    pixels = torch.from_numpy(pictures(labels, seed)).permute(0, 3, 1, 2)
    return (pixels.unflatten(0, (-1, views)) if views > 1 else pixels).split(size)


def batches(model, seed=0):
    """Three, of whatever the method takes."""
    convert = model.backbone.normalize if model.tunes_image_tower else model.backbone
    return [convert(pixels) for pixels in pixel_batches(model, seed)]


def play(model, stream):
    return torch.cat([model.step(batch) for batch in stream])


PLAYED = {}


@pytest.fixture
def usual(name, make):
    """The logits of a new model on `batches`, which are worked out once for each method."""
    if name not in PLAYED:
        PLAYED[name] = play(model := make(), batches(model))
    return PLAYED[name]


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_it_keeps_the_contract_as_it_is_shipped(name, loaded, warned):
    check_method(METHODS[name], loaded)
    assert not warned  # It did update, so the clauses were put to the test.


def test_it_returns_finite_logits_and_adapts_if_it_learns(make):
    model = make()
    stream = batches(model)
    logits = play(model, stream)
    assert logits.shape == (len(torch.cat(stream)), len(CLASSES))
    assert logits.dtype == torch.float32 and logits.isfinite().all() and not logits.requires_grad
    carried_on = not torch.equal(model.step(stream[0]), logits[: len(stream[0])])
    assert carried_on == model.cumulative
    assert model.updates or not model.cumulative


def test_saving_and_loading_equals_going_on_and_resets_return_there(make, tmp_path):
    model = make(np.array(CLASSES))
    play(model, batches(model, seed=1))
    model.save_state(tmp_path / 'state.pth')
    expected = play(model, batches(model))

    version = torch.load(tmp_path / 'state.pth', weights_only=True)['format']
    assert version == 2
    resumed = make()
    resumed.load_state(tmp_path / 'state.pth')
    assert_same(play(resumed, batches(model)), expected)
    resumed.reset()
    assert_same(play(resumed, batches(model)), expected)


def test_a_copy_goes_on_by_itself(make):
    model = make()
    play(model, batches(model, seed=1))
    twin = clone(model)
    assert_same(play(twin, batches(model)), play(model, batches(model)))


def test_it_leaves_the_global_generators_alone(make):
    def states():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    before, model = states(), make()
    play(model, batches(model))
    assert states() == before


def test_test_step_on_pixels_equals_step(make, usual):
    model = make()
    samples = [s for x in pixel_batches(model, 0) for s in model.test_step(dict(inputs=x))]
    scores = torch.stack([sample.pred_score for sample in samples])
    torch.testing.assert_close(scores, usual.softmax(dim=-1))
    model.reset()
    assert model.updates == 0


def test_train_mode_and_init_weights_change_nothing_and_no_gradient_is_left(make):
    model, reference = make(), make()
    model.train()
    model.init_weights()
    assert_same(play(model, batches(model)), play(reference, batches(reference)))
    assert_same(model.state_dict(), reference.state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_it_may_be_built_in_inference_mode_and_under_autocast(make, usual):
    stream = batches(make())
    with torch.inference_mode(), torch.autocast('cpu', torch.bfloat16):
        logits = play(make(), [batch.clone() for batch in stream])
    assert_same(logits, usual)


def test_a_batch_with_one_value_that_is_not_finite_is_refused_and_changes_nothing(make, usual):
    model = make()
    first, *rest = batches(model)
    logits = [model.step(first)]
    # The last is finite, but overflows inside an image tower.
    for value in [torch.nan, torch.inf, *[3e38] * model.tunes_image_tower]:
        spoilt = first.clone()
        spoilt[1] = value
        with pytest.raises(ValueError, match='not finite'):
            model.step(spoilt)
    assert_same(torch.cat([*logits, play(model, rest)]), usual)


def test_half_precision_and_arrays_are_taken(make):
    model = make()
    batch = batches(model)[0]
    for unusual in (batch.half(), batch.numpy()):
        assert model.step(unusual).softmax(dim=-1).isfinite().all()


def test_features_need_not_have_unit_length_and_are_refused_in_place_of_pixels(make, usual):
    model = make()
    if model.tunes_image_tower:
        with pytest.raises(UserError, match='takes pixels'):
            model.step(model.backbone(batches(model)[0]))
        return
    stream = batches(model)
    for factor in (2.0**-60, 4, 2.0**80):
        assert_same(play(make(), [factor * batch for batch in stream]), usual)
    with pytest.raises(UserError, match=r'Features are \(batch, 32\)'):
        model.step(torch.ones(4, 33))


def test_it_says_when_it_has_no_classes(make):
    with pytest.raises(UserError, match='set_classes'):
        make(None).step(torch.ones(1, 32))


def test_its_settings_are_plain_values_that_survive_a_dump(name, tmp_path):
    model = dict(METHODS[name], backbone=dict(type='OpenCLIP', name='RN50'))
    Config(dict(model=resolve(MODELS, model))).dump(tmp_path / 'dumped.py')
    assert resolve(MODELS, Config.fromfile(tmp_path / 'dumped.py').model) == resolve(MODELS, model)


def test_recomputed_activations_outlast_resets_and_restored_state(make):
    """As with many classes, where the backward pass runs the text tower again."""
    held, recomputed = make(), make(max_tokens=16)
    outputs = []
    for model in held, recomputed:
        model.reset()
        for batch in batches(model):
            logits = model.step(batch)
            State(model).set(State(model).get())
        outputs.append(logits.softmax(dim=-1))
    assert recomputed.updates == held.updates
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=0)
