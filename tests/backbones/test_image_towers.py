"""Each kind of image tower against open_clip's own pass, on the oldest open_clip too."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from hooks import HOOKS, input_shapes, seen_by_hooks
from small import DIM, VISION, write_clip

from adaprompt_plugin import Method, UserError
from adaprompt_plugin.backbones import MMPretrainViT, OpenCLIP

IMAGES = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TOKENS = 1 + (VISION['image_size'] // VISION['patch_size']) ** 2
TOWERS = dict(
    gelu={},
    quick_gelu=dict(quick_gelu=True),
    custom_text=dict(custom_text=True),
    one_block=dict(vision_cfg=dict(VISION, layers=1)),
    layer_scale=dict(quick_gelu=True, vision_cfg=dict(VISION, ls_init_value=0.5)),
    norm_after_pooling=dict(vision_cfg=dict(VISION, no_ln_pre=True, final_ln_after_pool=True)),
    patch_dropout=dict(vision_cfg=dict(VISION, patch_dropout=0.5)),
    custom_blocks=dict(vision_cfg=dict(VISION, qk_norm=True, scale_fc=True)),
    mean_pooling=dict(vision_cfg=dict(VISION, pool_type='avg')),
    attention_pooling=dict(vision_cfg=dict(VISION, attentional_pool=True, attn_pooler_heads=2)),
    resnet=dict(vision_cfg=dict(image_size=32, layers=[1, 1, 1, 1], width=4, head_width=32)),
)


@pytest.mark.parametrize('kind', TOWERS)
def test_features_and_gradients_equal_encode_image(tmp_path, kind):
    backbone = OpenCLIP(write_clip(tmp_path, **TOWERS[kind]), chunk_size=3)
    torch.testing.assert_close(backbone(IMAGES), backbone.clip.encode_image(IMAGES))

    tuned = [parameter.requires_grad_() for parameter in backbone.norm_parameters()]
    ours, theirs = (
        torch.autograd.grad(encode(IMAGES).sin().mean(), tuned)
        for encode in (backbone, backbone.clip.encode_image)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-4)


def test_the_last_feed_forward_layer_runs_on_the_class_token_alone(tiny_clip):
    backbone = OpenCLIP(tiny_clip)
    layers = [block.mlp.c_fc for block in backbone.clip.visual.transformer.resblocks]
    split = backbone.split(1)
    for encode in (backbone, lambda images: split.tail(split.front(images))):
        tokens = [shape[:-1].numel() for shape in input_shapes(layers, partial(encode, IMAGES))]
        assert tokens == [TOKENS * len(IMAGES), len(IMAGES)]


@pytest.mark.parametrize('kind', ['gelu', 'quick_gelu'])
def test_bfloat16_is_as_near_to_float32_as_open_clips_own(tmp_path, monkeypatch, kind):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: True)
    backbone = OpenCLIP(write_clip(tmp_path, **TOWERS[kind]))
    exact = backbone(IMAGES)
    backbone.set_amp(True)
    with torch.autocast('cpu', torch.bfloat16):
        theirs = backbone.clip.encode_image(IMAGES)
    assert 0 < (backbone(IMAGES) - exact).norm() < 1.5 * (theirs - exact).norm()


@pytest.fixture(scope='module')
def tower(tmp_path_factory):
    @cache
    def tower(kind):
        name = write_clip(tmp_path_factory.mktemp(kind), **TOWERS.get(kind, {}))
        backbone = (MMPretrainViT if kind == 'mmpretrain' else OpenCLIP)(name, chunk_size=3)
        generator = torch.Generator().manual_seed(0)
        for parameter in backbone.norm_parameters():  # Some start at zero, and hide a branch.
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
        return backbone.requires_grad_()

    return tower


def test_features_have_unit_length_and_the_call_stays_raw(tower):
    backbone = tower('gelu')
    raw = backbone(IMAGES)
    assert raw.shape == (len(IMAGES), backbone.dim) and (raw.norm(dim=-1) > 1.5).all()
    assert torch.equal(backbone.features(IMAGES), F.normalize(raw, dim=-1))
    split = backbone.split(1)
    for encode in (backbone.features, lambda images: split.tail(split.front(images))):
        with pytest.raises(UserError, match='not finite'):
            encode(torch.full_like(IMAGES, 3e38))


@pytest.mark.parametrize('kind', [*TOWERS, 'mmpretrain'])
def test_the_tail_after_the_front_gives_the_features_and_their_gradients(tower, kind):
    backbone = tower(kind)
    everything = list(backbone.clip.visual.parameters())
    whole = backbone.features(IMAGES)
    expected = dict(
        zip(everything, torch.autograd.grad(whole.sin().sum(), everything), strict=True)
    )
    for blocks in range(dict(resnet=4, one_block=1).get(kind, 2) + 1):
        split = backbone.split(blocks)
        activations = split.front(IMAGES)
        features = split.tail(activations)
        assert not activations.requires_grad
        torch.testing.assert_close(features, whole, atol=1e-6, rtol=0)
        found = torch.autograd.grad(features.sin().sum(), everything, allow_unused=True)
        reached = {p: g for p, g in zip(everything, found, strict=True) if g is not None}
        assert reached.keys() == set(split.parameters())
        assert reached.keys() & set(backbone.norm_parameters()) == set(split.norm_parameters())
        for parameter, gradient in reached.items():
            torch.testing.assert_close(gradient, expected[parameter], atol=1e-5, rtol=1e-4)


def test_the_tail_is_the_last_blocks_and_the_head(tower):
    backbone = tower('gelu')
    names = {parameter: name for name, parameter in backbone.clip.visual.named_parameters()}
    layers = [names[p].rpartition('.')[0] for p in backbone.split(1).norm_parameters()[::2]]
    assert layers == ['transformer.resblocks.1.ln_1', 'transformer.resblocks.1.ln_2', 'ln_post']


@pytest.mark.parametrize('kind', ['gelu', 'resnet', 'mmpretrain'])
def test_a_split_adds_no_keys_and_is_copied_with_its_method(tower, kind):
    model = Method(tower(kind))
    keys = list(model.state_dict())
    model.split = model.backbone.split(1)
    assert list(model.state_dict()) == keys

    tokenizer, before = model.backbone.text.tokenizer, model.backbone.features(IMAGES)
    twin = copy.deepcopy(model, {id(tokenizer): tokenizer})
    assert set(twin.split.parameters()) < set(twin.parameters())
    for parameter in twin.backbone.norm_parameters():
        parameter.data += 0.5
    changed = twin.split.tail(twin.split.front(IMAGES))
    torch.testing.assert_close(changed, twin.backbone.features(IMAGES))
    torch.testing.assert_close(model.split.tail(model.split.front(IMAGES)), before)
    assert not torch.allclose(changed, before, atol=1e-3)


def test_a_split_runs_under_amp(tmp_path, monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: True)
    backbone = OpenCLIP(write_clip(tmp_path, quick_gelu=True))
    split, exact = backbone.split(1), backbone.features(IMAGES)
    backbone.set_amp(True)
    assert 0 < (split.tail(split.front(IMAGES)) - exact).abs().max() < 0.02


def test_a_split_that_cannot_be_made_is_refused(tower, tmp_path):
    with pytest.raises(UserError, match='has 2 blocks, not 3'):
        tower('gelu').split(3)
    with pytest.raises(UserError, match='blocks must be a whole number'):
        tower('gelu').split(-1)
    timm = dict(timm_model_name='test_resnet', timm_pool='avg', image_size=32)
    backbone = OpenCLIP(write_clip(tmp_path, vision_cfg=timm))
    assert backbone.features(IMAGES).shape == (len(IMAGES), DIM)
    with pytest.raises(UserError, match=r'\(TimmModel\) cannot be split'):
        backbone.split(1)


@pytest.mark.filterwarnings('ignore:.*[bB]ackward hook')
@pytest.mark.parametrize('hook', HOOKS)
def test_a_hook_on_any_module_gets_the_tensors_of_open_clips_own_pass(tower, hook):
    backbone, images, fired = tower('quick_gelu'), IMAGES[:3].clone().requires_grad_(), set()
    for name, module in backbone.clip.visual.named_modules():
        ours, theirs = (
            seen_by_hooks(module, hook, lambda encode=encode: encode(images).sum().backward())
            for encode in (backbone, backbone.clip.encode_image)
        )
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        fired |= {name} if ours else set()
    assert {'', 'transformer', 'transformer.resblocks.1', 'transformer.resblocks.1.mlp'} < fired


@torch.no_grad()  # As in the front: attention may take another kernel with gradients.
def test_hooks_on_the_blocks_fire_in_a_split_too(tower):
    backbone, images = tower('quick_gelu'), IMAGES[:3]
    split = backbone.split(1)
    for block in backbone.clip.visual.transformer.resblocks:
        ours = seen_by_hooks(block, 'forward_hook', lambda: split.tail(split.front(images)))
        theirs = seen_by_hooks(block, 'forward_hook', lambda: backbone.clip.encode_image(images))
        assert len(ours) == 2
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize('hook', HOOKS)
def test_a_backbone_is_watched_while_it_or_its_image_tower_has_a_hook(tiny_clip, hook):
    backbone = OpenCLIP(tiny_clip)
    for name, watched in {'': True, 'clip.visual.ln_pre': True, 'clip.ln_final': False}.items():
        with getattr(backbone.get_submodule(name), f'register_{hook}')(lambda *_: None):
            assert backbone.watched == watched
        assert not backbone.watched
