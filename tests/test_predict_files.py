"""Folders, lists and class files, as people save them."""

from pathlib import Path

import pytest
from mmengine.logging import MMLogger

from adaprompt_plugin import UserError
from adaprompt_plugin.predict.class_folders import classes_from_folders, labels_from_folders
from adaprompt_plugin.predict.classes import read_classes
from adaprompt_plugin.predict.inputs import Inputs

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
        ('c.txt', '\ufeffcat\r\ndog\r\n\ufeffCat\r\nfox\r\n'),
        ('c.txt', 'cat\ndog\ufeffcat\nfox'),
        ('c.csv', '\ufeffclass\ncat\ndog\n\ufeffclass\ncat\nfox\n'),
    ],
)
def test_a_class_that_two_joined_files_share_is_one_class(warned, name, text):
    assert read_classes(write(name, text)) == ['cat', 'dog', 'fox']
    assert len(warned) == 1 and 'Each is one class' in warned[0]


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
        ('c.txt', '0\tcat\n1\tdog\n', 'separator'),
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
    ('name', 'text', 'notice'),
    [
        ('c.csv', 'cat\ndog\nlabel\nbox\nbottle\n', "'cat', 'dog' as a title"),
        ('c.txt', 'Class\ncat\ndog\n', "'Class' is read as a class"),
        ('c.txt', 'id,name\n0,cat\n1,dog\n', "'id,name' is read as a class"),
    ],
)
def test_a_row_that_may_be_a_class_or_a_heading_is_pointed_out(
    caplog, monkeypatch, name, text, notice
):
    monkeypatch.setattr(MMLogger.get_current_instance(), 'handlers', [caplog.handler])
    read_classes(write(name, text))
    assert notice in caplog.text


def test_another_encoding_is_refused():
    Path('c.txt').write_text('café\nthé\n', 'cp1252')
    with pytest.raises(UserError, match='Save it as UTF-8'):
        read_classes('c.txt')


def test_folders_are_tied_to_classes_by_name_and_not_by_position():
    touch('p/Sea_Lion/1.png', 'p/cat/2020/2.png', 'p/loose.png', 'p/dog/.keep')
    inputs = Inputs(['p'])
    assert classes_from_folders(inputs) == ['Sea_Lion', 'cat']
    assert labels_from_folders(inputs, ['dog', 'cat', 'sea lion']).values.tolist() == [2, 1, -1]


def test_class_folders_may_be_given_one_by_one():
    touch('p/cat/1.png', 'p/dog/1.png')
    assert classes_from_folders(Inputs(['p/cat/', 'p/dog/1.png'])) == ['cat', 'dog']
