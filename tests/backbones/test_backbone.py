"""Loading weights, preprocessing, precision, and what is said when they go wrong."""

import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from small import DIM, TEXT, VISION, build_method, write_clip

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.backbones.loading.weights import Weights

WEIGHTS = 'open_clip_model.safetensors'
PIXELS = torch.randint(256, (5, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()


def folder_of(name):
    return Path(name.removeprefix('local-dir:'))


def copy_of(name, folder, model_cfg={}, **preprocess_cfg):
    shutil.copytree(folder_of(name), folder)
    config = json.loads((folder / 'open_clip_config.json').read_text())
    config = dict(model_cfg=config['model_cfg'] | model_cfg, preprocess_cfg=preprocess_cfg)
    (folder / 'open_clip_config.json').write_text(json.dumps(config))
    return f'local-dir:{folder}'


@pytest.fixture
def small_vit_b16(monkeypatch):
    """Both of ViT-B-16's names stand for the small architecture. Their tags stay as they are."""
    cfg = dict(embed_dim=DIM, vision_cfg=VISION, text_cfg=TEXT)
    configs = open_clip.factory._MODEL_CONFIGS
    monkeypatch.setitem(configs, 'ViT-B-16', cfg)
    monkeypatch.setitem(configs, 'ViT-B-16-quickgelu', dict(cfg, quick_gelu=True))


@pytest.mark.parametrize(
    'preprocess_cfg',
    [
        {},
        dict(mean=[0.1, 0.5, 0.9], std=[0.2, 0.3, 0.4], interpolation='bilinear'),
        dict(resize_mode='squash'),
        dict(resize_mode='longest', fill_color=99),
    ],
)
def test_preprocessing_gives_open_clips_own_tensor(tiny_clip, tmp_path, preprocess_cfg):
    name = copy_of(tiny_clip, tmp_path / 'model', **preprocess_cfg)
    backbone, (clip, _, preprocess) = OpenCLIP(name), open_clip.create_model_and_transforms(name)
    for shape in [(32, 32), (20, 20), (45, 91), (77, 31)]:
        image = Image.fromarray(
            np.random.default_rng(0).integers(256, size=(*shape, 3), dtype='u1')
        )
        pixels = torch.from_numpy(np.array(backbone.fit(image))).permute(2, 0, 1)[None]
        assert torch.equal(backbone.normalize(pixels)[0], preprocess(image))
        torch.testing.assert_close(backbone(pixels), clip.encode_image(preprocess(image)[None]))


def test_chunks_and_views_give_the_same_features(tiny_clip):
    whole, chunked = OpenCLIP(tiny_clip), OpenCLIP(tiny_clip, chunk_size=2)
    sizes = []
    chunked.clip.visual.conv1.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    torch.testing.assert_close(chunked(PIXELS), whole(PIXELS))
    assert sizes == [2, 2, 1]
    views = PIXELS[:4].unflatten(0, (2, 2))
    torch.testing.assert_close(whole(views), whole(PIXELS[:4]).view(2, 2, DIM))


@pytest.mark.parametrize(
    ('name', 'tag', 'meant'),
    [
        ('ViT-B-16', 'openai', 'ViT-B-16-quickgelu'),
        ('ViT-B/32', 'openai', 'ViT-B-32-quickgelu'),
        ('RN50', 'openai', 'RN50-quickgelu'),
        ('ViT-L-14-quickgelu', 'openai', 'ViT-L-14-quickgelu'),
        ('ViT-B-16-quickgelu', 'laion2b_s34b_b88k', 'ViT-B-16'),
    ],
)
def test_the_activation_follows_the_weights(name, tag, meant):
    assert Weights.find(name, tag) == Weights(meant, tag)


def test_offline_it_says_where_to_put_the_weights_and_then_uses_them_with_quick_gelu(
    small_vit_b16, offline_hub, tiny_clip, tmp_path, cache
):
    place = cache / 'weights/ViT-B-16-quickgelu-openai.safetensors'
    with pytest.raises(UserError) as refusal:
        OpenCLIP('ViT-B-16', 'openai')
    assert 'huggingface.co/timm/vit_base_patch16_clip_224.openai/' in str(refusal.value)
    assert str(place) in str(refusal.value)

    place.parent.mkdir()
    shutil.copy(folder_of(tiny_clip) / WEIGHTS, place)
    backbone = OpenCLIP('ViT-B-16', 'openai')
    assert backbone.identity['activation'] == 'QuickGELU'
    quick = OpenCLIP(copy_of(tiny_clip, tmp_path / 'quick', dict(quick_gelu=True)))
    assert torch.equal(backbone(PIXELS), quick(PIXELS))
    assert not torch.equal(backbone(PIXELS), OpenCLIP(tiny_clip)(PIXELS))


def test_a_hub_model_that_cannot_be_fetched_gets_advice(offline_hub):
    with pytest.raises(UserError, match=r'huggingface\.co/some/model into a folder.*local-dir:'):
        OpenCLIP('hf-hub:some/model')


def test_a_file_that_tells_nothing_has_the_activation_of_the_name(
    small_vit_b16, tiny_clip, tmp_path, warned
):
    path = shutil.copy(folder_of(tiny_clip) / WEIGHTS, tmp_path)
    assert OpenCLIP('ViT-B-16-quickgelu', path).identity['activation'] == 'QuickGELU'
    assert not warned
    assert torch.equal(OpenCLIP('ViT-B-16', path)(PIXELS), OpenCLIP(tiny_clip)(PIXELS))
    (warning,) = warned
    assert 'runs with GELU' in warning and 'need ViT-B-16-quickgelu' in warning


def test_state_is_refused_under_another_activation_or_other_weights(tiny_clip, tmp_path):
    build_method('adaprompt', tiny_clip, ['cat', 'dog']).save_state(tmp_path / 'state.pth')
    quick = copy_of(tiny_clip, tmp_path / 'quick', dict(quick_gelu=True))
    for other in (quick, write_clip(tmp_path / 'other', seed=1)):
        with pytest.raises(UserError, match=r'another backbone: .*\(GELU'):
            build_method('adaprompt', other, ['cat', 'dog']).load_state(tmp_path / 'state.pth')
    moved = copy_of(tiny_clip, tmp_path / 'moved')
    build_method('adaprompt', moved, ['cat', 'dog']).load_state(tmp_path / 'state.pth')


@pytest.mark.parametrize('fault', ['missing', 'truncated', 'foreign', 'incomplete', 'config'])
def test_faulty_weights_are_never_replaced_by_random_ones(tiny_clip, tmp_path, fault):
    name = copy_of(tiny_clip, tmp_path / 'model')
    path = folder_of(name) / WEIGHTS
    weights, whole = load_file(folder_of(tiny_clip) / WEIGHTS), path.read_bytes()
    weights.pop('visual.proj')
    dict(
        missing=path.unlink,
        truncated=lambda: path.write_bytes(whole[:5000]),
        foreign=lambda: save_file({'fc.weight': torch.ones(1)}, path),
        incomplete=lambda: save_file(weights, path),
        config=lambda: path.with_name('open_clip_config.json').write_text('{'),
    )[fault]()
    with pytest.raises(UserError, match='Cannot load local-dir:') as refusal:
        OpenCLIP(name)
    assert '\n' not in str(refusal.value)


@pytest.mark.parametrize(
    ('name', 'pretrained', 'message'),
    [
        ('ViT-B-61', 'openai', "Unknown backbone 'ViT-B-61'. Did you mean 'ViT-B-"),
        ('ViT-B-16', 'opnai', 'neither a file nor a tag of ViT-B-16 .*openai'),
        ('local-dir:nowhere', None, 'has no open_clip_config.json'),
        ('hf-hub:some/model', 'laion2b', 'brings its own weights'),
    ],
)
def test_a_wrong_name_is_refused_without_loading(name, pretrained, message):
    with pytest.raises(UserError, match=message):
        Weights.find(name, pretrained)


def test_a_model_built_in_inference_mode_adapts(tiny_clip):
    with torch.inference_mode():
        options = {'buffer.capacity': 1, 'buffer.threshold': 0}
        model = build_method('adaprompt', tiny_clip, ['cat', 'dog'], **options)
        model.step(model.backbone(PIXELS))
    assert model.updates == 1


@pytest.mark.parametrize('capable', [True, False])
def test_amp_is_bfloat16_only_on_a_cpu_that_has_it(tiny_clip, monkeypatch, warned, capable):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: capable)
    backbone = OpenCLIP(tiny_clip)
    exact, key = backbone(PIXELS), backbone.feature_key()
    backbone.set_amp(True)
    assert backbone.precision == ('bfloat16' if capable else 'float32')
    assert len(warned) == (not capable)
    assert (backbone.feature_key() != key) == (not backbone(PIXELS).equal(exact)) == capable
    torch.testing.assert_close(backbone(PIXELS), exact, atol=0.1, rtol=0)


@pytest.mark.parametrize('config', ['adaprompt', 'tent'])
def test_under_amp_predictions_follow_float32_state_at_once(fitted_clip, monkeypatch, config):
    """autocast's cache of cast weights would serve those from before the update."""
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: True)
    eager = {'buffer.capacity': 2, 'buffer.threshold': 0} if config == 'adaprompt' else {}
    model = build_method(config, fitted_clip, **eager)
    model.backbone.set_amp(True)
    model.set_classes(['cat', 'dog', 'ship'])
    inputs = PIXELS if model.tunes_image_tower else model.backbone(PIXELS)
    with torch.autocast('cpu', torch.bfloat16):
        model.step(inputs)
        inside = model.predict(inputs)
    assert torch.equal(inside, model.predict(inputs))
    assert not torch.equal(inside, model.predict_untouched(inputs))
    moments = [tensor for state in model.optimizer.state.values() for tensor in state.values()]
    assert {t.dtype for t in [inside, *moments, *model.parameters()]} == {torch.float32}


@pytest.mark.parametrize(
    ('config', 'layer', 'setting'),
    [
        ('zeroshot', 'visual.ln_post', 'model.backbone.chunk_size'),
        ('adaprompt', 'ln_final', 'model.prompts.max_tokens'),
        ('tent', 'visual.ln_post', '--batch-size'),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(tiny_clip, config, layer, setting):
    model = build_method(config, tiny_clip, ['cat', 'dog'])
    model.backbone.clip.get_submodule(layer).register_forward_pre_hook(
        lambda *_: torch.empty(2**58)
    )
    with pytest.raises(UserError, match=f'Out of memory. Lower {setting}'):
        model.step(PIXELS if model.tunes_image_tower else model.backbone(PIXELS))
        model.set_classes(['fog', 'snow'])


@pytest.mark.slow
@pytest.mark.skipif('naflexclap_mediumd' not in open_clip.list_models(), reason='no audio models')
def test_a_model_of_sound_is_refused_by_name(offline_hub):
    with pytest.raises(UserError, match=r'\(CLAP\) does not compare images with texts'):
        OpenCLIP('naflexclap_mediumd')
