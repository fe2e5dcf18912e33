"""Tables of labels, as people save them."""

import csv
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adaprompt_plugin import UserError
from adaprompt_plugin.images.catalog import Catalog
from adaprompt_plugin.predict.inputs.label_tables import read_label_rows
from adaprompt_plugin.predict.inputs.matching import Matcher
from adaprompt_plugin.predict.inputs.true_labels import class_reader, labels_of

NAMES = ['cat, tabby', '海狮', 'Ёж']
IMAGES = ['photos/a/1.png', 'photos/b/1.png', 'photos/b/2.JPG']


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_labels(table, paths, classes):
    matches = Matcher(table, paths, Catalog()).match(read_label_rows(table))
    return labels_of(matches, len(paths), class_reader(classes))


def write(name, text=''):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def test_invisible_characters_do_not_part_a_label_from_its_class():
    table = write('l.csv', 'path,label\na/1.png,dog\u200e\n\ufeffpath,label\n2.JPG,cat\n')
    labels = read_labels(table, IMAGES, ['\u200bcat', 'dog'])
    assert (labels.values.tolist(), labels.unused) == ([1, -1, 0], [])


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('l.csv', 'path,label\nphotos/a/1.png,Ёж\nphotos/b/2.JPG,"cat, tabby"\n'),
        ('photos/l.csv', 'Class;File Name\nёж;a\\1.png\nCAT, TABBY;./b/2.JPG\n;b/1.png\n'),
        (
            'l.csv',
            '\ufeffLabels\r\n\r\nid,image,label\r\n7,a/1,Ёж\r\n8,2.jpg,"cat, tabby"\r\n,,\r\n',
        ),
    ],
)
def test_label_files_as_they_are_saved(name, text):
    assert read_labels(write(name, text), IMAGES, NAMES).values.tolist() == [2, -1, 0]


@pytest.mark.parametrize(
    ('rows', 'cause'),
    [
        ('1.png,cat', 'could be photos/a/1.png or photos/b/1.png'),
        ('2.JPG,dgo', "line 2: Unknown class 'dgo'"),
        ('2.JPG,1', 'names in the place of numbers'),
        ('2.JPG,cat\nb/2.JPG,dog', "line 3: b/2.JPG has the label 'cat' too"),
        ('c/2.JPG,cat', 'labels none of the images'),
    ],
)
def test_a_doubtful_label_is_refused_with_its_line(rows, cause):
    with pytest.raises(UserError, match=cause):
        read_labels(write('l.csv', f'path,label\n{rows}\n'), IMAGES, ['cat', 'dog'])


@given(
    names=st.lists(st.text('aб猫,;|"', max_size=5), min_size=3, max_size=3),
    separator=st.sampled_from(',;\t|'),
    line_end=st.sampled_from(['\n', '\r\n', '\r']),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [['Labels']], [['Survey; May, 2024', ''], []]]),
    encoding=st.sampled_from(['utf-8', 'utf-8-sig']),
    order=st.permutations(range(3)),
)
def test_labels_do_not_depend_on_how_the_table_was_saved(
    names, separator, line_end, quoting, title, encoding, order
):
    classes = [f'{name}{number}' for number, name in enumerate(names)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows([*title, ['Path', 'Label'], *([IMAGES[i], classes[i]] for i in order)])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, 'l.csv').write_bytes(text.getvalue().encode(encoding))
        assert read_labels(Path(folder, 'l.csv'), IMAGES, classes).values.tolist() == [0, 1, 2]
