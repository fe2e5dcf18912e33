"""The members of tar and zip files: their names, their bytes, and damage."""

import gzip
import os
import stat
import struct
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from containers import write_tar, write_zip

from adaprompt_plugin import UserError
from adaprompt_plugin.images.catalog import Catalog
from adaprompt_plugin.images.storage import archives, blobs
from adaprompt_plugin.images.storage.indexes import forget_indexes
from adaprompt_plugin.predict.inputs.class_folders import classes_from_folders
from adaprompt_plugin.predict.inputs.paths import Inputs

BOTH = pytest.mark.parametrize(('name', 'write'), [('a.tar', write_tar), ('a.zip', write_zip)])
THREE = [(f'{number}.jpg', bytes([65 + number]) * 700) for number in range(3)]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(*sources):
    """Each name with its bytes, or with the reason why it has none."""

    def read(name):
        try:
            return Catalog().read_bytes(name)
        except UserError as error:
            return str(error).removeprefix(f'Cannot read {name}: ')

    return {name: read(name) for name in Inputs(sources).paths}


def link(name, kind, target):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info, b''


@BOTH
def test_members_come_in_stored_order_without_sidecars_or_system_files(name, write):
    stored = ['b.jpg', 'b.cls', 'b.json', './a.png', 'a.txt', '__MACOSX/._a.png', '.x/c.jpg']
    inputs = Inputs([write(name, [(member, b'.') for member in [*stored, 'old.zip']])])
    assert inputs.paths == [f'{name}/b.jpg', f'{name}/a.png']
    assert inputs.passed_over.keys() == {'.cls', '.json', '.txt', '__MACOSX', '.zip'}


@BOTH
@pytest.mark.filterwarnings('ignore:Duplicate name')
def test_every_member_has_a_name_of_its_own_below_its_archive(name, write):
    stored = ['a.jpg', 'a.jpg', 'a (2).jpg', '/etc/b.jpg', '../../c.jpg', 'x\\é.jpg', 'd.tar/e.jpg']
    named = ['a.jpg', 'a (2).jpg', 'a (2) (2).jpg', 'etc/b.jpg', '__/__/c.jpg', 'x/é.jpg']
    write(name, [(member, b'%d' % number) for number, member in enumerate(stored)])
    expected = {f'{name}/{own}': b'%d' % n for n, own in enumerate([*named, 'd.tar/e.jpg'])}
    assert contents(name) == expected


def test_names_in_other_encodings():
    latin = os.fsdecode(b'caf\xe9.jpg')
    assert contents(write_tar('a.tar', [(latin, b'1')])) == {f'a.tar/{latin}': b'1'}
    data = Path(write_zip('a.zip', [('XX.jpg', b'1'), ('YY.jpg', b'2')])).read_bytes()
    Path('a.zip').write_bytes(data.replace(b'XX', 'é'.encode()).replace(b'YY', b'\x84s'))
    assert contents('a.zip') == {'a.zip/é.jpg': b'1', 'a.zip/äs.jpg': b'2'}


def test_a_link_leads_to_another_member_and_never_outside():
    Path('secret.jpg').write_bytes(b'secret')
    symbolic = dict(near='../a.jpg', up='../../secret.jpg', far=os.path.abspath('secret.jpg'))
    symbolic['loop'] = 'loop.jpg'
    links = [link(f'x/{name}.jpg', tarfile.SYMTYPE, to) for name, to in symbolic.items()]
    write_tar('a.tar', [('a.jpg', b'1'), link('hard.jpg', tarfile.LNKTYPE, './a.jpg'), *links])
    infos = [zipfile.ZipInfo(f'x/{name}.jpg') for name in symbolic]
    for info in infos:
        info.external_attr = stat.S_IFLNK << 16
    write_zip('a.zip', [('a.jpg', b'1'), ('b.jpg', b'1'), *zip(infos, symbolic.values())])  # noqa: B905
    for name in 'a.tar', 'a.zip':
        broken = 'it is a link to nothing in its archive.'
        assert list(contents(name).values()) == [b'1'] * 3 + [broken] * 3


@pytest.mark.parametrize('method', [0, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_damaged_member_of_a_zip_leaves_the_others(method):
    data = bytearray(Path(write_zip('a.zip', THREE, method)).read_bytes())
    with zipfile.ZipFile('a.zip') as archive:
        info = archive.infolist()[1]
    data[info.header_offset + 35 + info.compress_size // 2] ^= 0x55
    Path('a.zip').write_bytes(data)
    assert list(contents('a.zip').values()) == [THREE[0][1], 'it is damaged.', THREE[2][1]]


@pytest.mark.parametrize(
    ('harm', 'left'),
    [
        (lambda data: data[:1536] + b'?' * 20 + data[1556:], [0, 2]),
        (lambda data: b'?' * 20 + data[20:], [1, 2]),
        (lambda data: data[:2400], [0]),
        (lambda data: data[:3072], [0, 1]),
        (lambda data: data[:3100], [0, 1]),
        (lambda data: b'', []),
        (lambda data: b'<html>' * 500, []),
    ],
)
def test_a_damaged_tar_gives_what_is_whole_and_is_reported(harm, left):
    Path('a.tar').write_bytes(harm(Path(write_tar('a.tar', THREE)).read_bytes()))
    found = contents('a.tar')
    whole = {name: data for name, data in found.items() if isinstance(data, bytes)}
    assert whole == {f'a.tar/{number}.jpg': THREE[number][1] for number in left}
    assert 'damaged' in found['a.tar']


def test_joined_tars_and_global_headers_are_no_damage():
    with tarfile.open('a.tar', 'w', pax_headers=dict(comment='of git')) as tar:
        tar.addfile(tarfile.TarInfo('empty.jpg'))
    joined = Path('a.tar').read_bytes() + Path(write_tar('b.tar', THREE)).read_bytes()
    Path('a.tar').write_bytes(joined)
    assert list(contents('a.tar').values()) == [b'', *(data for _, data in THREE)]


@pytest.mark.parametrize('method', [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_bomb_is_not_inflated_whatever_its_header_says(method, monkeypatch):
    data = Path(write_zip('a.zip', [('a.jpg', bytes(size := 2**24))], method)).read_bytes()
    Path('liar.zip').write_bytes(data.replace(struct.pack('<I', size), struct.pack('<I', 100)))
    monkeypatch.setattr(blobs, 'MAX_BYTES', 2**20)
    Inputs(['a.zip'])
    tracemalloc.start()
    found, peak = contents('a.zip', 'liar.zip'), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(found.values()) == ['it is past the limit of 1 MiB.', 'it is damaged.']
    assert peak < 0.6 * size  # LZMA's dictionary takes half.


def test_a_compressed_tar_is_refused_with_the_remedy():
    packed = gzip.compress(Path(write_tar('a.tar', THREE)).read_bytes())
    for name in 'b.tar.gz', 'b.tar', 'photo.jpg':
        Path(name).write_bytes(packed)
    with pytest.raises(UserError, match='gunzip'):
        Inputs(['a.tar', 'b.tar.gz'])
    assert 'gunzip' in contents('b.tar')['b.tar']
    assert Inputs(['photo.jpg', 'b.tar.gz']).passed_over == {'.tar.gz': 1}


def test_a_folder_gives_its_archives_only_if_it_has_no_images():
    write_tar('p/shards.tar/a.tar', THREE[:1])
    assert contents('p') == {'p/shards.tar/a.tar/0.jpg': THREE[0][1]}
    Path('p/photo.jpg').touch()
    told = []
    assert Inputs(['p'], tell=told.append).paths == ['p/photo.jpg'] and 'not read: 1' in told[0]


@pytest.mark.parametrize(
    'layout',
    [
        {'0.tar': ['cat/1.jpg'], '1.tar': ['dog/1.jpg', 'cat/2.jpg']},
        {'cat.tar': ['1.jpg'], 'dog.tar': ['dog/1.jpg']},
        {'cat/0.tar': ['1.jpg'], 'dog/0.tar': ['1.jpg']},
        {'train/cat.tar': ['1.jpg'], 'val/dog.tar': ['1.jpg']},
        {'pets.tar': ['pets/train/cat/1.jpg', 'pets/val/dog/1.jpg']},
    ],
)
def test_class_folders_in_and_around_archives(layout):
    for name, members in layout.items():
        write_tar(f'p/{name}', [(member, b'.') for member in members])
    assert classes_from_folders(Inputs(['p'])) == ['cat', 'dog']


def test_a_list_may_name_members():
    write_tar('lists/a.tar', THREE)
    Path('lists/all.txt').write_text('a.tar/2.jpg\na.tar/gone.jpg\na.tar\n')
    found = contents('lists/all.txt', 'lists/a.tar/0.jpg')
    assert [Path(name).stem for name in found] == ['2', 'gone', '0', '1']
    assert found['lists/a.tar/gone.jpg'] == 'its archive has no such member.'
    with pytest.raises(UserError, match='no file or folder'):
        Inputs(['lists/a.tar/gone.jpg'])


def test_each_shard_is_indexed_once_and_none_stays_open(cache, monkeypatch):
    shards = [write_tar(f'{number}.tar', THREE) for number in range(20)]
    built, build, handles = [], archives._build, len(os.listdir('/dev/fd'))
    monkeypatch.setattr(archives, '_build', lambda blob: built.append(blob.name) or build(blob))
    names = Inputs(shards).paths
    Catalog().survey(names)
    assert not any(cache.rglob('*.npz'))
    Catalog(cached=True).survey(names)
    forget_indexes()  # As in another process.
    next(cache.rglob('*.npz')).write_bytes(b'PK\3\4 damaged')
    for name in sorted(names, key=os.path.basename):
        assert Catalog().read_bytes(name) == dict(THREE)[os.path.basename(name)]
    assert len(built) == len(shards) + 1 and len(os.listdir('/dev/fd')) <= handles
    write_tar('0.tar', [('0.jpg', b'new' * 9000)])
    assert Catalog().read_bytes('0.tar/0.jpg') == b'new' * 9000


def test_too_many_images_are_refused_before_the_rest_is_listed(monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.predict.inputs.paths.MOST_IMAGES', 2)
    with pytest.raises(UserError, match='up to 2 images'):
        Inputs([write_tar('a.tar', THREE)])
