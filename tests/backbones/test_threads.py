"""On a CPU, chunks of images are encoded side by side, and nothing but the time tells."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from small import VISION, write_clip
from torch.utils.flop_counter import FlopCounterMode

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.backbones.fast.int8 import cpu_has_int8

IMAGES = torch.randn(17, 3, 224, 224, generator=torch.Generator().manual_seed(0))
TWO_CHUNKS = IMAGES[:16]


@pytest.fixture(scope='module')
def name(tmp_path_factory):
    vision = dict(VISION, image_size=224, patch_size=28, width=256, head_width=64, layers=3)
    return write_clip(tmp_path_factory.mktemp('full_size'), vision_cfg=vision)


@pytest.fixture
def backbone(name):
    return OpenCLIP(name)


@pytest.fixture(autouse=True)
def two_threads(backbone):
    """After the model is loaded, which takes two threads long on a busy machine."""
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def teams(monkeypatch):
    """For each chunk: whether the caller's thread encodes it, with how many, and under autocast."""
    seen, convolve = [], F.conv2d

    def spy(*args):
        own = threading.current_thread() is threading.main_thread()
        seen.append((own, torch.get_num_threads(), torch.is_autocast_enabled('cpu')))
        return convolve(*args)

    monkeypatch.setattr(F, 'conv2d', spy)
    return seen


def threads_now_and_later():
    with ThreadPoolExecutor(1) as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(
    ('threads', 'images', 'own', 'team'),
    [(2, 16, False, 1), (4, 16, False, 2), (3, 16, True, 3), (2, 9, True, 2)],
)
def test_threads_split_up_where_they_get_equal_work(backbone, teams, threads, images, own, team):
    torch.set_num_threads(threads)
    with torch.inference_mode():
        features = backbone(IMAGES[:images])
    assert teams == [(own, team, False)] * 2
    assert threads_now_and_later() == (threads, threads)
    wanted = backbone.clip.encode_image(IMAGES[:images])
    torch.testing.assert_close(features, wanted, atol=1e-5, rtol=0)


def test_teams_keep_mixed_precision(backbone, teams, monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: True)
    backbone.set_amp(True)
    assert backbone(TWO_CHUNKS).dtype is torch.float32
    assert teams == [(False, 1, True)] * 2


@pytest.mark.skipif(not cpu_has_int8(), reason='the int8 kernels are for x86')
def test_teams_share_a_fast_tower(backbone):
    backbone.set_fast(True)
    features = backbone.features(TWO_CHUNKS)
    assert backbone.fast_tower
    torch.set_num_threads(1)
    assert (features * backbone.features(TWO_CHUNKS)).sum(dim=-1).min() > 0.9999


def test_a_hook_a_chunk_size_or_a_gradient_keeps_one_chunk_at_a_time(backbone, teams):
    with backbone.clip.visual.ln_post.register_forward_hook(lambda *_: None):
        backbone(TWO_CHUNKS)
    assert backbone(TWO_CHUNKS.clone().requires_grad_()).requires_grad
    backbone.chunk_size = 8
    backbone(TWO_CHUNKS)
    assert teams == [(True, 2, False)] * 6


@pytest.mark.filterwarnings('ignore')
def test_a_tracer_and_a_counter_see_every_chunk(backbone):
    traced = torch.jit.trace(backbone, TWO_CHUNKS, check_trace=False)
    torch.testing.assert_close(traced(IMAGES[1:]), backbone(IMAGES[1:]), atol=1e-5, rtol=0)

    def operations(images):
        with FlopCounterMode(display=False) as counter:
            backbone(images)
        return counter.get_total_flops()

    assert operations(TWO_CHUNKS) == 2 * operations(IMAGES[:8]) > 0


@pytest.mark.parametrize(
    'observer',
    [
        torch.profiler.profile,
        torch.overrides.BaseTorchFunctionMode,
        lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        lambda: torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None),
    ],
)
def test_an_observer_keeps_the_work_in_its_thread(backbone, teams, observer):
    with observer():
        backbone(TWO_CHUNKS)
    assert teams == [(True, 2, False)] * 2


@pytest.mark.filterwarnings('ignore')
def test_vmap_works(backbone):
    mapped = torch.vmap(backbone)(TWO_CHUNKS[None])
    torch.testing.assert_close(mapped[0], backbone(TWO_CHUNKS), atol=1e-5, rtol=0)


def test_a_programs_own_thread_is_not_split(backbone, teams):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(backbone, TWO_CHUNKS).result()
    assert teams == [(False, 2, False)] * 2


def test_a_team_out_of_memory_gives_advice_and_its_threads_back(backbone, monkeypatch):
    monkeypatch.setattr(F, 'conv2d', lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r'model\.backbone\.chunk_size'):
        backbone(TWO_CHUNKS)
    assert threads_now_and_later() == (2, 2)
