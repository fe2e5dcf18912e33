"""`auto_tower`: its filters, its tuning, its budget, and starting again."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from PIL import Image
from simulated_cuda import CUDA, simulated_cuda
from small import VISION, build_method, pictures, write_clip

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.methods.auto import self_training
from adaprompt_plugin.methods.auto.filters import FILTERS, blur
from adaprompt_plugin.methods.auto.own_size import at_height, own_height
from adaprompt_plugin.methods.auto.symptoms import SYMPTOMS, symptoms

LABELS = np.random.default_rng(0).integers(10, size=640)


def as_pixels(arrays):
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)


def enlarged(arrays, side):
    return as_pixels(
        [Image.fromarray(a).resize((side, side), Image.BICUBIC) for a in arrays]
    ).float()


CLEAN = as_pixels(pictures(LABELS))
_draws = torch.rand(CLEAN.shape, generator=torch.Generator().manual_seed(0))
SPECKLED = torch.where(_draws < 0.3, 255 * (_draws < 0.15), CLEAN).byte()


@pytest.fixture
def make(fitted_clip):
    return lambda **options: build_method(
        'auto_tower', fitted_clip, CLASSES, broad_templates=False, **options
    )


def play(model, pixels, batch_size=64):
    return torch.cat([model.step(batch) for batch in pixels.split(batch_size)])


def accuracy(logits):
    return np.mean(logits.argmax(dim=-1).numpy() == LABELS[: len(logits)])


def is_untouched(model):
    return all(
        map(
            torch.equal,
            model.backbone.parameters(),
            OpenCLIP(model.backbone.identity['name']).parameters(),
        )
    )


@settings(max_examples=8)
@given(st.integers(10, 100))
def test_the_size_before_enlarging_is_found(side):
    arrays = np.random.default_rng(side).integers(256, size=(4, side, side, 3), dtype=np.uint8)
    assert own_height(enlarged(arrays, 224)) == side


def test_an_image_that_was_not_enlarged_keeps_its_size():
    arrays = np.random.default_rng(0).integers(256, size=(4, 500, 500, 3), dtype=np.uint8)
    assert own_height(enlarged(arrays, 224)) == own_height(torch.zeros(2, 3, 224, 224)) == 224


@pytest.mark.parametrize('name', sorted({n for own in SYMPTOMS.values() for n in own.small}))
def test_a_filter_works_on_the_pixels_that_an_image_had(name):
    arrays = pictures(LABELS[:4]) // 2 + 64
    small = FILTERS[name](as_pixels(arrays).float()).clamp(0, 255).round().byte()
    expected = enlarged(small.permute(0, 2, 3, 1).numpy(), 128)
    assert (at_height(32, FILTERS[name], enlarged(arrays, 128)) - expected).abs().mean() < 2
    assert FILTERS[name](torch.zeros(1, 3, 9, 20)).isfinite().all()


def scenes(count=6, size=(224, 224)):
    """Sharp-edged patches of colour, at several scales."""
    generator = torch.Generator().manual_seed(0)
    grids = (torch.rand(count, 4, cells, cells, generator=generator) for cells in (3, 7, 16, 37))
    layers = sum(F.interpolate(grid, size) for grid in grids) / 4
    return (128 + 400 * (layers[:, :1] - 0.5) + 60 * (layers[:, 1:] - 0.5)).clamp(0, 255)


def draws(images, kind=torch.rand):
    return kind(images.shape, generator=torch.Generator().manual_seed(1))


def veil(images):
    return F.interpolate(draws(images[:, :1, :3, :3]), images.shape[2:], mode='bicubic').clamp(0, 1)


DAMAGES = dict(
    none=lambda x: x,
    specks=lambda x: torch.where(draws(x) < 0.05, 255.0 * (draws(x) < 0.025), x),
    noise=lambda x: (x + 50 * draws(x, torch.randn)).clamp(0, 255),
    faint=lambda x: 100 + x / 8,
    haze=lambda x: x / 4 + 190 * veil(x),
    blur=lambda x: blur(x, 4),
)


def test_each_image_of_a_batch_gets_its_own_symptom():
    assert DAMAGES.keys() == SYMPTOMS.keys()
    batch = torch.cat([damage(scenes()) for damage in DAMAGES.values()])
    assert symptoms(batch) == [name for name in DAMAGES for _ in range(6)]


@pytest.mark.parametrize('size', [(224, 224), (160, 384)])
@pytest.mark.parametrize(
    ('symptom', 'name'), [('noise', 'scrub'), ('blur', 'equalise'), ('haze', 'defog')]
)
def test_a_photograph_comes_closer_to_its_original(symptom, name, size):
    def unlikeness(images):
        pairs = zip(images.flatten(1), scenes(size=size).flatten(1), strict=True)
        return 1 - np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs])

    damaged = DAMAGES[symptom](scenes(size=size))
    assert unlikeness(FILTERS[name](damaged)) < 0.8 * unlikeness(damaged)
    assert FILTERS[name](torch.zeros(1, 3, *size)).isfinite().all()


def test_in_a_mixed_stream_each_image_gets_the_filter_for_its_own_damage(make):
    speckled = torch.arange(384) % 2 == 0
    mixed = torch.where(speckled[:, None, None, None], SPECKLED[:384], 120 + CLEAN[:384] // 12)
    logits = play(model := make(budget=1.05), mixed)
    names = np.array(model.treatment.filters_for(mixed.float()))
    assert set(names[speckled]) <= {'despeckle', 'denoise'}
    assert set(names[~speckled]) <= {'stretch', 'dehaze'}
    assert accuracy(logits) > accuracy(model.predict_untouched(mixed)) + 0.1


def test_speckles_are_filtered_and_the_tower_is_tuned_within_the_budget(make, fitted_clip):
    auto = build_method('auto', fitted_clip, CLASSES, broad_templates=False)
    model, encoded = make(budget=1.09), []

    def work(_, pixels, features):
        tokens = (pixels[0].shape[-1] // 8) ** 2 + 1
        encoded.append(len(features) * tokens / 17 * (1 + 1.2 * features.requires_grad))

    model.backbone.register_forward_hook(work)
    assert accuracy(play(model, SPECKLED)) > accuracy(play(auto, auto.backbone(SPECKLED))) + 0.03
    tower = model.findings()['tower']
    assert tower['filter'] and tower['tuned_on'] and tower['outcome'] and not is_untouched(model)
    assert len(SPECKLED) < sum(encoded) <= len(SPECKLED) + 0.09 * 10_000


def test_a_stream_of_few_classes_leaves_the_tower_alone(make):
    play(model := make(), as_pixels(pictures(np.repeat([3, 4], 128))))
    assert is_untouched(model)


def test_the_least_budget_for_full_size_buys_the_filter_alone(make):
    play(model := make(budget=1.025), SPECKLED[:128])
    assert model.findings()['tower']['filter'] and model.settled and is_untouched(model)


def test_fits_grow_rare_once_the_tower_stands_still(make):
    pixels = as_pixels(pictures(np.arange(2560) % 10))
    play(model := make(budget=1.025), pixels[:2048])
    before = model.updates
    play(model, pixels[2048:])
    assert 2 <= model.updates - before <= 3  # Of eight batches.


def test_tuning_that_does_harm_is_taken_back(make, monkeypatch):
    monkeypatch.setattr(self_training, 'RATE', 5.0)
    monkeypatch.setattr(self_training, 'CHECK_EVERY', 32)
    logits = play(model := make(), CLEAN[:384])
    assert model.findings()['tower']['outcome'] == 'harm' and is_untouched(model)
    assert accuracy(logits) > accuracy(model.predict_untouched(CLEAN[:384])) - 0.03


@pytest.mark.parametrize(('lead', 'outcome'), [(9.0, 'harm'), (2.0, None)])
def test_changing_half_the_labels_is_harm_only_if_they_were_sure(lead, outcome):
    first = torch.arange(60) % 10
    logits = lead * torch.eye(10)[first]
    logits[:20] *= 1.05  # Two of each class are the surest. In a tie, rounding would choose them.
    (course := self_training.SelfTraining()).expect(logits, {})
    course.check(torch.eye(10)[first // 2 * 2], {}, last=False)
    assert course.outcome == outcome


def test_it_starts_again_when_the_images_change(make):
    play(model := make(), SPECKLED[:256])
    assert model.findings()['tower']['changes'] == 0 and not is_untouched(model)
    play(model, CLEAN[:64] // 4)
    assert model.findings()['tower']['changes'] == 1 and is_untouched(model)


def test_the_batch_of_a_change_does_not_choose_the_next_filter(make):
    play(model := make(budget=1.025), SPECKLED[:128])
    play(model, torch.cat([SPECKLED[128:160], CLEAN[:96]]))
    play(fresh := make(budget=1.025), CLEAN[32:96])
    assert model.findings()['tower']['changes'] == 1
    assert torch.equal(model.probe, fresh.probe) and model.probe_filters == fresh.probe_filters


def test_a_large_batch_is_tuned_on_as_small_ones_are(make):
    assert torch.equal(play(model := make(), SPECKLED[:256], 256), play(make(), SPECKLED[:256]))
    assert not is_untouched(model)


def test_a_set_that_ends_before_a_check_is_checked_too(make, monkeypatch):
    monkeypatch.setattr(self_training, 'RATE', 5.0)
    (model := make()).fit(CLEAN[:128])
    assert model.findings()['tower']['outcome'] == 'harm' and is_untouched(model)


def test_a_settled_model_notices_that_another_set_is_of_another_kind(make):
    (model := make(budget=1.025)).fit(SPECKLED[:128])
    model.fit(CLEAN[:128] // 4)
    assert model.findings()['tower']['changes'] == 1


@pytest.mark.parametrize('seen', [48, 192, 528])
def test_it_resumes_while_it_chooses_or_tunes_or_afterwards(make, tmp_path, seen):
    play(model := make(), SPECKLED[:seen], 48)
    model.save_state(tmp_path / 'state.pth')
    (resumed := make()).load_state(tmp_path / 'state.pth')
    assert torch.equal(play(resumed, SPECKLED[seen:]), play(model, SPECKLED[seen:]))
    assert resumed.findings() == model.findings()


@pytest.mark.skipif(torch.cuda.is_available(), reason='It has a real GPU')
def test_a_simulated_gpu_chooses_and_tunes_as_the_cpu_does(make):
    expected = play(on_cpu := make(), SPECKLED[:128])
    with simulated_cuda():
        logits = play(model := make().to(CUDA), SPECKLED[:128]).cpu()
        assert model.findings()['tower'] == on_cpu.findings()['tower']
    torch.testing.assert_close(logits.softmax(dim=-1), expected.softmax(dim=-1), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    'vision', [VISION, dict(image_size=96, layers=[1] * 4, width=8, head_width=16)]
)
def test_a_small_budget_gives_vits_and_resnets_smaller_images(tmp_path, vision):
    backbone = write_clip(tmp_path, vision_cfg=vision)
    model = build_method('auto_tower', backbone, CLASSES, broad_templates=False, budget=0.7)
    sides = set()
    model.backbone.register_forward_hook(lambda _, pixels, __: sides.add(pixels[0].shape[-1]))
    assert play(model, enlarged(pictures(LABELS[:96]), vision['image_size'])).isfinite().all()
    assert max(sides) == model.findings()['tower']['side'] < vision['image_size']
    with pytest.raises(UserError, match='budget must be at least'):
        build_method('auto_tower', backbone, budget=0.1)


def test_predict_settles_then_fits_and_says_what_it_chose(adaprompt, fitted_clip):
    for number, (label, pixels) in enumerate(zip(LABELS[:192], SPECKLED, strict=False)):
        Path('photos', CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(
            f'photos/{CLASSES[label]}/{number}.png'
        )
    flags = ['--class-folders', '--method', 'auto_tower', '--backbone', fitted_clip]
    outputs = ['--out', 'out.csv', '--report', 'report.json', '--review', 'review.html']
    outcome = adaprompt('predict', 'photos', *flags, *outputs)
    report = json.loads(Path('report.json').read_text())
    filters = ', '.join(sorted(set(report['tower']['filters'].values())))
    assert report['tower']['filter'] in filters
    assert f'Filters: {filters}. The tower ran at 32 pixels and was tuned' in outcome.out
    assert report['accuracy']['adapted'] > report['accuracy']['zero_shot']
