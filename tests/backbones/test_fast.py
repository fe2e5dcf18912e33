"""`--fast`: near the plain features, said in the record, and given up where it would not pay."""

import copy
import csv
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from open_clip.timm_model import TimmModel
from PIL import Image
from safetensors.torch import load_file, save_file
from small import TEXT, VISION, pictures, write_clip
from timm.models import VisionTransformer
from torchvision.transforms.functional import pil_to_tensor

from adaprompt_plugin import AdaPromptInferencer
from adaprompt_plugin.backbones import Backbone, OpenCLIP
from adaprompt_plugin.backbones.fast.calibration import calibrate
from adaprompt_plugin.backbones.fast.int8 import Int8Linear, cpu_has_int8, quantise, smoothing_for
from adaprompt_plugin.backbones.fast.merging import merge_by_class_token, merge_by_registers
from adaprompt_plugin.backbones.text.sampled_gradient import draw
from adaprompt_plugin.datasets.wordnet import class_names
from adaprompt_plugin.images.decoding import read_image
from adaprompt_plugin.utils.devices import cpu_has_bfloat16
from adaprompt_plugin.utils.files import features_dir

pytestmark = pytest.mark.skipif(not cpu_has_int8(), reason='the int8 kernels are for x86')
WIDE = dict(VISION, patch_size=4, width=256, head_width=64, layers=4)
INT8, AMX, MERGED = 'int8', 'AMX bfloat16', ', tokens merged'
HAS_AMX = 'adaprompt_plugin.backbones.fast.quick_blocks.cpu_has_amx'
PIXELS = torch.from_numpy(pictures(np.arange(11))).permute(0, 3, 1, 2)


@pytest.fixture(autouse=True)
def on_a_plain_cpu(monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: False)
    monkeypatch.setattr(HAS_AMX, lambda: False)


@pytest.fixture
def on_amx(monkeypatch):
    """With AVX-512 alone, oneDNN does the same arithmetic slowly."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip('oneDNN has no bfloat16 on this processor')
    monkeypatch.setattr(HAS_AMX, lambda: True)


@pytest.fixture
def without_bfloat16(monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.backbones.fast.int8.cpu_has_bfloat16', lambda: False)


@pytest.fixture(scope='module')
def wide_clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp('wide'), vision_cfg=WIDE)


def fast(name):
    (backbone := OpenCLIP(name)).set_fast(True, may_merge_tokens=True)
    return backbone


def test_features_are_near_the_plain_ones_in_any_batch_and_in_a_copy(wide_clip):
    plain, backbone = OpenCLIP(wide_clip).features(PIXELS), fast(wide_clip)
    features = backbone.features(PIXELS)

    assert (backbone.precision, backbone.speed_settings) == ('int8', dict(fast=INT8 + MERGED))
    assert 0.99 < (features * plain).sum(dim=-1).min() < 1 - 1e-6
    alone = torch.cat([copy.deepcopy(backbone).features(one) for one in PIXELS[:3].split(1)])
    torch.testing.assert_close(alone, features[:3], atol=1e-5, rtol=0)
    backbone.set_fast(False)
    assert torch.equal(backbone.features(PIXELS), plain)


def test_a_new_revision_retires_only_the_fast_cached_features(wide_clip, monkeypatch):
    plain, backbone = OpenCLIP(wide_clip), fast(wide_clip)
    backbone(PIXELS)
    keys = plain.feature_key(), backbone.feature_key()
    monkeypatch.setattr('adaprompt_plugin.backbones.base.REVISION', 0)
    assert plain.feature_key() == keys[0]
    assert backbone.feature_key() != keys[1]


@pytest.mark.parametrize('quick_gelu', [False, True])
def test_amx_runs_both_towers_in_bfloat16(on_amx, tmp_path, quick_gelu):
    name = write_clip(
        tmp_path,
        vision_cfg=dict(WIDE, patch_size=8),
        text_cfg=dict(TEXT, width=256),
        quick_gelu=quick_gelu,
    )
    options = dict(classes=[f'thing {n}' for n in range(400)], backbone=name, device='cpu')
    plain, quick = (AdaPromptInferencer('zeroshot', fast=f, **options).model for f in (False, True))
    features = quick.backbone.features(PIXELS)

    assert quick.backbone.speed_settings == dict(fast=AMX)
    assert torch.equal(copy.deepcopy(quick.backbone).features(PIXELS), features)
    assert 0 < (features - plain.backbone.features(PIXELS)).norm(dim=-1).max() < 0.03
    assert 0 < (quick.prompts.untouched - plain.prompts.untouched).norm(dim=-1).max() < 0.03


@pytest.mark.usefixtures('without_bfloat16')
@pytest.mark.parametrize('floor', [None, -0.17])
@pytest.mark.parametrize('extreme', [False, True])
def test_an_int8_layer_survives_outlying_tokens_and_the_largest_products(floor, extreme):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(40, 64, generator=generator), torch.randn(2, 5, 64, generator=generator)
    if extreme:  # Sums of these overflow 16 bits, unless the weights leave room.
        weight, x = weight.sign().abs(), x.sign().abs()
    x[0, 2] *= 1000
    x, bias = F.gelu(x) if floor else x, torch.arange(40.0) / 10
    ours, exact = Int8Linear(weight, bias, *quantise(weight), floor)(x), F.linear(x, weight, bias)

    assert ((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.03
    torch.testing.assert_close(ours[:, 0], exact[:, 0], atol=1e-4, rtol=1e-5)


@pytest.mark.skipif(not cpu_has_bfloat16(), reason='this processor has no bfloat16')
def test_in_bfloat16_a_class_token_is_still_spared_the_eight_bits():
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(40, 64, generator=generator), torch.randn(2, 5, 64, generator=generator)
    x[..., 0], weight[:, 0] = 1000, 0  # In int8, this channel leaves the others no bits.
    ours, exact = Int8Linear(weight, torch.zeros(40), *quantise(weight))(x), F.linear(x, weight)

    errors = (ours - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors[:, 0].max() < 2**-7 and errors[:, 1:].min() > 0.5


def test_an_int8_layer_adds_no_error_for_activations_that_are_zero():
    weight = 1 + torch.randn(40, 1024, generator=torch.Generator().manual_seed(0))
    x = torch.zeros(1, 50, 1024)
    x[..., 0] = torch.linspace(0, 200, 50)
    layer = Int8Linear(weight, torch.zeros(40), *quantise(weight), -0.17, class_token=False)
    exact = F.linear(x, weight)
    assert ((layer(x) - exact).norm(dim=-1) <= 0.03 * exact.norm(dim=-1) + 1e-3).all()


@pytest.mark.usefixtures('without_bfloat16')
def test_smoothing_saves_the_small_channels_of_an_int8_layer_from_a_large_one():
    generator = torch.Generator().manual_seed(0)
    weight, x = (
        torch.randn(40, 64, generator=generator),
        torch.randn(2, 50, 64, generator=generator),
    )
    x[..., 0], x[..., 1], weight[:, :2] = 100 * x[..., 0], 500, weight[:, :2] / 100
    exact, errors = F.linear(x[1:], weight), []
    for smoothing in None, smoothing_for(weight, x[:1]):
        layer = Int8Linear(
            weight, torch.zeros(40), *quantise(weight, smoothing), smoothing=smoothing
        )
        errors.append(((ours := layer(x[1:])) - exact).norm() / exact.norm())
        torch.testing.assert_close(ours[:, 0], exact[:, 0], atol=1e-4, rtol=1e-5)
    assert errors[0] > 0.3 and errors[1] < 0.03


@pytest.mark.parametrize(
    ('merge', 'whole'),
    [
        (merge_by_class_token, 1),
        *((partial(merge_by_registers, registers=n, norm=torch.clone), n) for n in (0, 3)),
    ],
)
@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 30), st.integers(2, 30))
def test_merging_keeps_the_special_tokens_and_counts_every_patch(
    merge, whole, seed, different, count
):
    count = max(count, whole + 1)
    generator = torch.Generator().manual_seed(seed)
    kinds = torch.randint(different, (31,), generator=generator)
    x = torch.randn(2, different, 16, generator=generator)[:, kinds]
    sizes = F.pad(torch.randint(1, 4, (2, 30), generator=generator), (1, 0), value=1).float()
    merged, totals = merge(
        x, sizes, torch.randn(2, 1, 31, 16, generator=generator), x[:, None], count
    )

    assert merged.shape == (2, count, 16) and merged.isfinite().all() and totals.min() >= 1
    assert torch.equal(totals.sum(dim=1), sizes.sum(dim=1))
    assert torch.equal(totals[:, :whole], sizes[:, :whole])
    torch.testing.assert_close(merged[:, :whole], x[:, :whole])
    if count >= different + whole:  # There is room for each kind, so only copies are merged.
        sums = [(n[..., None] * tokens).sum(dim=1) for n, tokens in ((totals, merged), (sizes, x))]
        torch.testing.assert_close(*sums, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('heeded', [[1, 2], [3, 4]])
def test_the_tokens_that_the_class_token_heeds_stay_apart(heeded):
    x = torch.tensor([[1.0, 1, 1], [1, 0, 0.1], [1, 0, -0.1], [0, 1, 0.1], [0, 1, -0.1]])
    attention = torch.tensor([[0.1, 0.01, 0.02, 0.03, 0.04]])
    attention[0, heeded] += 0.4
    query, key = torch.ones(1, 1, 5, 1), attention.log().view(1, 1, 5, 1)
    (merged,), _ = merge_by_class_token(x[None], torch.ones(1, 5), query, key, 4)
    assert (torch.cdist(x, merged).amin(dim=1) < 1e-3).nonzero()[:, 0].tolist() == [0, *heeded]


def test_a_merged_token_counts_for_all_its_patches(tmp_path):
    """Without positions, patches of one colour are equal, and merging them must change nothing."""
    backbone = fast(write_clip(tmp_path, vision_cfg=dict(WIDE, patch_size=2)))
    backbone.clip.visual.positional_embedding.zero_()
    images = torch.ones(1, 3, 32, 32)
    images[..., :2, :6] = -1
    merging, whole = (tower(images) for tower in backbone.fast_towers())
    assert (merging - whole).norm() < 0.005 * whole.norm()


@pytest.fixture(scope='module')
def wide_features(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp('timm'), embed_dim=256)


def with_timm_vit(name, global_pool='map', class_token=False, **options):
    loaded, sizes = OpenCLIP(name), dict(img_size=32, patch_size=2, embed_dim=256, num_heads=4)
    torch.manual_seed(0)
    tower = TimmModel('test_vit', 256, pool='', proj='none')
    tower.trunk = VisionTransformer(
        **sizes, depth=4, num_classes=0, global_pool=global_pool, class_token=class_token, **options
    )
    loaded.clip.visual = tower.eval().requires_grad_(False)
    loaded.set_fast(True, may_merge_tokens=True)
    return loaded


@pytest.mark.parametrize(
    ('options', 'tower'),
    [
        ({}, INT8 + MERGED),
        (dict(act_layer='gelu_tanh', init_values=0.5), INT8 + MERGED),
        (dict(global_pool='avg'), INT8),
        (dict(class_token=True, reg_tokens=2), INT8),
        (dict(global_pool='token', class_token=True, pre_norm=True, act_layer='quick_gelu'), INT8),
        (dict(qk_norm=True), 'the plain tower'),
        (dict(qkv_bias=False), 'the plain tower'),
        (dict(act_layer='silu'), 'the plain tower'),
    ],
)
def test_timms_vit_is_near_its_plain_features_in_any_batch(wide_features, options, tower):
    backbone, pixels = with_timm_vit(wide_features, **options), PIXELS[:3]
    features = backbone.features(pixels)
    plain = F.normalize(backbone.clip.encode_image(backbone.normalize(pixels)))

    assert backbone.speed_settings == dict(fast=tower)
    assert (features * plain).sum(dim=-1).min() > 0.995
    alone = copy.deepcopy(backbone).features(pixels[1:2])
    torch.testing.assert_close(alone, features[1:2], atol=1e-5, rtol=0)


def test_attention_pooling_counts_a_merged_token_for_all_its_patches(wide_features):
    backbone = with_timm_vit(wide_features)
    backbone.clip.visual.trunk.pos_embed.zero_()
    images = torch.ones(1, 3, 32, 32)
    images[..., :2, :6] = -1
    merging, whole = (tower(images) for tower in backbone.fast_towers())
    assert (merging - whole).norm() < 0.005 * whole.norm()


def test_a_position_that_draws_attention_in_any_image_is_a_register(wide_features):
    vit = with_timm_vit(wide_features).clip.visual.trunk
    assert calibrate(vit)['registers'] == []
    qkv = vit.blocks[1].attn.qkv
    # In every head, all queries look for the channel that two positions have.
    vit.pos_embed[0, [7, 90], 0], qkv.bias[:256:64], qkv.weight[256:512:64, 0] = 100, 5, 1
    assert calibrate(vit)['registers'] == [7, 90]


def test_timms_tower_is_calibrated_once_and_again_for_other_weights(wide_features):
    vit = (backbone := with_timm_vit(wide_features)).clip.visual.trunk
    del vit.blocks[1:]

    def encoded():
        return next(backbone.fast_towers())(backbone.normalize(PIXELS[:1]))

    first = encoded()
    written = {path: path.stat().st_mtime_ns for path in features_dir().glob('*.tower')}
    assert torch.equal(encoded(), first)
    assert written and written == {path: path.stat().st_mtime_ns for path in written}

    vit.blocks[0].norm1.bias[0] = 3
    changed = encoded()
    shutil.rmtree(features_dir())
    assert torch.equal(encoded(), changed)


def test_amx_runs_timms_vit(on_amx, wide_features):
    features = (backbone := with_timm_vit(wide_features)).features(PIXELS[:3])
    assert backbone.speed_settings == dict(fast=AMX + MERGED)
    backbone.set_fast(False)
    assert (features * backbone.features(PIXELS[:3])).sum(dim=-1).min() > 0.99


def test_an_unmasked_text_tower_runs_even_a_few_texts_in_int8_and_caches_them_apart(tmp_path):
    text_cfg = dict(TEXT, width=256, no_causal_mask=True, pool_type='last')
    name = write_clip(tmp_path, custom_text=True, text_cfg=text_cfg)
    options = dict(classes=['cat', 'dog'], backbone=name, device='cpu')
    plain, quick = (
        AdaPromptInferencer('zeroshot', fast=on, **options).model.prompts.untouched
        for on in (False, True)
    )
    assert 1e-4 < (quick - plain).norm(dim=-1).max() < 0.05


def test_if_merging_strays_the_tower_keeps_its_tokens(wide_clip, monkeypatch, warned):
    monkeypatch.setattr('adaprompt_plugin.backbones.fast.vits.LEAST_MERGED_COSINE', 1)
    (backbone := fast(wide_clip))(PIXELS)
    assert backbone.speed_settings == dict(fast=INT8)
    assert any(f'{MERGED}", since its features differ' in line for line in warned)


@pytest.mark.parametrize(
    ('method', 'tower'),
    [('auto', INT8 + MERGED), ('adaprompt', INT8 + MERGED), ('zeroshot', INT8), ('tda', INT8)],
)
def test_tokens_are_merged_only_for_a_method_that_bears_it(wide_clip, method, tower):
    options = dict(classes=['a', 'b'], backbone=wide_clip, device='cpu', fast=True)
    (backbone := AdaPromptInferencer(method, **options).model.backbone)(PIXELS)
    assert backbone.speed_settings == dict(fast=tower)


def test_amx_merges_tokens_too(on_amx, wide_clip):
    features = (backbone := fast(wide_clip)).features(PIXELS)
    assert backbone.speed_settings == dict(fast=AMX + MERGED)
    assert (features * OpenCLIP(wide_clip).features(PIXELS)).sum(dim=-1).min() > 0.99


def test_the_built_tower_is_cached_and_made_again_if_damaged(wide_clip, adaprompt):
    first = fast(wide_clip)(PIXELS)
    (path,) = features_dir().glob('*.tower')
    whole, written = path.read_bytes(), path.stat().st_mtime_ns
    assert torch.equal(fast(wide_clip)(PIXELS), first) and path.stat().st_mtime_ns == written

    path.write_bytes(whole[:9000] + bytes(50000) + whole[59000:])
    assert torch.equal(fast(wide_clip)(PIXELS), first)
    assert f'{len(whole) / 1e6:.2f} MB' in adaprompt('store', '--clear').out and not path.exists()


def test_changed_weights_do_not_reach_the_cached_tower_of_the_first(wide_clip):
    (changed := fast(wide_clip)).clip.visual.transformer.resblocks[0].mlp.c_fc.weight.mul_(1.1)
    changed(PIXELS)
    after = fast(wide_clip)(PIXELS)
    shutil.rmtree(features_dir())
    assert torch.equal(fast(wide_clip)(PIXELS), after)


def test_smaller_images_take_the_plain_tower(wide_clip):
    (backbone := fast(wide_clip))(PIXELS)
    smaller = PIXELS[..., :24, :24]
    assert torch.equal(backbone(smaller), OpenCLIP(wide_clip)(smaller))


def test_a_backbone_may_be_moved_before_it_has_a_model():
    assert not Backbone().to('cpu').float().fast


def test_an_open_image_may_come_several_times(wide_clip, tmp_path):
    Image.fromarray(pictures([1])[0]).resize((2000, 1500)).save(tmp_path / 'big.jpg')
    inferencer = AdaPromptInferencer('zeroshot', classes=['a', 'b'], backbone=wide_clip, fast=True)
    for _ in range(5):
        scores = [r['pred_score'] for r in inferencer([Image.open(tmp_path / 'big.jpg')] * 4)]
        assert scores == pytest.approx(scores[:1] * 4)


def test_taught_state_knows_its_images_under_either_tower(wide_clip, tmp_path):
    taught = AdaPromptInferencer('auto', classes=['a', 'b'], backbone=wide_clip, fast=True)
    taught.teach(PIXELS[:2], ['a', 'b'])
    taught.save(state := tmp_path / 'state.pth')
    for on in (True, False):
        results = AdaPromptInferencer.from_state(state, fast=on)(PIXELS[:2], adapt=False)
        assert [(r['pred_class'], r['pred_score']) for r in results] == [('a', 1), ('b', 1)]


def test_a_text_tower_that_strays_in_int8_stays_in_float(tmp_path, warned):
    name = write_clip(tmp_path, text_cfg=dict(TEXT, width=256))
    add_outliers(tmp_path, 'transformer', TEXT['layers'])
    options = dict(classes=[f'thing {n}' for n in range(400)], backbone=name)
    models = [AdaPromptInferencer('zeroshot', fast=on, **options).model for on in (False, True)]
    assert torch.equal(*(model.prompts.untouched for model in models))
    assert any('keeps the text tower in float' in line for line in warned)


def add_outliers(folder, transformer, layers):
    """One huge channel that no layer reads leaves the others no bits."""
    weights = load_file(file := folder / 'open_clip_model.safetensors')
    for block in (f'{transformer}.resblocks.{i}.' for i in range(layers)):
        weights[block + 'ln_1.bias'][0] = 1e4
        weights[block + 'attn.in_proj_weight'][:, 0] = 0
    save_file(weights, file)


def run(adaprompt, folder, config, backbone, data_root, *flags):
    data = ['--data-root', data_root, '--corruptions', 'fog', '--limit', 12]
    outcome = adaprompt('test', config, '--backbone', backbone, *data, '--work-dir', folder, *flags)
    assert outcome.status == 0, outcome.err
    return json.loads((folder / 'results.json').read_text()), outcome.out + outcome.err


@pytest.mark.skipif(torch.cuda.is_available(), reason='a GPU has another tower')
class TestCommands:
    def test_the_record_names_the_tower_and_the_cache_keeps_it_apart(
        self, adaprompt, wide_clip, data_root, tmp_path
    ):
        runs = [('auto', '--fast'), ('auto',), ('zeroshot', '--fast'), ('auto', '--fast')]
        records = [
            run(adaprompt, tmp_path / str(i), f'{name}_cifar10c', wide_clip, data_root, *flags)[0]
            for i, (name, *flags) in enumerate(runs)
        ]
        assert [record['stored_images'] for record in records] == [0, 0, 0, 12]
        towers = [record['settings'].get('fast') for record in records]
        assert towers == [INT8 + MERGED, None, INT8, INT8 + MERGED]
        assert [r['settings']['precision'] for r in records] == ['int8', 'float32', 'int8', 'int8']

    @pytest.mark.parametrize('case', ['would be quicker', 'differ', 'tunes it'])
    def test_it_falls_back_with_a_notice_and_predicts_as_without_it(
        self, adaprompt, tiny_clip, data_root, tmp_path, case
    ):
        name, config = tiny_clip, 'tent_cifar10c' if case == 'tunes it' else 'zeroshot_cifar10c'
        if case == 'differ':
            name = write_clip(tmp_path / 'clip', vision_cfg=dict(WIDE, patch_size=8))
            add_outliers(tmp_path / 'clip', 'visual.transformer', WIDE['layers'])
        plain, _ = run(adaprompt, tmp_path / 'plain', config, name, data_root)
        record, said = run(adaprompt, tmp_path / 'fast', config, name, data_root, '--fast')

        assert case in said and record['settings']['fast'] == 'the plain tower'
        assert record['settings']['precision'] == 'float32'
        assert record['calibration_error'] == plain['calibration_error']

    def test_predict_equals_the_inferencer_and_passes_over_bad_first_files(
        self, adaprompt, wide_clip, tmp_path
    ):
        (folder := tmp_path / 'images').mkdir()
        for index, picture in enumerate(pictures(np.arange(9))):
            Image.fromarray(picture).resize((400, 300)).save(folder / f'{index}.jpg')
        for index in range(5):
            (folder / f'{index}.jpg').write_bytes(b'nothing')
        out, report = tmp_path / 'out.csv', tmp_path / 'report.json'
        flags = ['--method', 'zeroshot', '--backbone', wide_clip, '--keep-order', '--fast']
        files = ['--out', out, '--report', report]
        assert adaprompt('predict', folder, '--classes', 'cat', 'dog', *flags, *files).status == 3

        assert json.loads(report.read_text())['fast'] == INT8
        rows = list(csv.DictReader(out.read_text('utf-8-sig').splitlines()))
        written, scores = [float(row['confidence']) for row in rows], {}
        for on in (True, False):
            options = dict(classes=['cat', 'dog'], backbone=wide_clip, fast=on)
            results = AdaPromptInferencer('zeroshot', **options)(folder, skip_unreadable=True)
            scores[on] = [result['pred_score'] for result in results[5:]]
        assert written == pytest.approx(scores[True], abs=1e-4)
        assert scores[True] != scores[False]


def test_a_large_jpeg_is_decoded_smaller_and_still_upright(tmp_path):
    image = Image.fromarray(pictures([3])[0]).resize((1600, 1200), Image.Resampling.BICUBIC)
    (exif := Image.Exif())[274] = 6
    for name in ('turned.jpg', 'turned.png'):
        image.save(tmp_path / name, exif=exif)
    whole, small = (read_image(tmp_path / 'turned.jpg', needed_side=side) for side in (None, 160))

    assert (whole.size, small.size) == ((1200, 1600), (300, 400))
    assert np.abs(np.asarray(small, int) - np.asarray(whole.reduce(4))).mean() < 3
    assert read_image(tmp_path / 'turned.png', needed_side=160).size == (1200, 1600)


def test_stages_are_fitted_less_often_on_a_long_stream(tiny_clip):
    features = F.normalize(torch.randn(2560, 32, generator=torch.Generator().manual_seed(0)))
    options = dict(classes=['cat', 'dog'], backbone=tiny_clip)
    models = [AdaPromptInferencer('auto', fast=on, **options).model for on in (False, True)]
    early = [[model.step(batch) for batch in features[:1024].split(64)] for model in models]
    assert all(map(torch.equal, *early))
    for model in models:
        model.updates = 0
        for batch in features[1024:].split(64):
            model.step(batch)
    assert models[0].updates == 24 and 8 <= models[1].updates <= 12


@pytest.mark.parametrize(('width', 'error'), [(32, 0.05), (256, 0.15)])
def test_many_texts_get_an_estimate_of_their_gradient(tmp_path, width, error):
    backbone = write_clip(tmp_path, text_cfg=dict(TEXT, width=width))
    classes = [f'{name} {i}' for i, name in enumerate(class_names('imagenet', 'lemma')[:200])]
    features = F.normalize(torch.randn(8, 32, generator=torch.Generator().manual_seed(0)))
    results, options = [], dict(classes=classes, backbone=backbone)
    for on in (False, True):
        prompts = AdaPromptInferencer('adaprompt', fast=on, **options).model.prompts
        logits = 100 * features.to(prompts.context) @ (text := prompts()).mT
        loss = -logits.log_softmax(dim=-1)[..., 0].sum()
        results.append((text.detach(), torch.autograd.grad(loss, prompts.context)[0].flatten()))
    (text, exact), (fast_text, estimate) = results

    assert torch.equal(fast_text, text) == (width == 32)  # The wider tower runs in int8.
    assert (fast_text * text).sum(dim=-1).mean() > 0.999
    assert 0 < (estimate - exact).norm() < error * exact.norm()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(0, 3))
def test_a_sample_has_the_large_rows_and_stands_for_the_sum(seed, spread):
    sizes = (spread * torch.randn(900, generator=torch.Generator().manual_seed(seed))).exp()
    rows, weights = draw(sizes, 100)

    assert 80 <= len(rows) <= 100
    assert set((sizes > sizes.sum() / 100).nonzero()[:, 0].tolist()) <= set(rows.tolist())
    assert float(sizes[rows].double() @ weights) == pytest.approx(float(sizes.sum()), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(('name', 'tower'), [('ViT-B-32', INT8), ('ViT-B-16', INT8 + MERGED)])
def test_on_clip_it_keeps_the_features_of_real_photographs(yardstick, name, tower):
    paths = np.load(yardstick.parent / 'real/features/caltech101.npz')['paths'][:16]
    backbone = OpenCLIP(name, 'openai')
    images = [np.array(backbone.fit(read_image(yardstick.parent / 'real' / p))) for p in paths]
    plain = backbone.features(pixels := torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2))
    backbone.set_fast(True, may_merge_tokens=True)
    features = backbone.features(pixels)

    assert backbone.speed_settings == dict(fast=tower)
    assert (features * plain).sum(dim=-1).mean() > 0.995
    torch.testing.assert_close(backbone.features(pixels[5:6]), features[5:6], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_on_clip_amx_keeps_the_features_too(on_amx, yardstick):
    backbone = OpenCLIP('ViT-B-32', 'openai')
    paths = sorted(yardstick.parent.glob('real/pacs/photo/dog/*'))[:16]
    pixels = torch.stack([pil_to_tensor(backbone.fit(read_image(path))) for path in paths])
    plain = backbone.features(pixels)
    backbone.set_fast(True)

    assert (backbone.features(pixels) * plain).sum(dim=-1).min() > 0.998
    assert backbone.speed_settings == dict(fast=AMX)
