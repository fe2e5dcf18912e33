"""On any processor, the layers that suit AMD's must change nothing beyond rounding."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from small import VISION, write_clip

from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.backbones.onednn import linear, quick_linears

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason='needs oneDNN')


@pytest.fixture(autouse=True, scope='module')
def as_on_amd():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr('adaprompt_plugin.backbones.onednn.mkl_is_slow', lambda: True)
        yield


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), max_size=3), st.sampled_from([8, 256]), st.booleans())
def test_linear_equals_torchs_for_any_shape_and_layout(shape, width, has_bias):
    torch.manual_seed(0)
    x, weight = torch.randn(width, *shape).movedim(0, -1), torch.randn(width, 5).T
    bias = torch.randn(5) if has_bias else None
    exact = F.linear(x, weight, bias)
    torch.testing.assert_close(linear(x, weight, bias), exact, atol=1e-4, rtol=0)


def test_gradients_and_autocast_still_work():
    layer, x = torch.nn.Linear(256, 3), torch.randn(4, 256)
    with quick_linears():
        layer(x).sum().backward()
        with torch.no_grad(), torch.autocast('cpu'):
            assert layer(x).dtype is torch.bfloat16
    torch.testing.assert_close(layer.weight.grad, x.sum(dim=0).expand(3, -1))


def test_the_image_tower_uses_it_and_keeps_open_clips_features(tmp_path, monkeypatch):
    backbone = OpenCLIP(write_clip(tmp_path, vision_cfg=dict(VISION, width=256, head_width=64)))
    pixels = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    exact, kernel, calls = (
        backbone.clip.encode_image(backbone.normalize(pixels)),
        torch.ops.mkldnn._linear_pointwise,
        [],
    )
    monkeypatch.setattr(
        torch.ops.mkldnn, '_linear_pointwise', lambda *args: calls.append(args) or kernel(*args)
    )
    torch.testing.assert_close(backbone(pixels), exact, atol=1e-4, rtol=0)
    assert calls
