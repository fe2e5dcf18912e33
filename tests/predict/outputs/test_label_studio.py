"""What we hand to Label Studio shows there, and comes back. The exports have 1.23's shape."""

import csv
import hashlib
import json
import re
import shutil
from pathlib import Path
from urllib.parse import quote, unquote
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from browser import opened
from photos import CLASSES, read_rows, write_photos
from PIL import Image, ImageOps, PngImagePlugin

from adaprompt_plugin import UserError
from adaprompt_plugin.images.decoding import read_image
from adaprompt_plugin.predict.outputs.label_studio import read_export

ADDRESS = '/data/local-files/?d='
FORMATS = ['export.json', 'min.json', 'export.csv', 'export.tsv']
TASKS = ['--label-studio', 'tasks.json']
PICTURE = Image.fromarray(
    np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype='u1')
).resize((48, 32))


@pytest.fixture
def photos(adaprompt):
    return write_photos('photos', 6)


@pytest.fixture
def predict(adaprompt, photos, tiny_clip):
    def run(*flags, classes=CLASSES, images='photos'):
        common = ['--backbone', tiny_clip, '--out', 'out.csv', '--classes', *classes]
        return adaprompt('predict', images, *common, *flags)

    return run


@pytest.fixture
def tasks(predict):
    assert predict(*TASKS).status == 0
    return read_tasks()


def read_tasks():
    return json.loads(Path('tasks.json').read_text())


def shown_file(task):
    return Path('/', unquote(task['data']['image'].removeprefix(ADDRESS)))


def annotation(*choices, cancelled=False, control='label'):
    result = dict(from_name=control, to_name='image', type='choices', value=dict(choices=choices))
    return dict(result=[result], was_cancelled=cancelled)


def export(name, tasks, annotations):
    """`annotations` has a list for each of the first tasks."""
    full, flat = [], []
    for number, task in enumerate(tasks):
        own = annotations[number] if number < len(annotations) else []
        full.append(dict(task, id=number + 1, annotations=own, drafts=[annotation('fox')]))
        base = dict(task['data'], id=number + 1, annotator=None, annotation_id=None, lead_time=None)
        flat += [] if own else [base]
        for result in (each['result'][0] for each in own if not each['was_cancelled']):
            value = result['value']
            label = value['choices'][0] if len(value['choices']) == 1 else value
            flat.append(base | {result['from_name']: label, 'annotator': 1, 'annotation_id': 7})
    with open(name, 'w', encoding='utf-8', newline='') as file:
        if name.endswith('.json'):
            json.dump(flat if name == 'min.json' else full, file)
        else:
            keys = sorted({key for row in flat for key in row})
            separator = ',' if name.endswith('.csv') else '\t'
            writer = csv.DictWriter(file, keys, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
            writer.writeheader()
            for row in flat:
                writer.writerow(
                    {k: json.dumps(v) if type(v) is dict else v for k, v in row.items()}
                )
    return name


def test_tasks_name_the_files_and_fit_their_interface(predict, photos):
    shutil.copy(photos[0], 'photos/a&b #1+.png')
    predict(*TASKS, classes=(names := ['<b>"bear"</b>', 'fox & cub']))
    image, choices = ElementTree.parse('tasks.interface.xml').getroot()
    assert [choice.get('value') for choice in choices] == names
    for task, row in zip(read_tasks(), read_rows('out.csv'), strict=True):
        assert not {*'&#+ '} & {*task['data'][image.get('value').lstrip('$')]}
        assert shown_file(task).samefile(row['path'])
        assert Path(task['data']['path']).samefile(row['path'])
        assert task['data']['sha256'] == hashlib.sha256(Path(row['path']).read_bytes()).hexdigest()
        (result,) = task['predictions'][0]['result']
        assert (result['from_name'], result['to_name']) == (choices.get('name'), image.get('name'))
        assert result['value']['choices'] == [row['label']]
    assert not Path('.tasks.images').exists()


def test_a_dollar_sign_starts_no_variable(predict):
    predict(*TASKS, classes=(names := ['$20 bill', 'US$5', '$image']))
    _, choices = ElementTree.parse('tasks.interface.xml').getroot()
    assert [choice.get('alias') for choice in choices] == names
    assert [c.get('value').replace('$\u2060', '') for c in choices] == ['20 bill', 'US5', 'image']
    assert {t['predictions'][0]['result'][0]['value']['choices'][0] for t in read_tasks()} <= {
        *names
    }


@pytest.mark.parametrize('name', FORMATS)
@pytest.mark.parametrize('fingerprints', [True, False])
def test_an_export_teaches_as_our_own_table_does(predict, tasks, photos, name, fingerprints):
    labels = ['sea_lion', 'bear', 'fox']
    rows = [f'{path},{label}\n' for path, label in zip(photos, labels, strict=False)]
    Path('own.csv').write_text('path,label\n' + ''.join(rows))
    assert predict('--method', 'auto', '--teach', 'own.csv').status == 0
    expected = read_rows('out.csv')
    if not fingerprints:
        tasks = [dict(task, data=dict(image=task['data']['image'])) for task in tasks]
    export(name, tasks, [[annotation(label)] for label in labels])
    assert predict('--method', 'auto', '--teach', name).status == 0
    assert read_rows('out.csv') == expected and [row['label'] for row in expected[:3]] == labels


def test_an_export_scores_files_that_have_moved(predict, tasks):
    labels = [row['label'] for row in read_rows('out.csv')]
    export('export.csv', tasks, [[annotation(label)] for label in labels])
    for number, task in enumerate(tasks):
        shown_file(task).rename(f'photos/new{number}.png')
    outcome = predict('--labels', 'export.csv')
    assert outcome.status == 0 and '100.0' in outcome.out


@pytest.mark.parametrize('name', FORMATS)
def test_only_submitted_annotations_count(tasks, photos, name):
    skipped, awkward = annotation('fox', cancelled=True), '$2, "a"\tb'
    annotations = [[skipped], [skipped, annotation(awkward)], [annotation('7'), annotation('7')]]
    rows = read_export(export(name, tasks, annotations))
    assert [(row.place, row.path, row.label, row.fingerprint) for row in rows] == [
        (
            f'{name}, task {n + 1}',
            str(Path(photos[n]).absolute()),
            label,
            tasks[n]['data']['sha256'],
        )
        for n, label in [(1, awkward), (2, '7')]
    ]


@pytest.mark.parametrize('name', FORMATS)
@pytest.mark.parametrize(
    ('annotations', 'advice'),
    [
        ([annotation('fox'), annotation('bear')], "task 1: .* disagree, 'fox' against 'bear'"),
        ([annotation('fox', 'bear')], 'task 1 has several labels'),
        ([annotation('sharp', control='quality')], 'has no annotation'),
        ([], 'has no annotation'),
    ],
)
def test_an_export_without_one_clear_label_is_refused(adaprompt, name, annotations, advice):
    tasks = [dict(data=dict(image=f'{ADDRESS}photos/a.png'))]
    with pytest.raises(UserError, match=advice):
        read_export(export(name, tasks, [annotations]))


def test_our_own_predictions_never_teach(predict, tasks):
    assert (
        'predictions do not count' in predict('--method', 'auto', '--teach', 'tasks.json').refusal
    )


def test_tasks_that_label_studio_made_itself_name_their_files(adaprompt):
    odd, copy = Path('é +#&.png').absolute(), Path('.tasks.images', 'a' * 64 + '.png').absolute()
    addresses = {
        f'http://localhost:8080{ADDRESS}{quote(str(odd)[1:])}': (str(odd), ''),
        f'{ADDRESS}below/another-root.png': ('below/another-root.png', ''),
        f'{ADDRESS}{quote(str(copy)[1:])}': (str(copy), 'a' * 64),
        '/data/upload/3/0a1b2c3d-cat.png': ('cat.png', ''),
    }
    tasks = [dict(data=dict(image=address)) for address in addresses]
    rows = read_export(export('a.csv', tasks, [[annotation('fox', control='choice')]] * 4))
    assert [(row.path, row.fingerprint) for row in rows] == list(addresses.values())


@pytest.mark.parametrize(
    'text', ['', 'image,label\na.png,fox\n', '"a"b,c\n', '{"a.png": "fox"}', '[{"image": "a.png"}]']
)
def test_other_files_are_no_exports(tmp_path, text):
    (tmp_path / 'labels').write_text(text)
    assert read_export(tmp_path / 'labels') is None


def test_a_browser_shows_every_task_as_we_read_it(predict):
    (folder := Path('odd')).mkdir()
    turned, gamma = Image.Exif(), PngImagePlugin.PngInfo()
    turned[274] = 6
    gamma.add(b'gAMA', (100_000).to_bytes(4))
    for name in ['a.tif', 'b.heic', 'c.ppm', 'plain.jpg', 'plain.png', 'plain.webp']:
        PICTURE.save(folder / name)
    PICTURE.save(folder / 'plain_turned.jpg', exif=turned)
    PICTURE.save(folder / 'turned.webp', exif=turned)
    PICTURE.save(folder / 'gamma.png', pnginfo=gamma)
    PICTURE.save(folder / 'a_tiff.jpg', 'TIFF', compression='tiff_lzw')
    PICTURE.save(folder / 'moving.png', save_all=True, append_images=[ImageOps.invert(PICTURE)])
    PICTURE.convert('CMYK').save(folder / 'cmyk.jpg')
    Image.merge('RGBA', [*PICTURE.split(), PICTURE.convert('L')]).save(folder / 'clear.png')
    cv2.imwrite('odd/grey16.png', np.asarray(PICTURE)[..., 0].astype('u2') * 15)
    cv2.imwrite('odd/colour16.png', np.asarray(PICTURE).astype('u2') * 15)
    assert predict(*TASKS, images=folder).status == 0

    tasks = read_tasks()
    assert len(tasks) == len(list(folder.iterdir()))
    Path('blank.html').write_text('')
    draw = """async bytes => {
        const image = await createImageBitmap(new Blob([new Uint8Array(bytes)]));
        const pen = new OffscreenCanvas(image.width, image.height).getContext('2d');
        pen.drawImage(image, 0, 0);
        return [...pen.getImageData(0, 0, image.width, image.height).data];
    }"""
    with opened('blank.html') as page:
        for task in tasks:
            original, shown = Path(task['data']['path']), shown_file(task)
            assert (shown == original) == original.name.startswith('plain'), original
            drawn = page.evaluate(draw, list(shown.read_bytes()))
            ours = np.asarray(read_image(original).convert('RGBA')).ravel()
            assert np.abs(np.array(drawn) - ours).mean() < 1, original


def test_a_copy_is_private_is_no_input_and_leads_back_to_its_original(predict, warned):
    PICTURE.save(scan := Path('photos/000.tif'))
    scan.chmod(0o600)
    for _ in range(2):
        assert predict(*TASKS, images='.').status == 0
        tasks = read_tasks()
        assert len(tasks) == 7
    assert any('.tasks.images as a local storage' in warning for warning in warned)
    (task,) = [task for task in tasks if task['data']['path'].endswith('.tif')]
    assert not shown_file(task).stat().st_mode & 0o077
    (row,) = read_export(export('export.csv', [task], [[annotation('fox')]]))
    assert scan.samefile(row.path)


def test_untouched_files_are_written_again(predict, tasks):
    assert predict(*TASKS, classes=['cat', 'dog']).status == 0
    assert 'dog' in Path('tasks.interface.xml').read_text()


def test_files_without_fingerprints_or_a_checksum_are_written_again(predict, tasks):
    bare = [dict(task, data=dict(image=task['data']['image'])) for task in tasks]
    Path('tasks.json').write_text(json.dumps(bare))
    interface = Path('tasks.interface.xml')
    interface.write_text(re.sub(' *<!--.*\n', '', interface.read_text()))
    assert predict(*TASKS).status == 0 and read_tasks() == tasks


@pytest.mark.parametrize('work', ['export.json', 'min.json', 'interface'])
def test_a_users_work_is_not_overwritten(predict, tasks, work):
    if work == 'interface':
        file = Path('tasks.interface.xml')
        file.write_text(
            file.read_text().replace('</Choices>', '<Choice value="other" /></Choices>')
        )
    else:
        file = Path(export(work, tasks, [[annotation('fox')]])).replace('tasks.json')
    before = file.read_bytes()
    Path('out.csv').unlink()
    assert file.name in predict(*TASKS).refusal
    assert file.read_bytes() == before and not Path('out.csv').exists()
