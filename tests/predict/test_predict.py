"""`adaprompt predict`, as a user runs it."""

import json
import pickle
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import CLASSES, confidences, read_rows, write_photos
from PIL import Image
from small import EAGER, REPOSITORY

from adaprompt_plugin import AdaPromptInferencer, Method, UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.backbones.loading.weights import Weights
from adaprompt_plugin.predict.inputs.taught import Taught
from adaprompt_plugin.predict.inputs.true_labels import Labels
from adaprompt_plugin.predict.outputs.report import make_report
from adaprompt_plugin.predict.outputs.summary import summarise
from adaprompt_plugin.predict.predictions import Predictions

NAMED = ['--classes', *CLASSES]


@pytest.fixture
def photos(adaprompt):
    return write_photos('photos')


@pytest.fixture
def predict(adaprompt, photos, tiny_clip):
    """Runs AdaPrompt on `photos/`, with a buffer that fills at once."""

    def run(*flags, out='out.csv', options=EAGER):
        common = ['--backbone', tiny_clip, '--batch-size', 8, '--out', out, *options]
        return adaprompt('predict', 'photos', '--method', 'adaprompt', *common, *flags)

    return run


def before_batch(monkeypatch, number, action):
    """Have something happen as the method gets its batch of that number."""
    step, calls = Method.step, iter(range(1, 1000))

    def watched(self, features):
        if next(calls) == number:
            action()
        return step(self, features)

    monkeypatch.setattr(Method, 'step', watched)


def scores_of_test_command(adaprompt, folder, *flags, shuffle=True):
    """Each path's probabilities, from `adaprompt test` on mmpretrain's CustomDataset."""
    Path('own.py').write_text(
        f'_base_ = {str(REPOSITORY / "configs/adaprompt_cifar10c.py")!r}\n'
        f'test_dataloader = dict(sampler=dict(shuffle={shuffle}), dataset=dict(\n'
        f'    _delete_=True, type="CustomDataset", data_root={folder!r}))\n'
    )
    outcome = adaprompt('test', 'own.py', '--out', 'scores.pkl', *flags)
    assert outcome.status == 0, outcome.err
    samples = pickle.loads(Path('scores.pkl').read_bytes())
    return {sample['img_path']: sample['pred_score'].numpy() for sample in samples}


def assert_rows_have(rows, scores, classes):
    expected = np.stack([scores[row['path']] for row in rows])
    assert len(rows) == len(scores)
    assert [row['label'] for row in rows] == [classes[label] for label in expected.argmax(axis=1)]
    assert confidences(rows) == pytest.approx(expected.max(axis=1), abs=1e-6)


@pytest.mark.parametrize('shuffle', [True, False])
def test_it_gives_the_predictions_of_the_test_command(
    adaprompt, predict, photos, tiny_clip, shuffle
):
    gentle = [*EAGER, 'model.optimizer.lr=0.0002']  # Or the small model ends with one class.
    order = [] if shuffle else ['--keep-order']
    assert predict(*NAMED, '--seed', 3, *order, '--report', 'r.json', options=gentle).status == 0
    assert json.loads(Path('r.json').read_text())['updates'] == 3
    rows = read_rows('out.csv')
    assert list(rows[0]) == ['path', 'label', 'confidence', 'source']
    assert [row['path'] for row in rows] == photos
    assert len({row['label'] for row in rows}) > 1
    flags = ['--backbone', tiny_clip, '--batch-size', 8, '--seed', 3, *gentle]
    scores = scores_of_test_command(adaprompt, 'photos', *flags, shuffle=shuffle)
    assert_rows_have(rows, scores, CLASSES)


@pytest.fixture
def each_image_encoded_once(monkeypatch):
    """The same pixels at the same precision get the feature that they got the first time."""
    encode, known = OpenCLIP.encode, {}

    def remembering(backbone, images):
        mixed = torch.is_autocast_enabled('cpu')
        keys = [(mixed, hash(image.float().cpu().numpy().tobytes())) for image in images]
        if not all(key in known for key in keys):
            known.update(zip(keys, encode(backbone, images), strict=True))
        return torch.stack([known[key] for key in keys])

    monkeypatch.setattr(OpenCLIP, 'encode', remembering)


@pytest.mark.slow
def test_it_beats_zero_shot_on_corrupted_images(adaprompt, yardstick, each_image_encoded_once):
    data = np.load(yardstick / 'cifar10_test.npz')
    classes = data['classes'].tolist()
    for number, (array, label) in enumerate(
        zip(data['images'][:2000], data['labels'][:2000], strict=True)
    ):
        Path('photos', classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save('lossy.jpg', quality=58)
        Image.open('lossy.jpg').save(Path('photos', classes[label], f'{number}.png'))
    model = ['--backbone', f'local-dir:{yardstick / "model"}', '--amp']
    outputs = ['--out', 'o.csv', '--report', 'r.json']
    adaprompt('predict', 'photos', '--class-folders', '--method', 'adaprompt', *model, *outputs)
    accuracy = json.loads(Path('r.json').read_text())['accuracy']
    assert accuracy['adapted'] > accuracy['zero_shot'] + 3
    scores = scores_of_test_command(adaprompt, 'photos', *model)
    assert_rows_have(read_rows('o.csv'), scores, classes)


@pytest.mark.parametrize(('method', 'options'), [('adaprompt', EAGER), ('tent', [])])
def test_the_second_pass_predicts_with_the_final_state(adaprompt, predict, method, options):
    flags = [*NAMED, '--method', method]
    predict(*flags, '--save-state', 'state.pth', out='one.csv', options=options)
    predict(*flags, '--second-pass', out='two.csv', options=options)
    frozen = ['--load-state', 'state.pth', '--no-adapt']
    assert adaprompt('predict', 'photos', *frozen, '--out', 'final.csv').status == 0
    one, two, final = (confidences(read_rows(f'{n}.csv')) for n in ('one', 'two', 'final'))
    assert two == pytest.approx(final, abs=1e-5)
    assert two != pytest.approx(one, abs=1e-4)


def test_the_second_pass_encodes_nothing_again(predict, photos, monkeypatch, cache):
    encoded, forward = [], OpenCLIP.forward
    monkeypatch.setattr(OpenCLIP, 'forward', lambda s, x: encoded.append(len(x)) or forward(s, x))
    assert predict(*NAMED, '--second-pass', '--no-store').status == 0
    assert sum(encoded) == len(photos)
    assert not list(cache.iterdir())


def test_a_method_that_carries_nothing_on_skips_the_second_pass(predict, photos):
    options = ['--cfg-options', 'model.views=4', 'model.keep=0.5']
    outcome = predict(*NAMED, '--method', 'zero', '--second-pass', options=options)
    assert 'second pass was skipped' in outcome.out
    assert len(read_rows('out.csv')) == len(photos)


def test_a_run_that_never_adapted_says_what_to_do_and_succeeds(predict):
    outcome = predict(*NAMED, options=[])
    assert outcome.status == 0
    assert 'never adapted' in outcome.out
    assert 'model.buffer.capacity' in outcome.out
    assert 'changed 0 of 24' in outcome.out


def test_both_formats_hold_the_top_classes_of_own_templates(predict, photos, tiny_clip):
    flags = [*NAMED, '--top-k', 5, '--templates', 'a blurry {}, at night', '--no-adapt']
    predict(*flags)
    predict(*flags, out='out.jsonl')
    inferencer = AdaPromptInferencer(
        'adaprompt', classes=CLASSES, backbone=tiny_clip, templates=['a blurry {}, at night']
    )
    lines = map(json.loads, Path('out.jsonl').read_text().splitlines())
    for row, line, result in zip(read_rows('out.csv'), lines, inferencer(photos), strict=True):
        order = np.argsort(-result['pred_scores'])
        names = [CLASSES[label] for label in order]
        assert [row['label'], row['label_2'], row['label_3']] == names
        assert [entry['label'] for entry in line['top']] == names
        assert (line['format'], line['path'], line['label']) == (1, row['path'], names[0])
        last = pytest.approx(result['pred_scores'][order[2]], abs=1e-5)
        assert float(row['confidence_3']) == line['top'][2]['confidence'] == last


def test_the_report_compares_with_zero_shot_by_class(predict):
    predict(*NAMED, '--no-adapt', out='before.csv')
    bold = ['--cfg-options', 'model.optimizer.lr=0.1']
    outcome = predict('--class-folders', '--report', 'report.json', *bold)
    before, after = (
        np.array([r['label'] for r in read_rows(f)]) for f in ('before.csv', 'out.csv')
    )
    truth = np.repeat(CLASSES, 8)
    report = json.loads(Path('report.json').read_text())
    scores = report['accuracy']
    assert report['changed'] == np.sum(before != after) > 0
    assert [e['adapted'] for e in report['predicted']] == [np.sum(after == c) for c in CLASSES]
    for entry, name in zip(scores['classes'], CLASSES, strict=True):
        assert entry['zero_shot'] == pytest.approx(100 * np.mean(before[truth == name] == name))
        assert entry['adapted'] == pytest.approx(100 * np.mean(after[truth == name] == name))
    pairs = Counter(zip(truth, after, strict=True))
    assert {(e['label'], e['predicted']): e['images'] for e in scores['confusion']} == pairs
    printed = [line.split() for line in outcome.out.splitlines()]
    assert ['2', 'fox', *(str(pairs['fox', name]) for name in CLASSES)] in printed
    assert f'adapted {100 * np.mean(after == truth):.2f}%' in outcome.out


def test_labels_for_some_images_score_those_and_change_no_prediction(predict):
    Path('classes.txt').write_text('\n'.join([*CLASSES, *(f'thing {n}' for n in range(40))]))
    Path('labels.csv').write_text('file;class\n000.png;Bear\n001.png;fox\ngone.png;fox\n')
    flags = ['--classes-file', 'classes.txt', '--cfg-options', 'model.buffer.threshold=0']
    predict(*flags, out='plain.csv')
    outcome = predict(*flags, '--labels', 'labels.csv')
    assert read_rows('out.csv') == read_rows('plain.csv')
    for words in ('On 2 labelled', 'accuracy: 22', 'gone.png', 'Commonest confusions', '13 more'):
        assert words in outcome.out


def test_names_from_folders_reach_the_prompts_with_spaces(predict):
    predict('--classes', 'bear', 'fox', 'sea lion', '--top-k', 3, out='spaced.csv')
    predict('--class-folders', '--top-k', 3)
    assert Path('out.csv').read_text() == Path('spaced.csv').read_text().replace(
        'sea lion', 'sea_lion'
    )
    assert 'sea lion' not in Path('out.csv').read_text()


@pytest.mark.parametrize(
    ('flags', 'cause'),
    [
        ([], '--classes'),
        (['--classes', 'cat,dog'], 'with spaces'),
        (['--classes', 'cat,', 'dog'], "'cat,'"),
        (['--classes', 'cat', 'very ' * 80 + 'long dog'], "long dog' is too long"),
        (['--classes-file', 'absent.txt'], 'absent.txt'),
        (['--class-folders', *NAMED, 'bird'], "no folder for the class 'bird'"),
        (['--class-folders', '--classes', 'bear', 'foxx', 'sea_lion'], "'foxx'"),
        ([*NAMED, '--labels', 'out.csv'], 'would overwrite'),
        ([*NAMED, '--report', 'out.csv'], 'would overwrite'),
        ([*NAMED, '--out', 'out.xlsx'], '.csv, .jsonl or .parquet'),
        ([*NAMED, '--out', 'out.csv/inside.csv'], 'Cannot write'),
        ([*NAMED, '--save-state', 'photos'], 'is a folder'),
        ([*NAMED, '--show-dir', 'photos/drawn'], 'outside'),
        ([*NAMED, '--top-k', 0], '--top-k'),
        ([*NAMED, '--batch-size', 0], 'batch size'),
        ([*NAMED, '--seed', -1], 'seed'),
        ([*NAMED, '--device', 'gpu'], "'gpu'"),
        ([*NAMED, '--method', 'adapromt'], "Did you mean 'adaprompt'"),
        ([*NAMED, '--templates', 'a photo'], '{}'),
        ([*NAMED, '--backbone', 'ViT-B-61'], 'ViT-B-16'),
        ([*NAMED, '--cfg-options', 'model.buffer.treshold=0.5'], "'threshold'"),
        ([*NAMED, '--cfg-options', 'protocol.limit=5'], 'protocol.limit'),
        ([*NAMED, '--load-state', 'out.csv', '--out', 'new.csv'], 'no adapted state'),
        ([*NAMED, '--export', 'model.pt'], '.safetensors'),
        ([*NAMED, '--export', 'model.safetensors', '--method', 'tda'], 'cannot be exported'),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_a_mistake_is_told_before_the_weights_load(predict, monkeypatch, flags, cause):
    monkeypatch.setattr(Weights, 'load', lambda _: pytest.fail('The weights were loaded.'))
    Path('out.csv').write_text('earlier')
    assert cause in predict(*flags, options=[]).refusal
    assert Path('out.csv').read_text() == 'earlier'


def test_no_output_takes_the_place_of_the_weights(predict, tiny_clip):
    folder = shutil.copytree(tiny_clip.removeprefix('local-dir:'), Path('model'))
    (weights,) = folder.glob('*.safetensors')
    flags = ['--backbone', 'local-dir:model', '--export', weights]
    assert 'would overwrite' in predict(*NAMED, *flags).refusal


def test_an_optimizer_that_needs_a_closure_is_refused(predict):
    assert 'LBFGS' in predict(*NAMED, '--cfg-options', 'model.optimizer.type=LBFGS').refusal


@pytest.mark.parametrize(('source', 'cause'), [('absent', 'no file'), ('.', 'no images')])
def test_having_no_images_is_refused(adaprompt, source, cause):
    assert cause in adaprompt('predict', source, *NAMED, '--out', 'out.csv').refusal


def test_state_of_other_classes_is_refused_before_the_weights_load(predict, monkeypatch):
    predict(*NAMED, '--save-state', 'state.pth')
    monkeypatch.setattr(Weights, 'load', lambda _: pytest.fail('The weights were loaded.'))
    refusal = predict('--classes', 'cat', 'dog', '--load-state', 'state.pth').refusal
    assert 'other classes' in refusal


def test_state_of_another_method_is_refused_and_opens_with_its_own(predict):
    predict(*NAMED, '--method', 'adaprompt_plus', '--save-state', 'state.pth')
    flags = ['--load-state', 'state.pth', '--no-adapt']
    assert 'another method, AdaPromptPlus' in predict(*flags).refusal
    assert predict(*flags, '--method', 'adaprompt_plus').status == 0


def test_unreadable_images_are_reported_and_the_rest_go_on(predict, photos):
    Path('photos/bear/broken.jpg').write_text('no image')
    Path('photos/fox/link.png').symlink_to('nowhere.png')
    outcome = predict('--class-folders', '--second-pass', '--batch-size', 1)
    assert outcome.status == 3
    assert outcome.err.count('broken.jpg') == outcome.err.count('link.png') == 1
    assert [row['path'] for row in read_rows('out.csv')] == photos


def test_nothing_is_written_if_no_image_is_readable(predict, photos):
    for path in photos:
        Path(path).write_bytes(b'')
    Path('out.csv').write_text('earlier')
    assert predict(*NAMED).status == 1
    assert Path('out.csv').read_text() == 'earlier'


def test_ctrl_c_keeps_the_predictions_so_far(predict, monkeypatch):
    predict(*NAMED, out='whole.csv')
    before_batch(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    outcome = predict(*NAMED)
    assert outcome.status == 130
    assert '16 of 24' in outcome.err
    rows = read_rows('out.csv')
    assert len(rows) == 16
    assert rows == [row for row in read_rows('whole.csv') if row in rows]


@pytest.mark.parametrize(('error', 'status'), [(KeyboardInterrupt, 130), (UserError, 1)])
def test_an_unfinished_run_leaves_earlier_outputs_alone(predict, monkeypatch, error, status):
    def fail():
        raise error

    earlier = [Path(name) for name in ('out.csv', 'out.partial1.csv', 'state.pth')]
    for path in earlier:
        path.write_text('earlier')
    before_batch(monkeypatch, 2, fail)
    outcome = predict(*NAMED, '--save-state', 'state.pth')
    assert outcome.status == status
    assert {path.read_text() for path in earlier} == {'earlier'}
    assert 'out.partial2.csv' in outcome.err
    assert len(read_rows('out.partial2.csv')) == 8


def test_cells_stay_text_and_the_output_reads_back_as_labels(adaprompt, photos, tiny_clip):
    names = ['=1+1.png', '猫, "a".png', 'latin\udce9.png']
    for name, photo in zip(names, photos, strict=False):
        Path(photo).rename(name)
    flags = [*names, '--classes', '@cat', '+dog', '--backbone', tiny_clip]
    assert adaprompt('predict', *flags, '--out', 'out.csv').status == 0
    rows = read_rows('out.csv')
    assert [row['path'] for row in rows] == ["'=1+1.png", names[1], r'latin\udce9.png']
    assert {row['label'] for row in rows} <= {"'@cat", "'+dog"}
    again = adaprompt('predict', *flags, '--labels', 'out.csv', '--out', 'again.csv')
    assert 'On 3 labelled images' in again.out and 'adapted 100.00%' in again.out


def test_images_of_one_name_get_a_picture_each(adaprompt, tiny_clip):
    for colour in ('red', 'blue'):
        Path('photos', colour).mkdir(parents=True)
        Image.new('RGB', (20, 20), colour).save(Path('photos', colour, 'same.png'))
    flags = ['--classes', 'кошка', '犬', '--top-k', 2, '--backbone', tiny_clip, '--out', 'o.csv']
    assert adaprompt('predict', 'photos', *flags, '--show-dir', 'drawn').status == 0
    blue, red = (np.array(Image.open(f'drawn/00000{number}_same.png')) for number in (1, 2))
    assert (tuple(blue[99, 99]), tuple(red[99, 99])) == ((0, 0, 255), (255, 0, 0))
    caption = red[red.shape[1] :]
    assert (caption == 0).all(axis=-1).any()


@pytest.mark.parametrize(
    ('corrected', 'spoilt', 'verdict'),
    [(20, 5, 'helps'), (5, 20, 'hurts'), (12, 8, 'no difference'), (0, 0, 'no difference')],
)
def test_the_verdict_weighs_corrected_against_spoilt_predictions(corrected, spoilt, verdict):
    predictions = Predictions(['image.png'] * 100, ['right', 'wrong'], top_k=1)
    predictions.done[:] = True
    predictions.zero_shot[:corrected] = 1
    predictions.labels[corrected : corrected + spoilt] = 1
    summary = summarise(
        make_report(predictions, Labels(np.zeros(100, int)), 1, Taught.nothing(100))
    )
    assert verdict in summary
    assert f'{corrected} became right and {spoilt} wrong' in summary
