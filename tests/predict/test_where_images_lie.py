"""`predict`, the inferencer and the review on archives, buckets, web servers and videos."""

import io
import json
import os
import stat
import sys
from pathlib import Path
from urllib.parse import unquote

import fsspec
import numpy as np
import pandas
import pytest
from containers import members_of, serving, write_tar, write_video, write_zip
from moto.moto_server.werkzeug_app import create_backend_app
from photos import CLASSES, confidences, contents, read_rows, sha256, write_photos
from PIL import Image
from small import pictures
from werkzeug import Request, Response
from werkzeug.utils import send_file

from adaprompt_plugin import AdaPromptInferencer, Review, UserError
from adaprompt_plugin.images import opening
from adaprompt_plugin.images.catalog import Catalog
from adaprompt_plugin.images.storage.indexes import forget_indexes
from adaprompt_plugin.predict.inputs.paths import Inputs
from adaprompt_plugin.predict.review.server.app import make_app
from adaprompt_plugin.predict.review.server.outputs import Outputs
from adaprompt_plugin.predict.review.server.refits import Refits
from adaprompt_plugin.predict.review.server.session import Session

NAMED = ['--classes', *CLASSES]
SECRET = 'made-up-0pen5esame'


@pytest.fixture
def photos(adaprompt):
    """They lie loose in `photos`, and packed in `shards`."""
    members = members_of(paths := write_photos('photos'), 'photos')
    write_tar('shards/0.tar', [*members[:10], ('bear/000.cls', b'0')])
    write_zip('shards/1.zip', members[10:])
    return paths


@pytest.fixture
def predict(adaprompt, fitted_clip):
    def run(*arguments, status=0):
        outcome = adaprompt('predict', *arguments, '--backbone', fitted_clip, '--out', 'out.csv')
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def bucket(monkeypatch, photos):
    """The requests to an S3 server on loopback, whose bucket `pets` has the photos and shards."""
    with serving(create_backend_app('s3')) as (address, requests):
        for name in [name for name in os.environ if name.startswith('AWS_')]:
            monkeypatch.delenv(name)
        settings = dict(ACCESS_KEY_ID='made-up', SECRET_ACCESS_KEY=SECRET)
        settings |= dict(ENDPOINT_URL=f'http://{address}', EC2_METADATA_DISABLED='true')
        settings |= dict(CONFIG_FILE=os.devnull, SHARED_CREDENTIALS_FILE=os.devnull)
        for name, value in settings.items():
            monkeypatch.setenv(f'AWS_{name}', value)
        monkeypatch.setenv('no_proxy', '*')
        monkeypatch.setitem(fsspec.config.conf, 's3', dict(endpoint_url=f'http://{address}'))
        (s3 := fsspec.filesystem('s3')).mkdir('pets')
        s3.pipe({f'pets/{p}': Path(p).read_bytes() for p in [*photos, *Path('shards').iterdir()]})
        yield requests
        s3.rm('pets', recursive=True)


@pytest.fixture
def web(photos):
    """A server of the current folder, which wants SECRET as a password or in the query."""

    @Request.application
    def app(request):
        if SECRET not in (request.args.get('sig'), getattr(request.authorization, 'password', '')):
            return Response(status=403)
        if not (path := Path(request.args.get('file', request.path[1:])).absolute()).is_file():
            return Response(status=404)
        return send_file(path, request.environ, conditional='whole' not in request.args)

    with serving(app) as served:
        yield served


def write_clips():
    """Five seconds of a bear, and three of a fox."""
    for label, seconds in (0, 5), (1, 3):
        write_video(f'clips/{CLASSES[label]}/a.mp4', pictures([label] * 10 * seconds))


def test_loose_files_shards_and_a_bucket_give_the_same_labels(predict, bucket):
    def labels(*images):
        predict(*images, '--class-folders', '--no-store', '--report', 'report.json')
        rows, report = read_rows('out.csv'), json.loads(Path('report.json').read_text())
        return [row['label'] for row in rows], confidences(rows).tolist(), report['accuracy']

    loose = labels('photos')
    assert len(set(loose[0])) > 1
    assert labels('shards') == loose
    assert labels('s3://pets/photos') == loose
    assert labels('s3://pets/shards/*', '--workers', 2, '--batch-size', 64) == loose
    assert read_rows('out.csv')[0]['path'] == 's3://pets/shards/0.tar/bear/000.png'
    assert stat.S_IMODE(os.stat('out.csv').st_mode) == 0o600


def test_a_bucket_is_read_in_few_requests_and_only_once(bucket, photos):
    def survey():
        forget_indexes()
        bucket.clear()
        names, catalog = Inputs(['s3://pets/shards/', 's3://pets/photos/f*']).paths, Catalog(True)
        catalog.survey(names)
        return list(map(catalog.fingerprint, names)), [p for _, p in bucket if p != '/pets']

    fingerprints, requests = survey()
    assert fingerprints == list(map(sha256, photos + photos[8:16]))
    assert sum('shards/' in path for path in requests) <= 8
    assert not [path for path in survey()[1] if '.' in path]

    (catalog := Catalog()).survey(names := ['s3://pets/photos/fox/001.png'])
    fsspec.filesystem('s3').pipe('pets/photos/fox/001.png', Path(photos[0]).read_bytes())
    with pytest.raises(UserError, match='changed during the run'):
        catalog.read(names[0])
    assert survey()[0][24] == sha256(photos[0])
    for wrong in 's3://pets/none', 's3://pets/none.jpg', 's3://pets/*.gif', 's3://nobodys/a.tar':
        with pytest.raises(UserError, match='Check the URL'):
            Inputs([wrong])


def test_numbered_shards_are_not_taken_for_classes(predict, photos):
    for number in range(2):
        members = [(f'{number}.png', Path(photos[number]).read_bytes()), (f'{number}.cls', b'1')]
        write_tar(f'series/train-00{number}.tar', members)
    assert 'numbered shards' in predict('series', '--class-folders', status=1).refusal


def test_a_missing_backend_gets_one_line(predict, monkeypatch):
    monkeypatch.setitem(sys.modules, 'gcsfs', None)
    assert predict('gs://pets/a.tar', *NAMED, status=1).refusal.endswith('pip install gcsfs')
    assert 'knows no s4://' in predict('s4://pets/a.tar', *NAMED, status=1).refusal


def test_what_a_run_cannot_do_is_refused_before_it_starts(adaprompt, photos, monkeypatch):
    def refusal(*flags):
        return adaprompt('predict', 'shards', *NAMED, *flags).refusal

    pandas.DataFrame(dict(path=photos, label='fox')).to_parquet('own.parquet')
    assert 'would overwrite' in refusal('--out', 'own.parquet')
    assert 'Save it as .csv' in refusal('--out', 'out.csv', '--labels', 'own.parquet')
    assert 'Give --out a path on this machine' in refusal('--out', 'memory://pets/out.csv')
    monkeypatch.setattr('adaprompt_plugin.predict.job.MOST_LABELS', 50)
    assert 'lower --top-k to 2' in refusal('--out', 'out.csv', '--top-k', 3)


def test_credentials_reach_the_server_and_nothing_else(predict, web, photos, cache):
    address, requests = web
    urls = [
        f'http://{address}/shards/0.tar?sv=1&sig={SECRET}',
        f'http://{address}/gone.png?sig={SECRET}',
    ]
    urls += [f'http://{address}/get.png?file={path}&sig={SECRET}' for path in photos[10:12]]
    urls += [f'http://{address}/shards/1.zip?sig={SECRET}x']
    Path('urls.txt').write_text('\n'.join(urls))
    rows = [f'{urls[2]},fox', f'{urls[3]},fox', f'http://{address}/other.png?sig={SECRET},bear']
    Path('labels.csv').write_text('\n'.join(['path,label', *rows]))
    flags = ['--teach', 'labels.csv', '--report', 'o/r.json', '--review', 'o/r.html']
    flags += ['--sort-into', 'o/tree', '--label-studio', 'o/t.json', '--save-state', 'o/s.pth']
    printed = [predict('urls.txt', *NAMED, *flags, status=3)]
    assert contents('o/tree') == set(map(sha256, photos[:12]))
    assert [row['source'] for row in read_rows('out.csv')] == ['model'] * 10 + ['checked'] * 2
    assert read_rows('out.csv')[0]['path'] == f'http://{address}/shards/0.tar/bear/000.png'
    assert 'status 403' in printed[0].err and ('HEAD', '/other.png') not in requests

    printed.append(predict(f'http://me:{SECRET}x@{address}/shards/1.zip', *NAMED, status=1))
    inputs = Inputs([f'http://me:{SECRET}@{address}/{photos[0]}'])
    assert inputs.paths == [f'http://{address}/{photos[0]}'] and inputs.has_credentials
    assert Catalog().fingerprint(inputs.paths[0]) == sha256(photos[0])
    written = [Path('out.csv'), *Path('o').rglob('*'), *cache.rglob('*')]
    texts = [path.read_bytes() for path in written if path.is_file()]
    assert SECRET.encode() not in b''.join(texts) and SECRET not in str([printed, written])


def test_a_server_without_ranges_never_gives_the_wrong_bytes(web, photos):
    write_tar('large.tar', [('pad.bin', bytes(2**21)), ('a.png', b'.')])
    (name,) = Inputs([f'http://{web[0]}/large.tar?whole=1&sig={SECRET}']).paths
    with pytest.raises(UserError, match='sends only whole files'):
        Catalog().read(name)


def test_members_share_the_cache_and_the_labels_of_their_files(predict, photos, cache, monkeypatch):
    predict('photos', *NAMED)
    stored = sorted(cache.rglob('*.features'))
    rows = ['shards/0.tar/bear/000.png,fox', 'bear/003.png,fox', f'{photos[-1]},bear']
    Path('labels.csv').write_text('\n'.join(['path,label', *rows]))
    flags = ['--teach', 'labels.csv', '--review', 'r.html', '--sort-into', 'tree']
    predict('shards', *NAMED, *flags, '--show-dir', 'shown', '--label-studio', 't.json')
    checked = [(r['path'], r['label']) for r in read_rows('out.csv') if r['source'] == 'checked']
    assert checked[1:] == [
        ('shards/0.tar/bear/003.png', 'fox'),
        ('shards/1.zip/sea_lion/023.png', 'bear'),
    ]
    assert len(checked) == 3 and sorted(cache.rglob('*.features')) == stored
    assert contents('tree', links=False) == contents('photos')
    assert Path('shown/000024_023.png').exists()
    task = json.loads(Path('t.json').read_text())[0]['data']
    shown = Image.open('/' + unquote(task['image'].partition('?d=')[2]))
    assert np.array_equal(shown, Image.open(photos[0]))
    monkeypatch.setattr(opening, 'read_bytes', lambda name: pytest.fail('A member was read.'))
    predict('shards', *NAMED, *flags)


def test_damage_is_reported_and_no_member_escapes_the_tree(predict, photos):
    good = Path(photos[0]).read_bytes()
    write_tar('odd.tar', [('../../up.png', good), ('/root.png', good), ('bad.png', b'?')])
    os.chmod('odd.tar', 0o600)
    Path('cut.zip').write_bytes(Path('shards/1.zip').read_bytes()[:-40])
    flags = ['--sort-into', 'deep/tree', '--report', 'r.json']
    predict('odd.tar', 'cut.zip', 'shards/0.tar', *NAMED, *flags, status=3)
    assert json.loads(Path('r.json').read_text())['unreadable'] == ['odd.tar/bad.png', 'cut.zip']
    assert len(read_rows('out.csv')) == len(list(Path('deep/tree').glob('*/*.png'))) == 12
    assert stat.S_IMODE(os.stat('r.json').st_mode) == 0o600
    Path('odd.tar').unlink()
    assert 'Copies kept' in predict('shards/1.zip', *NAMED, *flags).out
    assert len(list(Path('deep/tree').glob('*/*.png'))) == 14 + 2
    assert (
        'would overwrite' in predict('shards', *NAMED, '--report', 'shards/0.tar', status=1).refusal
    )


def test_each_frame_has_a_row_and_each_clip_a_label(predict, photos):
    write_clips()
    Path('labels.csv').write_text('path,label\nfox/a.mp4,sea_lion\nclips/bear/a.mp4#t=0.500,fox\n')
    flags = ['--teach', 'labels.csv', '--report', 'r.json', '--sort-into', 'tree', '--fps', 2]
    outcome = predict('clips', photos[0], *NAMED, *flags, '--review', 'r.html')
    *rows, photo = read_rows('out.csv')
    assert [float(row['time']) for row in rows] == [n / 2 for n in [*range(10), *range(6)]]
    assert (photo['clip'], photo['time'], photo['clip_label']) == ('', '', '')
    assert [row['source'] == 'checked' for row in rows] == [n == 1 or n > 9 for n in range(16)]
    first, second = json.loads(Path('r.json').read_text())['clips']
    assert second == dict(path='clips/fox/a.mp4', label='sea_lion', share=1, frames=6)
    votes = [sum(float(r['confidence']) for r in rows[:10] if r['label'] == c) for c in CLASSES]
    assert (
        {row['clip_label'] for row in rows[:10]} == {first['label']} == {CLASSES[np.argmax(votes)]}
    )
    assert 'clips/fox/a.mp4' in outcome.out
    assert Image.open('tree/fox/a_00000.500s.jpg').size == (32, 32)
    os.utime('tree/fox/a_00000.500s.jpg', (0, 0))  # A later run has to know it by its bytes.
    predict('clips', '--class-folders', '--sort-into', 'tree', '--method', 'adaprompt')
    assert len(list(Path('tree').glob('*/*.jpg'))) == 8


def test_the_inferencer_and_the_review_take_them_too(photos, tiny_clip):
    write_clips()
    inferencer = AdaPromptInferencer(backbone=tiny_clip, classes=CLASSES, fps=0.5)
    given = [
        photos[0],
        photos[0],
        'gone.tar',
        'clips/fox/a.mp4',
        f'file://{Path.cwd()}/shards/*.zip',
    ]
    results = inferencer(given, skip_unreadable=True, adapt=False)
    assert len(results) == 3 + 2 + 14 and 'error' in results[2]
    assert [own['time'] for own in results[3:5]] == [0, 2]
    assert results[3]['clip_class'] in [own['pred_class'] for own in results[3:5]]

    review = Review(inferencer, ['shards/0.tar', 'clips/fox/a.mp4'], project='project')
    review.answer({'shards/0.tar/bear/000.png': 'fox', 'clips/fox/a.mp4#t=2.000': 'bear'})
    review.close()
    assert Review(inferencer, 'photos', project='project').answers() == {photos[0]: 'fox'}
    with Review(inferencer, 'clips', project='project') as review:
        refits = Refits(review)
        app = make_app(Session(review, refits), Outputs(review, refits, Path('project')), 'token')
        get = app.test_client().get
        replies = [get(f'http://127.0.0.1/images/{n}?size=small&token=token') for n in (4, 5)]
        assert review.answers() == {'clips/fox/a.mp4#t=2.000': 'bear'}
    assert Image.open(io.BytesIO(replies[0].data)).size == (32, 32)
    assert replies[1].status_code == 404
