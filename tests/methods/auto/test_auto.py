"""`auto` and its stages, its rivals, and the warning that names it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from photos import confidences, read_rows, write_photos
from PIL import Image
from small import EAGER, build_method, pictures, write_cifar_c

from adaprompt_plugin import AdaPromptInferencer
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.ops import neighbours
from adaprompt_plugin.prompts.templates import BROAD_TEMPLATES

WARNING = 'use the method auto'


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    return OpenCLIP(fitted_clip)


@pytest.fixture(scope='module')
def features(backbone):
    return backbone(torch.from_numpy(pictures(np.arange(300) % 10)).permute(0, 3, 1, 2))


@pytest.fixture(scope='module')
def shared_auto(backbone):
    return build_method('auto', backbone, CLASSES)


@pytest.fixture
def auto(shared_auto):
    shared_auto.reset()
    return shared_auto


@pytest.fixture
def predict(adaprompt, fitted_clip):
    def predict(folder, *flags, out='out.csv'):
        named = [] if '--load-state' in flags else ['--classes', *CLASSES]
        outcome = adaprompt(
            'predict', folder, *named, '--backbone', fitted_clip, '--out', out, *flags
        )
        assert outcome.status == 0, outcome.err
        return outcome.out, read_rows(out)

    return predict


@settings(max_examples=15)
@given(st.lists(st.integers(0, 299), min_size=1, max_size=200), st.randoms(use_true_random=False))
def test_fit_is_the_same_in_any_order_and_with_any_copies(shared_auto, features, rows, random):
    shared_auto.reset()
    logits = dict(zip(rows, shared_auto.fit(features[rows]), strict=True))
    others = random.sample(rows, len(rows)) + rows[:3]
    shared_auto.reset()
    again = shared_auto.fit(features[others])
    assert again.isfinite().all()
    torch.testing.assert_close(again, torch.stack([logits[row] for row in others]), rtol=0, atol=0)


def test_copies_count_once_even_if_they_were_encoded_apart(auto, features):
    once = auto.fit(features[:70])
    noise = 1e-7 * torch.randn(70, features.shape[1], generator=torch.Generator().manual_seed(0))
    again = auto.fit(features[:70] * (1 + noise))
    assert len(auto.stage_chain.features) == 70
    torch.testing.assert_close(again.softmax(dim=-1), once.softmax(dim=-1), atol=1e-3, rtol=0)


def test_copies_are_found_wherever_they_lie():
    points, noise = torch.randn(2, 5000, 32, generator=torch.Generator().manual_seed(0))
    twice = F.normalize(torch.cat([points, points * (1 + 1e-7 * noise)]))
    assert neighbours.last_copies(twice).tolist() == [*range(5000, 10000)] * 2


def test_a_stream_of_one_image_over_and_over_keeps_its_label(backbone, features):
    auto = build_method('auto', backbone, CLASSES, broad_templates=False)
    label = auto.predict(features[:1]).argmax()
    for _ in range(5):
        assert (auto.step(features[:1].expand(64, -1)).argmax(dim=-1) == label).all()


def test_a_stream_forgets_copies_and_one_class_once_many_have_come(backbone, features):
    model = build_method('auto', backbone, CLASSES, broad_templates=False)
    ones = backbone(torch.from_numpy(pictures(np.full(128, 3), seed=1)).permute(0, 3, 1, 2))
    for batch in ones.repeat(3, 1).split(64):
        model.step(batch)
    assert len(model.stage_chain.features) == 128
    for seen in 64, 128:
        model.step(features[seen - 64 : seen])
        assert len(model.stage_chain.features) == seen


def test_a_fitted_model_is_saved_and_goes_on_from_a_few_more(auto, backbone, features, tmp_path):
    auto.fit(features[:290])
    auto.save_state(tmp_path / 'state.pth')
    loaded = build_method('auto', backbone, CLASSES)
    loaded.load_state(tmp_path / 'state.pth')
    assert loaded.findings() == auto.findings() != {}
    torch.testing.assert_close(loaded.predict(features[290:]), auto.predict(features[290:]))
    more = loaded.fit(features[290:])
    auto.reset()
    torch.testing.assert_close(more, auto.fit(features)[290:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(('probes', 'shown'), [(0, ['thing', 'things']), (32, CLASSES)])
def test_the_template_that_describes_the_images_wins_be_it_the_users_or_ours(
    backbone, probes, shown
):
    own, ours = 'a lithograph of a {}.', 'a {} sign.'
    model = build_method('auto', backbone, CLASSES, probes=probes, **{'prompts.templates': [own]})
    for template in own, ours:
        alike = build_method('zeroshot', backbone, shown, **{'prompts.templates': [template]})
        model.reset()
        model.fit(alike.prompts.untouched[0, : None if probes else 1])
        weights = model.findings()['templates']
        assert next(iter(weights)) == template and sum(weights.values()) == pytest.approx(1)


def test_the_templates_get_the_words_of_a_class_and_not_its_id(backbone, features):
    ids, words = (
        build_method('auto', backbone, names).fit(features)
        for names in (['n01440764', 'n01443537'], ['tench', 'goldfish'])
    )
    torch.testing.assert_close(ids, words)


def test_with_many_classes_few_templates_are_encoded_for_all(backbone, features, monkeypatch):
    model, texts = build_method('auto', backbone, [f'thing {n}' for n in range(1000)]), []
    tokenize = backbone.text.tokenize
    monkeypatch.setattr(
        backbone.text, 'tokenize', lambda some: texts.extend(some) or tokenize(some)
    )
    model.fit(features)
    assert sum('thing 999' in text for text in texts) <= 9
    assert len(texts) < 1000 * len(BROAD_TEMPLATES) / 6


@pytest.mark.parametrize(('images', 'most'), [(20, 0), (300, 2)])
def test_a_costly_text_tower_gets_only_the_texts_that_the_images_pay_for(
    backbone, features, monkeypatch, images, most
):
    model, texts = build_method('auto', backbone, [f'thing {n}' for n in range(100)]), []
    tokenize = backbone.text.tokenize
    monkeypatch.setattr(type(backbone.text), 'packable', False)
    monkeypatch.setattr(
        backbone.text, 'tokenize', lambda some: texts.extend(some) or tokenize(some)
    )
    model.fit(features[:images])
    assert sum('thing 99' in text for text in texts) == most + 1  # The user's own template.


def test_the_exact_search_finds_the_nearest_among_many():
    points = F.normalize(torch.randn(1100, 8, generator=torch.Generator().manual_seed(0)))
    cosines = (points @ points.T).topk(4).values[:, 1:]
    found, rows = neighbours.nearest(points, 3)
    torch.testing.assert_close(found, cosines)
    torch.testing.assert_close((points[rows] * points[:, None]).sum(dim=-1), cosines)


def test_the_clustered_search_finds_nearly_the_neighbours_of_the_exact_search(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    centres, noise = (torch.randn(count, 16, generator=generator) for count in (40, 4000))
    points = F.normalize(centres.repeat(100, 1) + 0.5 * noise)
    exact = neighbours.nearest(points, 5)[1]
    by_hand = (points @ points.T).fill_diagonal_(-1).topk(5).indices
    assert (exact == by_hand).float().mean() > 0.999
    monkeypatch.setattr(neighbours, 'MOST_EXACT', 1000)
    monkeypatch.setattr(neighbours, '_gram', None)  # The exact search would need it.
    assert (neighbours.nearest(points, 5)[1] == exact).float().mean() > 0.95


# `adaprompt predict`


def test_predict_fits_the_whole_folder_unless_the_order_is_kept(predict, auto):
    paths = write_photos('photos', count=40, classes=CLASSES)
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(path)) for path in paths]))
    features = auto.backbone(pixels.permute(0, 3, 1, 2))
    fitted = auto.fit(features).softmax(dim=-1).amax(dim=-1)
    best = next(iter(auto.findings()['templates']))
    auto.reset()
    streamed = torch.cat([auto.step(part) for part in features.split(8)]).softmax(-1).amax(-1)
    assert (fitted - streamed).abs().max() > 0.01

    flags = ['--method', 'auto', '--batch-size', 8]
    out, rows = predict('photos', *flags, '--report', 'report.json')
    np.testing.assert_allclose(confidences(rows), fitted, atol=1e-3)
    assert f'"{best}"' in out and 'never adapted' not in out and WARNING not in out
    assert next(iter(json.loads(Path('report.json').read_text())['templates'])) == best
    _, rows = predict('photos', *flags, '--keep-order')
    np.testing.assert_allclose(confidences(rows), streamed, atol=1e-3)


def test_predict_goes_on_from_state_and_passes_over_a_bad_file(predict, adaprompt, fitted_clip):
    paths = write_photos('photos', count=40, classes=CLASSES)
    _, whole = predict('photos', '--method', 'auto')
    Path('new').mkdir()
    shutil.move(paths[-1], 'new')
    predict('photos', '--method', 'auto', '--save-state', 'state.pth')
    Path('new/bad.png').write_text('no picture')
    flags = ['--method', 'auto', '--load-state', 'state.pth', '--out', 'new.csv']
    assert adaprompt('predict', 'new', *flags).status == 3
    np.testing.assert_allclose(
        confidences(read_rows('new.csv')), confidences(whole[-1:]), atol=1e-3
    )


@pytest.mark.parametrize(
    ('present', 'flags', 'told'),
    [
        (10, [], None),
        (3, [], 'of the 10 classes'),
        (10, ['--keep-order'], 'sorted by class'),
        (3, ['--method', 'adaprompt_plus'], 'of the 10 classes'),
        (3, ['--no-adapt'], None),
    ],
)
def test_tuning_prompts_warns_of_a_folder_that_it_may_harm(predict, present, flags, told):
    write_photos('photos', count=90, classes=CLASSES[:present])
    out, _ = predict('photos', '--method', 'adaprompt', *flags, *EAGER)
    assert (WARNING in out) == bool(told) and (told or '') in out


@pytest.mark.parametrize('protocol', ['reset', 'class_sorted', 'few_classes'])
def test_so_does_a_test_run(run, tmp_path, protocol):
    write_cifar_c(tmp_path / 'data/CIFAR-10-C', ['fog'], rows=240)
    flags = ['--data-root', tmp_path / 'data', '--batch-size', 64, '--protocol', protocol]
    assert (WARNING in run('adaprompt_cifar10c', *flags, *EAGER)['out']) == (protocol != 'reset')


def test_a_small_shuffled_folder_is_not_taken_for_sorted(backbone):
    model, generator = build_method('adaprompt', backbone, CLASSES[:3]), np.random.default_rng(0)
    assert not any(model.harm_advice(generator.permutation(75) % 3) for _ in range(300))


def test_few_images_of_many_classes_are_not_taken_for_skewed(backbone):
    model = build_method('adaprompt', backbone, [f'thing {n}' for n in range(1000)])
    generator = np.random.default_rng(0)
    assert not any(model.harm_advice(generator.integers(1000, size=64)) for _ in range(300))


def test_so_does_the_inferencer_once(backbone, warned):
    options = {'buffer.capacity': 8, 'buffer.threshold': 0.2}
    inferencer = AdaPromptInferencer(build_method('adaprompt', backbone, CLASSES, **options))
    inferencer(pictures(np.arange(80) % 10), channel_order='rgb')
    assert not warned
    for _ in range(2):
        inferencer(pictures(np.arange(80) % 2), channel_order='rgb')
    assert sum(WARNING in message for message in warned) == 1


@pytest.mark.parametrize(('method', 'fewest'), [('transclip', 8), ('stata', 4)])
def test_the_rivals_leave_a_batch_that_is_too_small_to_zero_shot(
    backbone, features, method, fewest
):
    model = build_method(method, backbone, CLASSES)
    for size in fewest - 1, fewest:
        adapted, plain = model.step(features[:size]), model.predict(features[:size])
        assert torch.equal(adapted, plain) == (size < fewest)


def test_a_stage_corrects_the_rivals_own_logits(backbone, features):
    plain = build_method('transclip', backbone, CLASSES)
    staged = build_method('transclip', backbone, CLASSES, stages=[dict(type='Calibration')])
    torch.testing.assert_close(staged.fit(features), plain.fit(features), atol=1e-3, rtol=1e-3)
