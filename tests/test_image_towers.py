"""Each kind of image tower against open_clip's own pass, on the oldest open_clip too."""

import pytest
import torch
from small import VISION, write_clip

from adaprompt_plugin.backbones import OpenCLIP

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
    backbone, tokens = OpenCLIP(tiny_clip), []
    for block in backbone.clip.visual.transformer.resblocks:
        block.mlp.c_fc.register_forward_hook(lambda _, __, out: tokens.append(out[..., 0].numel()))
    backbone(IMAGES)
    assert tokens == [TOKENS * len(IMAGES), len(IMAGES)]


@pytest.mark.parametrize('kind', ['gelu', 'quick_gelu'])
def test_bfloat16_is_as_near_to_float32_as_open_clips_own(tmp_path, monkeypatch, kind):
    monkeypatch.setattr('adaprompt_plugin.backbones.open_clip.cpu_has_bfloat16', lambda: True)
    backbone = OpenCLIP(write_clip(tmp_path, **TOWERS[kind]))
    exact = backbone(IMAGES)
    backbone.set_amp(True)
    with torch.autocast('cpu', torch.bfloat16):
        theirs = backbone.clip.encode_image(IMAGES)
    assert 0 < (backbone(IMAGES) - exact).norm() < 1.5 * (theirs - exact).norm()
