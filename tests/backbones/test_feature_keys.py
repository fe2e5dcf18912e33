"""Backbones that may give other features never share cached ones."""

import copy
from pathlib import Path

import pytest
import torch
from photos import CLASSES, read_rows, write_photos
from PIL import ImageOps
from small import VISION, write_clip
from torch import nn
from torchvision.transforms import Grayscale

from adaprompt_plugin.backbones import MMPretrainViT, OpenCLIP
from adaprompt_plugin.methods import ZeroShot
from adaprompt_plugin.registry import MODELS

TIMM = dict(image_size=32, timm_model_name='test_vit', timm_pool='avg', timm_proj='linear')


class Negated(nn.LayerNorm):
    def forward(self, x):
        return -super().forward(x)


class Pooled(OpenCLIP):
    def __init__(self, name, pool_type='tok'):
        super().__init__(name)
        self.clip.visual.pool_type = pool_type


class Mirrored(OpenCLIP):
    def encode(self, images):
        return super().encode(images.flip(-1))


class Inverting(ZeroShot):
    def prepare(self, inputs, rgb=True):
        return super().prepare(255 - inputs, rgb)


CHANGES = dict(
    encode=lambda b: setattr(b, 'encode', lambda images: images),
    normalize=lambda b: setattr(b, 'normalize', lambda pixels: pixels),
    fit=lambda b: setattr(b, 'fit', ImageOps.invert),
    step_of_fit=lambda b: b.fit.transforms.append(Grayscale(3)),
    size=lambda b: b.preprocess_cfg.update(size=16),
    mean=lambda b: b.mean.zero_(),
    encode_image=lambda b: setattr(b.clip, 'encode_image', torch.neg),
    forward=lambda b: setattr(b.clip.visual.ln_post, 'forward', torch.neg),
    own_layer=lambda b: setattr(b.clip.visual, 'ln_post', Negated(32)),
    stock_layer=lambda b: setattr(b.clip.visual.transformer.resblocks[0].mlp, 'gelu', nn.ReLU()),
    setting=lambda b: setattr(b.clip.visual.ln_post, 'eps', 1.0),
    weights=lambda b: b.clip.visual.proj.neg_(),
    weights_as_data=lambda b: b.clip.visual.proj.data[-1].neg_(),
)


@pytest.mark.parametrize('change', CHANGES)
def test_a_changed_instance_has_another_key(tiny_clip, change):
    backbone = OpenCLIP(tiny_clip)
    key = backbone.feature_key()
    CHANGES[change](backbone)
    assert backbone.feature_key() != key


@pytest.mark.parametrize('name', ['encode', 'forward', '__call__', 'features', 'normalize', 'fit'])
def test_a_subclass_with_code_of_its_own_caches_nothing(tiny_clip, name):
    mixin = type('Mixin', (), {name: lambda self, x: x})
    backbone = type('OpenCLIP', (mixin, OpenCLIP), {})(tiny_clip)
    assert f'its own {name}' in backbone.obstacle_to_caching()
    assert backbone.feature_key() not in (backbone.feature_key(), OpenCLIP(tiny_clip).feature_key())


def test_a_subclass_that_only_builds_its_tower_goes_by_that_tower(tiny_clip):
    keys = [Pooled(tiny_clip, pool).feature_key() for pool in ('tok', 'tok', 'avg')]
    assert keys[0] == keys[1] != keys[2]


def test_a_fast_tower_of_earlier_weights_does_not_pass_for_one_of_the_present(
    tiny_clip, monkeypatch
):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: True)
    stale, fresh = OpenCLIP(tiny_clip), OpenCLIP(tiny_clip)
    CHANGES['weights'](fresh)
    for backbone in (stale, fresh):
        backbone.set_fast(True)
        backbone(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))
    CHANGES['weights'](stale)
    assert stale.fast_tower and stale.feature_key() != fresh.feature_key()


@pytest.mark.parametrize(
    ('cls', 'vision'),
    [
        (OpenCLIP, VISION),
        (MMPretrainViT, VISION),
        (OpenCLIP, dict(image_size=32, width=8, head_width=16, layers=[1, 1, 1, 1])),
        (OpenCLIP, dict(TIMM, image_size=160)),
    ],
)
def test_our_own_backbones_keep_their_key_through_use(tmp_path, cls, vision):
    backbone = cls(name := write_clip(tmp_path, vision_cfg=vision))
    backbone(torch.zeros(1, 3, vision['image_size'], vision['image_size'], dtype=torch.uint8))
    assert backbone.obstacle_to_caching() is None
    assert (
        backbone.feature_key() == copy.deepcopy(backbone).feature_key() == cls(name).feature_key()
    )


@pytest.mark.parametrize(('key', 'cls'), [('model.backbone', Mirrored), ('model', Inverting)])
def test_a_run_with_a_subclass_neither_reads_nor_spoils_the_cache(
    adaprompt, tiny_clip, monkeypatch, key, cls
):
    monkeypatch.setitem(MODELS.module_dict, cls.__name__, cls)
    write_photos('photos', 6)

    def run(*flags):
        common = ['--backbone', tiny_clip, '--out', 'out.csv', '--classes', *CLASSES]
        assert adaprompt('predict', 'photos', *common, '--method', 'zeroshot', *flags).status == 0
        return read_rows(Path('out.csv'))

    subclass = ['--cfg-options', f'{key}.type={cls.__name__}']
    own, plain = run(*subclass), run()
    assert run(*subclass) == own != plain == run('--no-store')
