"""Folders, lists and class files, as people save them."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adaprompt_plugin import UserError
from adaprompt_plugin.classes.phrases import wordings
from adaprompt_plugin.predict.inputs.class_folders import classes_from_folders, labels_from_folders
from adaprompt_plugin.predict.inputs.classes import class_numbers, read_classes
from adaprompt_plugin.predict.inputs.paths import Inputs
from adaprompt_plugin.utils.text_files import read_text

NAMES = ['cat, tabby', '海狮', 'Ёж']


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=''):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def touch(*names):
    return [write(name) for name in names]


def test_a_folder_gives_its_images_in_order_and_passes_over_the_rest():
    images = touch('p/a/x/1.png', 'p/a/z.JPEG', 'p/a b/1.png', 'p/top.Tif')
    touch('p/.hidden.png', 'p/.thumbnails/1.png', 'p/a/notes.txt', 'p/a/phone.MOV')
    Path('p/a/loop').symlink_to('..')
    inputs = Inputs(['p', 'p/a/z.JPEG'])
    assert inputs.paths == images
    assert inputs.folders == ['a', 'a', 'a b', None]
    assert inputs.passed_over == {'.txt': 1, '.mov': 1}


@pytest.mark.parametrize('system', ['@eaDir', '#recycle', '@Recycle', '$RECYCLE.BIN', '__MACOSX'])
def test_a_systems_thumbnails_and_copies_are_no_photos(system):
    photos = touch('p/cat/1.jpg', 'p/dog/2.HEIC')
    copies = touch(f'p/cat/{system}/1.jpg/SYNOPHOTO_THUMB_M.jpg', f'p/{system}/3.jpg', 'p/._4.jpg')
    listed = write('all.txt', '\n'.join(photos + copies))
    for sources in (['p'], [f'p/{system}', 'p/cat', 'p/dog'], copies + photos, [listed]):
        inputs = Inputs(sources)
        assert inputs.paths == photos and inputs.passed_over[system]
        assert classes_from_folders(inputs) == ['cat', 'dog']
    assert Inputs([f'p/{system}']).paths == copies[1:2]


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('c.txt', '\ufeffcat\r\ndog\r\n\ufefffox\r\n'),
        ('c.txt', 'cat\ndog\ufefffox'),
        ('c.csv', '\ufeffid,class\n0,cat\n1,dog\n\ufeffid,class\n2,fox\n'),
    ],
)
def test_files_may_be_joined_end_to_end(name, text):
    assert read_classes(write(name, text)) == ['cat', 'dog', 'fox']


def test_a_wildcard_may_bring_other_files_along():
    touch('b.png', 'a.png', 'table.csv')
    write('README.txt', 'Photos of our trip\n')
    assert Inputs(['b.png', 'README.txt', 'table.csv', 'a.png']).paths == ['b.png', 'a.png']


def test_a_list_keeps_its_order_and_its_missing_files():
    touch('here.png', 'lists/beside.png', 'with space.png')
    write('lists/all.txt', '\ufeff"with space.png"\r\n\r\nbeside.png\r\ngone.png\r\nhere.png \r\n')
    expected = ['with space.png', 'lists/beside.png', 'gone.png', 'here.png']
    assert Inputs(['lists/all.txt']).paths == expected


def test_a_listed_path_with_two_meanings_is_refused():
    touch('a.png', 'lists/a.png')
    with pytest.raises(UserError, match=r'could also mean lists/a\.png'):
        Inputs([write('lists/all.txt', 'a.png\n')])


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('c.txt', 'cat, tabby\n海狮\nЁж'),
        ('c.TXT', '\ufeffcat, tabby\r\n\r\n 海狮 \r\nЁж\r\n\r\n'),
        ('c.txt', '"cat, tabby"\t\r海狮\t\rЁж\t\r'),
        ('c.csv', 'class\ncat, tabby\n海狮\nЁж\n'),
        ('c.csv', '\ufeffID,Class Name\r\n0,"cat, tabby"\r\n,\r\n1,海狮\r\n2,Ёж\r\n'),
        ('c.csv', 'Classes;\n;\nlabel;NAME\n0;cat, tabby\n1;海狮\n2;Ёж\n'),
        ('c.tsv', 'Our animals, 2024\n\nname\tlegs\ncat, tabby\t4\n海狮\t0\nЁж\t4\n'),
    ],
)
def test_class_files_as_they_are_saved(name, text):
    assert read_classes(write(name, text)) == NAMES


@pytest.mark.parametrize(
    ('name', 'text', 'cause'),
    [
        ('c.txt', '\n', 'at least two'),
        ('c.txt', 'cat,dog\n', 'one name a line'),
        ('c.txt', 'cat\tpet\ncow\tfarm\n', 'separator'),
        ('c.txt', 'label\nbox\ntape\n', 'a header or a class'),
        ('c.txt', 'cat\ndog\n\ufeffCat\n', 'the same class'),
        ('c.txt', 'cat\ndog\ncat.\n', 'the same class'),
        ('c.txt', 'caf\ufffd\ntea\n', 'wrong encoding'),
        ('c.csv', 'cat\ndog\nlabel\nbox\nbottle\n', 'a title or a row'),
        ('c.json', '{"cat": 0, "dog": 0}', 'the number 0'),
        ('c.txt', 'sea lion\ncat\nSea_Lion\n', "'sea lion' and 'Sea_Lion'"),
        ('c.txt', '\n'.join(map(str, range(25_001))), 'limit of 25,000'),
        ('c.yaml', '[\n"cat",\n"dog"\n]', 'not a class file'),
        ('c.csv', 'Animals\ncat\ndog\n', 'no header'),
        ('c.csv', 'class\nbox\nlabel\ntape\nglue\n', 'line 1 and line 3'),
        ('c.csv', 'name,category\ncat,pet\ncow,farm\n', "'name' and 'category'"),
        ('c.csv', 'id,name\n0,cat, tabby\n1,dog\n', 'line 2, has more cells'),
        ('c.csv', 'id,name\n0,cat\n1,"dog\n2,cow\n', 'after line 2'),
        ('c.csv', 'label\nbox\nlabel\nbottle\n', 'line 1 and line 3'),
        ('c.csv', 'Classes;\nAnimal;Notes\ncat;x\ndog;y\n', 'no header'),
        ('c.csv', 'Classes,2024\nname\ncat\ndog\n', 'line 1 and line 2'),
        ('c.csv', 'Category,Animals,v2\nid,name\n0,cat\n1,dog\n', 'line 1 and line 2'),
        ('c.csv', 'label,description\n0,cat\n1,dog\n', 'only numbers'),
        ('c.csv', 'name\ncat;1\ndog;2\n', 'line 2, has more cells'),
    ],
    ids=lambda value: value[:16],
)
def test_a_doubtful_class_file_is_refused_with_the_cause(name, text, cause):
    with pytest.raises(UserError, match=cause):
        read_classes(write(name, text))


@pytest.mark.parametrize(
    ('name', 'text', 'numbers'),
    [
        ('c.json', '{"0": "dog", "1": "cat"}', {0: 'dog', 1: 'cat'}),
        ('c.json', '{"10": "fox", "2": "cat", "1": "dog"}', {1: 'dog', 2: 'cat', 10: 'fox'}),
        ('c.json', '{"cat": 1, "dog": 0}', {0: 'dog', 1: 'cat'}),
        ('c.json', '{"id2label": {"1": "cat", "0": "dog"}}', {0: 'dog', 1: 'cat'}),
        ('c.json', '[{"id": 3, "name": "cat"}, {"id": 1, "name": "dog"}]', {1: 'dog', 3: 'cat'}),
        ('c.json', '{"0": "0 defects", "1": "1 or more"}', {0: '0 defects', 1: '1 or more'}),
        ('c.csv', 'ID,name\n7,dog\n3,cat\n', {7: 'dog', 3: 'cat'}),
        ('c.csv', '```csv\nid,name\n1.0,dog\n2.0,cat\n```\n', {1: 'dog', 2: 'cat'}),
        ('c.csv', 'label,name\n1,dog\n2,cat\n', {1: 'dog', 2: 'cat'}),
        ('c.csv', 'id,class,phrase\n1,dog,a pug\n1,dog,a boxer\n2,cat,\n', {1: 'dog', 2: 'cat'}),
        ('c.txt', 'id,name\n0,dog\n1,cat\n', {0: 'dog', 1: 'cat'}),
        ('c.txt', '0\tdog\n1\tcat\n', {0: 'dog', 1: 'cat'}),
        ('c.txt', '1. dog\n2. cat\n', {1: '1. dog', 2: '2. cat'}),
    ],
)
def test_a_class_file_may_state_numbers(name, text, numbers):
    assert class_numbers(write(name, text)) == numbers
    assert list(read_classes(name)) == list(numbers.values())


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('c.txt', 'dog\ncat\n'),
        ('c.txt', '1 star\n2 stars\n'),
        ('c.json', '["dog", "cat"]'),
        ('c.csv', 'name,legs\ndog,4\nhen,2\n'),
    ],
)
def test_a_position_or_an_amount_is_no_stated_number(name, text):
    assert class_numbers(write(name, text)) == {}


def test_a_class_is_one_however_its_rows_spell_it():
    table = 'class,phrase\ncat,a kitten\ncat.,a tabby\n# wild,\nSea-lion,a seal\nsea lion,a pup\n'
    expected = {'cat': ['a kitten', 'a tabby'], 'Sea-lion': ['a seal', 'a pup']}
    assert read_classes(write('c.csv', table)) == expected


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'cp1252', 'utf-16'])
@pytest.mark.parametrize(
    ('name', 'head', 'row'),
    [
        ('c.txt', '', '{name}'),
        ('c.txt', 'Class\r\n', '{name}'),
        ('c.txt', 'id\tname\r\n', '{n}\t{name}'),
        ('c.csv', 'id;name\r\n', '{n};{name}'),
        ('c.csv', 'id\tname\r\n', '{n}\t{name}'),
    ],
)
def test_class_files_as_excel_saves_them(encoding, name, head, row):
    names = [
        'café',
        'Größe',
        'œuf à la coque',
        '5 € note',
        'maçã',
        'chef\u2019s hat',
        'ÉTÉ',
        '5 m³',
    ]
    rows = (row.format(n=n, name=name) for n, name in enumerate(names))
    Path(name).write_bytes((head + '\r\n'.join(rows)).encode(encoding))
    assert read_classes(name) == names


@pytest.mark.parametrize(
    'data',
    [
        'кошка\nсобака'.encode('cp1251'),
        'кот\nёж'.encode('cp1251'),
        '猫\n狗'.encode('gbk'),
        '猫\n犬'.encode('shift_jis'),
        '고양이\n개'.encode('cp949'),
        'γάτα\nσκύλος'.encode('cp1253'),
        'żaba\nłódź'.encode('cp1250'),
        'café\nthé'.encode('mac_roman'),
        'café\nthé'.encode('cp850'),
        'cat\ndog'.encode('utf-16-le'),
        'café\n'.encode() + 'thé'.encode('cp1252'),
    ],
    ids=repr,
)
def test_another_encoding_never_gives_garbled_names(data):
    Path('c.txt').write_bytes(data)
    with pytest.raises(UserError, match='Save it as UTF-8'):
        read_classes('c.txt')


@given(st.text(st.characters(codec='utf-8', exclude_characters='\0\r\ufeff')))
def test_utf8_is_never_misread(text):
    with tempfile.TemporaryDirectory() as folder:
        assert read_text(write(f'{folder}/c.txt', text)) == text


@pytest.mark.parametrize(
    'splits',
    [('train', 'valid', 'test'), ('train',), ('seg_train/seg_train', 'seg_test/seg_test')],
)
def test_class_folders_inside_splits_give_the_labels(splits):
    touch(*(f'data/{split}/{name}/1.png' for split in splits for name in ('cat', 'dog')))
    inputs = Inputs(['data'])
    assert (classes := classes_from_folders(inputs)) == ['cat', 'dog']
    assert labels_from_folders(inputs, classes).values.tolist() == [0, 1] * len(splits)


def test_a_split_without_class_folders_has_no_labels():
    touch('d/test/1.png', 'd/train/Cat/1.png', 'd/train/dog/1.png', 'd/val/cat/1.png')
    inputs = Inputs(['d'])
    assert labels_from_folders(inputs, classes_from_folders(inputs)).values.tolist() == [
        -1,
        0,
        1,
        0,
    ]


@pytest.mark.parametrize(
    'paths',
    [
        ['car/1.png', 'train/1.png'],
        ['car/2020/1.png', 'car/2021/1.png', 'train/2020/1.png', 'train/2021/1.png'],
        ['car/test/1.png', 'car/train/1.png', 'train/test/1.png', 'train/train/1.png'],
    ],
)
def test_a_train_may_be_a_class(paths):
    touch(*(f'p/{path}' for path in paths))
    assert classes_from_folders(Inputs(['p'])) == ['car', 'train']


@pytest.mark.parametrize(
    ('tops', 'classes'),
    [
        (['extra', 'test', 'train'], ['cat', 'dog']),
        (['photo', 'sketch'], ['cat', 'dog']),
        (['.'], ['test', 'train']),
        (['.'], ['0 defects', '1 or more defects']),
    ],
)
def test_folders_with_two_readings_are_refused_until_the_classes_are_named(tops, classes):
    touch(*(f'p/{top}/{name}/1.png' for top in tops for name in classes))
    with pytest.raises(UserError, match='--classes'):
        classes_from_folders(Inputs(['p']))
    assert labels_from_folders(Inputs(['p']), classes).values.tolist() == [0, 1] * len(tops)


def test_a_folder_is_found_without_its_mark_or_by_its_number():
    touch('p/0 cat/1.png', 'p/1 dog/1.png', 'q/1/1.png', 'q/2/1.png', 'r/01.cat/1.png')
    assert labels_from_folders(Inputs(['p']), ['dog', 'cat']).values.tolist() == [1, 0]
    labels = labels_from_folders(Inputs(['q']), ['dog', 'cat'], {1: 'cat', 2: 'dog'})
    assert labels.values.tolist() == [1, 0]
    touch('r/02.dog/1.png')
    assert wordings(classes_from_folders(Inputs(['r']))) == [['cat'], ['dog']]


def test_folders_are_tied_to_classes_by_name_and_not_by_position():
    touch('p/Sea_Lion/1.png', 'p/cat/2020/2.png', 'p/loose.png', 'p/dog/.keep')
    inputs = Inputs(['p'])
    assert classes_from_folders(inputs) == ['Sea_Lion', 'cat']
    assert labels_from_folders(inputs, ['dog', 'cat', 'sea lion']).values.tolist() == [2, 1, -1]


def test_class_folders_may_be_given_one_by_one():
    touch('p/cat/1.png', 'p/dog/1.png')
    assert classes_from_folders(Inputs(['p/cat/', 'p/dog/1.png'])) == ['cat', 'dog']
