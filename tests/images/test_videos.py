"""The frames of videos: which are taken, how they look, and what decoding them costs."""

import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from containers import counting_frames, number_in, serving, write_tar, write_video, write_zip
from werkzeug import Response

from adaprompt_plugin import UserError
from adaprompt_plugin.images.catalog import Catalog
from adaprompt_plugin.images.decoding import read_image
from adaprompt_plugin.images.storage import frames
from adaprompt_plugin.predict.inputs.paths import Inputs


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbers(names):
    """The number that each frame shows, or why it cannot be read."""
    (catalog := Catalog()).survey(names)

    def read(name):
        try:
            return number_in(catalog.read(name))
        except UserError as error:
            return str(error)

    return [read(name) for name in names]


@pytest.mark.parametrize(
    ('name', 'codec'),
    [
        ('a.mp4', 'libx264'),
        ('a.MOV', 'libx264'),
        ('a.mkv', 'libx264'),
        ('a.ts', 'libx264'),
        ('a.flv', 'libx264'),
        ('a.avi', 'mpeg4'),
        ('a.mpg', 'mpeg2video'),
        ('a.webm', 'libvpx'),
    ],
)
def test_frames_are_taken_at_the_rate_and_read_in_any_order(name, codec):
    write_video(name, counting_frames(80), codec=codec, group=12)
    assert Inputs([name]).paths == [f'{name}#t={second}.000' for second in range(8)]
    names = Inputs([name], fps=2).paths
    assert numbers(names) == list(range(0, 80, 5))
    order = random.Random(0).sample(range(16), 16)
    names = Inputs([name], fps=2).paths
    assert numbers([names[row] for row in order]) == [5 * row for row in order]
    assert len(Inputs([name], fps=1000).paths) == 80


def test_a_variable_frame_rate_gives_the_true_times_and_repeats_no_frame():
    write_video('a.mkv', counting_frames(7), times=[500, 540, 1400, 1733, 1750, 6700, 7600])
    names = Inputs(['a.mkv']).paths
    assert [name.partition('=')[2] for name in names] == ['0.000', '1.233', '6.200', '7.100']
    assert numbers([*names, 'a.mkv#t=1']) == [0, 3, 5, 6, 3]


@pytest.mark.parametrize('group', [40, 1000])
def test_a_shuffled_order_decodes_no_frame_more_than_twice(group, monkeypatch):
    names = Inputs([write_video('a.mp4', counting_frames(200), group=group)], fps=5).paths
    decoded, decode = [], frames._Decoder._decode

    def counting(self, packets):
        return decode(self, (decoded.append(packet.pts) or packet for packet in packets))

    monkeypatch.setattr(frames._Decoder, '_decode', counting)
    assert numbers(names) == list(range(0, 200, 2)) and len(decoded) <= 201
    decoded.clear()
    order, names = random.Random(0).sample(range(100), 100), Inputs(['a.mp4'], fps=5).paths
    assert numbers([names[row] for row in order]) == [2 * row for row in order]
    assert len(decoded) <= 2 * 200 + 20


def number_of(name):
    return number_in(read_image(name))


def test_threads_and_forks_read_while_the_parent_decodes_on_several_threads(monkeypatch):
    monkeypatch.setattr(torch, 'get_num_threads', lambda: 2)
    clips = [write_video(f'{number}.mp4', counting_frames(30)) for number in range(6)]
    names, expected = Inputs(clips).paths, [0, 10, 20] * 6
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(number_of, names)) == expected
    with multiprocessing.get_context('fork').Pool(2) as forks:
        assert forks.map_async(number_of, names).get(60) == expected


@pytest.mark.parametrize(('turns', 'mirrored'), [(1, False), (2, False), (3, False), (1, True)])
def test_a_phones_video_is_turned_upright(turns, mirrored):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :32] = 255
    write_video(
        'a.mov', [stored] * 2, adjust=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored)
    )
    shown = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    assert np.abs(np.asarray(read_image('a.mov#t=0'), int) - shown).mean() < 3


def test_pixels_that_are_not_square_are_stretched():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert read_image(write_video('a.mp4', counting_frames(2), adjust=widen) + '#t=0').size == (
        96,
        32,
    )


@pytest.mark.parametrize(
    ('full', 'matrix', 'marked', 'side'),
    [(0, 'ITU601', 6, 32), (1, 'ITU601', 6, 32), (0, 'ITU709', 1, 32), (0, 'ITU709', 2, 720)],
)
def test_colours_survive_every_range_and_matrix(full, matrix, marked, side):
    def mark(stream):
        stream.codec_context.color_range, stream.codec_context.colorspace = 1 + full, marked
        return dict(dst_colorspace=matrix, dst_color_range=1 + full)

    colour = np.array([230, 120, 20], np.uint8)
    write_video('a.mp4', [np.tile(colour, (side, side, 1))], adjust=mark)
    assert np.abs(np.asarray(read_image('a.mp4#t=0'), int) - colour).max() <= 3


@pytest.mark.parametrize(('name', 'muxer'), [('a.mp4', dict(movflags='faststart')), ('a.mkv', {})])
def test_a_cut_video_gives_its_first_frames_and_is_reported(name, muxer):
    data = Path(write_video(name, counting_frames(100), **muxer)).read_bytes()
    Path(name).write_bytes(data[: len(data) * 3 // 4])
    *read, problem = numbers(Inputs([name]).paths)
    assert 4 < len(read) < 9 and read == list(range(0, 10 * len(read), 10))
    assert problem.startswith(f'Cannot read {name}: it is truncated after')


def test_joined_recordings_are_reported():
    data = Path(write_video('a.ts', counting_frames(150))).read_bytes()
    Path('a.ts').write_bytes(2 * data)
    assert 'start again' in numbers(Inputs(['a.ts']).paths)[-1]


def test_damage_spoils_only_the_frames_up_to_the_next_keyframe():
    data = bytearray(Path(write_video('a.mp4', counting_frames(60), group=20)).read_bytes())
    with av.open('a.mp4') as container:
        start, size = [(p.pos, p.size) for p in container.demux() if p.is_keyframe][1]
    data[start : start + size] = b'\xff' * size
    Path('a.mp4').write_bytes(data)
    names = Inputs(['a.mp4']).paths
    for read in numbers(names), numbers(names[::-1])[::-1]:
        assert read[:2] + read[4:] == [0, 10, 40, 50]
        assert all('is damaged there' in problem for problem in read[2:4])


def test_a_playlist_opens_no_other_file_and_no_url():
    secret = Path(write_video('secret.ts', counting_frames(10)))
    with serving(Response(secret.read_bytes())) as (address, requests):
        hls = '#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n'
        texts = [hls.format(f'http://{address}/a.ts'), hls.format(secret.absolute()), '']
        for text in [*texts, 'ffconcat version 1.0\nfile secret.ts\n']:
            Path('a.mp4').write_text(text)
            (problem,) = numbers(Inputs(['a.mp4']).paths)
            assert 'not a video' in problem
    assert not requests


def test_a_video_has_the_same_frames_in_an_archive():
    member = [('a.mp4', Path(write_video('a.mp4', counting_frames(30))).read_bytes())]
    holders = write_tar('a.tar', member), write_zip('a.zip', member), write_zip('b.zip', member, 0)
    names = Inputs(['a.mp4', *holders]).paths
    assert numbers(names) == [0, 10, 20] * 4
    fingerprints = list(map(Catalog().fingerprint, names))
    assert fingerprints == fingerprints[:3] * 4 and len(set(fingerprints)) == 3


def test_videos_among_photos_are_read_only_with_a_stated_rate():
    write_video('p/a.mp4', counting_frames(2))
    assert Inputs(['p']).paths == ['p/a.mp4#t=0.000']
    Path('p/b.jpg').touch()
    assert Inputs(['p']).paths == ['p/b.jpg']
    assert Inputs(['p'], fps=1).paths == ['p/a.mp4#t=0.000', 'p/b.jpg']
    for fps in 0, -1, float('nan'), float('inf'):
        with pytest.raises(UserError, match='--fps'):
            Inputs(['p'], fps)
