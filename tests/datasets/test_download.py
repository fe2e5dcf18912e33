"""Fetching data sets, from a server of the tests' own."""

import errno
import hashlib
import io
import multiprocessing
import shutil
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import trees
from small import write_cifar_c

from adaprompt_plugin import UserError
from adaprompt_plugin.datasets import (
    CIFAR10C,
    ImageNetC,
    ImageNetSketch,
    ImageNetV2,
    TinyImageNetC,
    transfer,
)
from adaprompt_plugin.datasets.corruptions import BENCHMARK, GROUPS
from adaprompt_plugin.datasets.download import Archive

FORK = multiprocessing.get_context('fork')
PART = '.CIFAR-10-C.tar.download'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.asked.append(self.path)
        server.headers.append(self.headers)
        if self.path not in server.files:
            return self.send_error(404)
        if server.refusals:
            self.send_response(server.refusals.pop())
            self.send_header('Retry-After', '7')
            return self.end_headers()
        body = server.files[self.path]
        start = int(self.headers.get('Range', 'bytes=0-')[6:-1]) if server.takes_ranges else 0
        if start >= len(body):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header('Content-Length', str(len(body) - start))
        self.end_headers()
        middle = max(start, len(body) // 2)
        self.wfile.write(body[start:middle])
        if server.halfway():
            self.wfile.write(body[middle:])

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(('127.0.0.1', 0), Handler)
        self.files, self.asked, self.headers, self.refusals = {}, [], [], []
        self.takes_ranges = True
        self.halfway = lambda: True  # Whether to send the rest.

    def publish(self, name, body, algorithm='md5'):
        self.files[f'/{name}'] = body
        checksum = f'{algorithm}:{hashlib.new(algorithm, body).hexdigest()}'
        return Archive(f'http://127.0.0.1:{self.server_port}/{name}', len(body), checksum)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between attempts, which are not taken. The chunks suit the small archives."""
    asked = []
    monkeypatch.setattr(transfer, 'time', SimpleNamespace(sleep=asked.append))
    monkeypatch.setattr(transfer, 'CHUNK_BYTES', 512)
    return asked


def tar_of(*folders, mode='w', extra=None):
    body = io.BytesIO()
    with tarfile.open(fileobj=body, mode=mode) as tar:
        for folder in folders:
            tar.add(folder, folder.name)
        if extra:
            tar.addfile(extra)
    return body.getvalue()


@pytest.fixture
def source(tmp_path):
    return write_cifar_c(tmp_path / 'source/CIFAR-10-C', ['fog'], rows=4)


@pytest.fixture
def cifar(server, source, monkeypatch):
    monkeypatch.setattr(CIFAR10C, 'archive', server.publish('CIFAR-10-C.tar', tar_of(source)))
    return CIFAR10C.archive


@pytest.fixture
def root(tmp_path):
    return tmp_path / 'data'


def contents(root):
    return sorted(path.name for path in root.iterdir() if path.suffix != '.lock')


@pytest.mark.parametrize('given', ['.', 'CIFAR-10-C'])
def test_a_missing_set_is_fetched_once_with_progress(server, cifar, root, capfd, given):
    assert len(CIFAR10C(root / given, 'fog')) == len(CIFAR10C(root / given, 'fog')) == 4
    assert '100%' in capfd.readouterr().err
    assert server.asked == ['/CIFAR-10-C.tar'] and contents(root) == ['CIFAR-10-C']


def test_a_wrong_checksum_leaves_nothing(server, cifar, root):
    server.files['/CIFAR-10-C.tar'] += bytes(512)
    with pytest.raises(UserError, match='checksum is wrong'):
        CIFAR10C(root, 'fog')
    assert contents(root) == []


def test_an_interrupted_download_never_passes_for_a_whole_one(server, cifar, root):
    server.halfway = lambda: False
    with pytest.raises(UserError, match='Cannot download'):
        CIFAR10C(root, 'fog')
    assert contents(root) == [PART]
    server.halfway = lambda: True
    assert len(CIFAR10C(root, 'fog')) == 4 and contents(root) == ['CIFAR-10-C']
    assert server.headers[-1]['Range'] == f'bytes={cifar.size // 2}-'


def test_the_client_names_itself(server, cifar, root):
    CIFAR10C(root, 'fog')
    assert server.headers[0]['User-Agent'].startswith('AdaPrompt/')


@pytest.mark.parametrize('takes_ranges', [True, False])
def test_a_stall_is_given_up_and_the_download_goes_on(
    server, cifar, root, monkeypatch, takes_ranges
):
    monkeypatch.setattr(transfer, 'TIMEOUT_SECONDS', 1)
    over, server.takes_ranges = threading.Event(), takes_ranges
    server.halfway = lambda: len(server.asked) > 1 or not over.wait(60)
    assert len(CIFAR10C(root, 'fog')) == 4
    over.set()
    assert server.headers[-1]['Range'] == f'bytes={cifar.size // 2}-'


def test_attempts_that_bring_something_are_not_counted(server, cifar, root, monkeypatch):
    monkeypatch.setattr(transfer, 'PAUSES', (1, 2))
    server.refusals = [503]

    def break_off_once():
        server.refusals, server.halfway = [503], lambda: True

    server.halfway = break_off_once
    assert len(CIFAR10C(root, 'fog')) == 4 and len(server.asked) == 4


def test_a_busy_server_is_asked_again_when_it_says(server, cifar, root, pauses):
    server.refusals = [503, 429]
    assert len(CIFAR10C(root, 'fog')) == 4 and pauses == [7, 7]


@pytest.mark.parametrize('length', [1000, 10**6])
def test_a_part_with_other_bytes_is_fetched_anew(server, cifar, root, length):
    root.mkdir()
    (root / PART).write_bytes(b'x' * length)
    assert len(CIFAR10C(root, 'fog')) == 4 and contents(root) == ['CIFAR-10-C']


def test_a_full_disk_while_unpacking_does_not_cost_the_download(server, cifar, root, monkeypatch):
    def fill_up(*_, **__):
        raise OSError(errno.ENOSPC, 'No space left on device')

    with monkeypatch.context() as patch, pytest.raises(UserError, match='archive is kept'):
        patch.setattr(shutil, 'unpack_archive', fill_up)
        CIFAR10C(root, 'fog')
    assert len(CIFAR10C(root, 'fog')) == 4
    assert server.headers[-1]['Range'] == f'bytes={cifar.size}-'


def test_a_linked_private_folder_stays_linked_and_private(cifar, root, tmp_path):
    (disk := tmp_path / 'disk').mkdir(mode=0o700)
    root.mkdir()
    (root / 'CIFAR-10-C').symlink_to(disk)
    assert len(CIFAR10C(root, 'fog')) == 4
    assert (root / 'CIFAR-10-C').is_symlink() and disk.stat().st_mode & 0o777 == 0o700


def test_a_killed_download_is_made_good_by_the_next(server, cifar, root):
    job = FORK.Process(target=CIFAR10C, args=(root, 'fog'))
    server.halfway = job.kill
    job.start()
    job.join(60)
    assert job.exitcode == -9 and set(contents(root)) <= {PART}
    server.halfway = lambda: True
    assert len(CIFAR10C(root, 'fog')) == 4 and contents(root) == ['CIFAR-10-C']


def test_two_processes_share_one_download(server, cifar, root, monkeypatch):
    both_found_nothing = FORK.Barrier(2)
    monkeypatch.setattr(
        'adaprompt_plugin.datasets.download._require_consent',
        lambda *_: both_found_nothing.wait(60),
    )
    jobs = [FORK.Process(target=CIFAR10C, args=(root, 'fog')) for _ in range(2)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(60)
    assert [job.exitcode for job in jobs] == [0, 0] and len(server.asked) == 1


@pytest.mark.parametrize(
    ('name', 'link'), [('../../../out', ''), ('CIFAR-10-C/x', '../../../../out')]
)
def test_an_archive_cannot_reach_outside_its_folder(server, source, root, monkeypatch, name, link):
    member = tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    monkeypatch.setattr(CIFAR10C, 'archive', server.publish('a.tar', tar_of(source, extra=member)))
    with pytest.raises(UserError, match='Cannot unpack'):
        CIFAR10C(root, 'fog')
    assert contents(root) == [] and contents(root.parent) == ['data', 'source']


def test_offline_one_line_says_what_to_put_where_and_that_works(
    server, cifar, root, adaprompt, tiny_clip, pauses
):
    server.shutdown(), server.server_close()
    command = ['test', 'zeroshot_cifar10c', '--backbone', tiny_clip, '--corruptions', 'fog']
    assert adaprompt(*command).refusal.endswith(f'Fetch {cifar.url} (0.0 GB) and put it in {root}.')
    assert not pauses
    (root / cifar.name).write_bytes(server.files['/CIFAR-10-C.tar'])
    assert adaprompt(*command).status == 0
    assert contents(root) == ['CIFAR-10-C', 'CIFAR-10-C.tar']


def test_a_servers_refusal_is_quoted(server, cifar, root):
    server.files.clear()
    with pytest.raises(UserError, match=r'Cannot download CIFAR-10-C\.tar \(HTTP 404\)'):
        CIFAR10C(root, 'fog')


def test_a_folder_of_other_things_is_left_alone(server, cifar, root):
    (root / 'CIFAR-10-C').mkdir(parents=True)
    (root / 'CIFAR-10-C/notes.txt').touch()
    with pytest.raises(UserError, match='does not hold the data set'):
        CIFAR10C(root, 'fog')
    assert contents(root / 'CIFAR-10-C') == ['notes.txt'] and not server.asked


@pytest.mark.parametrize(
    ('download', 'typed', 'refusal'),
    [
        ('ask', None, r'needs CIFAR-10-C\.tar \(5\.1 GB\)\. Pass --yes'),
        ('ask', '\n', 'Pass --yes'),
        ('ask', '', 'Pass --yes'),
        ('ask', 'Y \n', None),
        (True, None, None),
        (False, 'y\n', 'downloads are off'),
        ('no', 'y\n', "download is True, False or 'ask'"),
    ],
)
def test_above_five_gigabytes_it_asks(server, cifar, root, monkeypatch, download, typed, refusal):
    monkeypatch.setattr(CIFAR10C, 'archive', replace(cifar, size=5_100_000_000))
    monkeypatch.setattr(sys, 'stdin', io.StringIO(typed))
    sys.stdin.isatty = lambda: typed is not None
    if refusal:
        with pytest.raises(UserError, match=refusal):
            CIFAR10C(root, 'fog', download=download)
    else:
        CIFAR10C(root, 'fog', download=download)
    assert len(server.asked) == (not refusal)


def test_the_yes_flag_answers_that_question(cifar, monkeypatch, run, root):
    monkeypatch.setattr(CIFAR10C, 'archive', replace(cifar, size=5_100_000_000))
    assert run('zeroshot_cifar10c', '--data-root', root, '--yes')['images'] == 4


def test_v2s_gz_is_not_compressed(server, tmp_path, root, monkeypatch):
    body = tar_of(trees.write_imagenet_v2(tmp_path))
    monkeypatch.setattr(ImageNetV2, 'archive', server.publish('v2.tar.gz', body, 'sha256'))
    assert ImageNetV2(root).domains[0].labels.tolist() == [0, 1, 2, 10]


def test_sketch_comes_as_a_zip(server, tmp_path, root, monkeypatch):
    body = io.BytesIO()
    with zipfile.ZipFile(body, 'w') as zipped:
        for path in trees.write_imagenet_sketch(tmp_path, classes=3).rglob('*.JPEG'):
            zipped.write(path, path.relative_to(tmp_path))
    monkeypatch.setattr(ImageNetSketch, 'archive', server.publish('s.zip', body.getvalue()))
    assert len(ImageNetSketch(root)) == 3


@pytest.fixture
def imagenet_c(server, tmp_path, monkeypatch):
    """Compressed under the name .tar, and with no top folder."""
    folder = trees.write_imagenet_c(tmp_path, BENCHMARK, classes=1)
    archives = {
        members: server.publish(f'{group}.tar', tar_of(*(folder / m for m in members), mode='w:gz'))
        for group, members in GROUPS.items()
    }
    monkeypatch.setattr(ImageNetC, 'archives', archives)


def test_imagenet_c_fetches_only_the_archives_that_it_needs(server, imagenet_c, root):
    ImageNetC(data_root=root, corruptions='fog')
    assert server.asked == ['/weather.tar']
    assert len(ImageNetC(data_root=root, corruptions=['snow', 'pixelate'])) == 2
    assert server.asked == ['/weather.tar', '/digital.tar']
    shutil.rmtree(root / 'ImageNet-C/snow')
    with pytest.raises(UserError, match='snow/5 is missing'):
        ImageNetC(data_root=root, corruptions='snow')


def test_tinys_extra_corruptions_join_the_others(server, tmp_path, root, monkeypatch):
    main = trees.write_tiny_imagenet_c(tmp_path / 'main', ['fog'], [5], classes=2)
    extra = trees.write_tiny_imagenet_c(tmp_path / 'extra', ['spatter'], [5], classes=2)
    folders = main, extra.rename(extra.with_name('Tiny-ImageNet-C-extra'))
    archives = [server.publish(f'{folder.name}.tar', tar_of(folder)) for folder in folders]
    monkeypatch.setattr(
        TinyImageNetC, 'archives', dict(zip(TinyImageNetC.archives, archives, strict=True))
    )
    assert len(TinyImageNetC(data_root=root, corruptions=['spatter', 'fog'])) == 4
    assert contents(root / 'Tiny-ImageNet-C') == ['fog', 'spatter']
