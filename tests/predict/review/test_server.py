"""The command `adaprompt review`, and whom its server answers."""

import io
import json
import os
import re
import signal
import socket
import stat
import threading
from pathlib import Path

import onnxruntime
import pytest
from photos import CLASSES, read_rows, write_photos
from PIL import Image
from trouble import DEADLINE, wait_for

from adaprompt_plugin import AdaPromptInferencer, Review
from adaprompt_plugin.predict.review.learner import MethodLearner
from adaprompt_plugin.predict.review.server.refits import Refits
from adaprompt_plugin.predict.review.server.session import Session
from adaprompt_plugin.utils.errors import UserError

pytest_plugins = ['processes', 'served']


@pytest.mark.slow
def test_only_its_own_page_is_answered_and_only_about_the_folder(serve):
    photos = write_photos('photos', 6)
    Path('secret.txt').write_text('secret')
    served = serve()
    sockets = Path('/proc/net/tcp').read_text()
    listening = re.findall(rf'(\w+):{served.port:04X} 00000000:0000 0A', sockets)
    assert listening == ['0100007F']  # This is how Linux writes 127.0.0.1.

    root, change = served.address.partition('?')[0], dict(changes=[(0, None, 'fox')], since=0)
    strangers = [
        {'Host': 'example.test'},
        {'Host': f'localhost.example.test:{served.port}'},
        {'Origin': 'http://example.test'},
        {'Origin': 'http://127.0.0.1:1'},
        {'Origin': 'null'},
        {'Sec-Fetch-Site': 'same-site'},
    ]
    for method, path in ('GET', ''), ('GET', 'images/0'), ('POST', 'api/sync'):
        for query in '', '?token=', '?token=wrong', '?token=é':
            assert served.request(method, root + path + query, json=change).status_code == 403
        for headers in strangers:
            assert served.request(method, path, json=change, headers=headers).status_code == 403
    assert served.answers() == {}
    link = {'Sec-Fetch-Site': 'cross-site', 'Sec-Fetch-Mode': 'navigate'}
    assert served.request('GET', '', headers=link).ok
    tunnel = {'Host': 'localhost:9000', 'Origin': 'http://localhost:9000'}
    assert served.request('POST', 'api/sync', json=change, headers=tunnel).ok

    small = dict(params=dict(size='small'))
    assert Image.open(io.BytesIO(served.request('GET', 'images/5', **small).content)).width == 32
    outside = ['images/6', 'images/-1', 'images/..%2Fsecret.txt', 'secret.txt', 'static/app.py']
    for path in *outside, 'outputs/table', 'outputs/..%2Fsecret.txt':
        assert served.request('GET', path, **small).status_code == 404
    # Another picture under the same name must not get this one's label.
    Image.new('RGB', (8, 8)).save(photos[5])
    assert 'was changed' in served.request('GET', 'images/5', **small).json()['error']

    for changes in [(6, None, 'fox')], [(-1, None, 'fox')], [(1, None, 7)], [(1, None, '')], 'fox':
        reply = served.request('POST', 'api/sync', json=dict(changes=changes, since=0))
        assert reply.status_code == 400
    assert served.answers() == {photos[0]: 'fox'}


@pytest.mark.slow
def test_it_resumes_after_a_kill_and_keeps_private_images_private(serve):
    photos = write_photos('photos', 9)
    Path('photos').chmod(0o700)
    Path('browser').write_text('#!/bin/sh\necho "$1" > opened.part; mv opened.part opened\n')
    Path('browser').chmod(0o755)
    first = serve(DISPLAY=':0', BROWSER=os.path.abspath('browser'))
    wait_for(Path('opened').exists, 'the browser')
    launcher = Path('photos.review/open.html')
    assert Path('opened').read_text().strip() == launcher.absolute().as_uri()
    assert first.address in launcher.read_text()
    first.sync((0, None, 'fox'), (1, None, '(cannot tell)'), (2, None, '(none of these)'))
    first.sync((0, 'fox', 'bear'), (3, None, 'fox'))
    first.sync((3, 'fox', None))
    first.stop(signal.SIGKILL)

    second = serve('--port', first.port)
    assert 'Going on with the review in photos.review. Answers: 3.' in second.printed
    assert second.request('GET', first.address).status_code == 403
    given = ['bear', '(cannot tell)', '(none of these)']
    assert second.answers() == dict(zip(photos, given, strict=False))
    assert second.request('POST', 'api/outputs/table').ok
    outcome = second.stop(signal.SIGTERM)
    assert outcome.status == 0 and not outcome.err and 'photos.review' in outcome.out
    assert read_rows('photos.review/labels.csv')
    for path in Path('photos.review'), *Path('photos.review').iterdir():
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path


@pytest.mark.slow
def test_the_export_knows_a_class_that_an_answer_added(serve):
    write_photos('photos', 9)
    served = serve()
    assert (
        served.request('POST', 'api/class', json=dict(name='Sea Lion')).json()['name'] == 'sea_lion'
    )
    assert not served.request('POST', 'api/class', json=dict(name='(Cannot tell)')).ok
    served.sync((0, None, 'wolf'))
    assert served.request('POST', 'api/outputs/int8').json()['file'] == 'classifier-int8.onnx'
    exported = onnxruntime.InferenceSession(served.request('GET', 'outputs/int8').content)
    classes = exported.get_modelmeta().custom_metadata_map['classes']
    assert json.loads(classes) == [*CLASSES, 'wolf'] and not served.sync()['failure']


@pytest.mark.slow
def test_it_starts_from_saved_state(serve, tiny_clip):
    photos = write_photos('photos', 6)
    inferencer = AdaPromptInferencer(classes=['ant', 'bee'], backbone=tiny_clip)
    inferencer.teach(photos, ['bee'] * len(photos))
    inferencer.save('state.pth')
    served = serve('--load-state', 'state.pth', classes=())
    assert "Classes: 'ant'" in served.printed
    served.stop()
    assert {row['model_label'] for row in read_rows('photos.review/labels.csv')} == {'bee'}


def test_questions_go_on_during_a_refit_and_after_its_failure(tmp_path, tiny_clip, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def stuck(*_):
        entered.set()
        release.wait(DEADLINE)
        raise UserError('Out of memory.')

    write_photos(tmp_path, 30)
    inferencer = AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip)
    review = Review(inferencer, tmp_path, background=True)
    monkeypatch.setattr(MethodLearner, 'fit', stuck)
    with Refits(review) as refits:
        session = Session(review, refits)
        assert entered.wait(DEADLINE)
        state = session.sync()
        for _ in range(12):
            state = session.sync([(state['questions'][0]['image'], None, 'fox')])
        assert state['progress']['answered'] == 12 and not state['failure']
        release.set()
        assert wait_for(lambda: session.sync()['failure'], 'the failure') == 'Out of memory.'
        monkeypatch.undo()
        session.sync([(state['questions'][0]['image'], None, 'fox')])
        wait_for(lambda: refits.count and not refits.failure, 'the next fit')


@pytest.mark.parametrize(
    ('flags', 'refusal'),
    [
        ([], 'Name the classes'),
        (['--classes', 'cat'], 'two are needed'),
        (['--classes', 'cat', 'dog', '--target', '0.95'], 'such as 95'),
        (['--classes', 'cat', 'dog', '--port', '70000'], '--port is a number'),
        (['--classes', 'cat', 'dog', '--port', 'TAKEN'], 'Choose another --port'),
        (['--classes', 'cat', 'dog', '--project', 'photos/work'], 'a folder outside'),
        (['--classes', 'cat', 'dog', '--project', 'notes.txt'], 'is a file'),
        (['--classes', 'cat', 'dog', '--method', 'zeroshot'], 'cannot learn from labels'),
    ],
)
def test_a_mistake_is_refused_before_any_work(adaprompt, tiny_clip, cache, flags, refusal):
    write_photos('photos', 3)
    Path('notes.txt').touch()
    with socket.create_server(('127.0.0.1', 0)) as taken:
        flags = [taken.getsockname()[1] if flag == 'TAKEN' else flag for flag in flags]
        assert refusal in adaprompt('review', 'photos', '--backbone', tiny_clip, *flags).refusal
    assert not list(cache.rglob('*.features')) and not Path('photos.review').exists()
