"""A video's frames as JPEG files, in time that is linear whatever the order of the requests.

A frame is decoded from the keyframe before it. Requests in order share one decoder. When a request
jumps back, the wanted frames of its group are decoded together, and wait in a temporary file.
"""

import io
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from ..colour import from_coded_colours
from .clips import DECODER_OPTIONS, Clip, milliseconds, open_video, packets_of

MOST_DECODERS, MOST_THREADS, MOST_SPOOLED = 4, 8, 2**31
QUALITY = 95
SEEK_GAIN = 2000  # We seek ahead only to skip more milliseconds than this.
LATEST = 500  # A packet may yield no frame. One that is so much later can stand in for it.
UNSPECIFIED, SD_HEIGHT, MOST_STRETCH = 2, 576, 4

Key = tuple[str, str]  # A clip's name and stamp.

_wanted: dict[Key, np.ndarray] = {}


def expect_frames(clip: Clip, times: Iterable[int]) -> None:
    """Say which frames will be asked for, so that a decoder keeps them as it passes."""
    places = clip.times.searchsorted(list(times))
    own = clip.times[places[places < len(clip.times)]]
    _wanted[_key(clip)] = np.union1d(_wanted.get(_key(clip), own), own)


def frame_bytes(clip: Clip, time: int) -> bytes:
    with _player.lock:
        return _player.frame(clip, clip.frame_at(time))


def forget_frames() -> None:
    with _player.lock:
        _wanted.clear()
        _player.clear()


def _key(clip: Clip) -> Key:
    return clip.blob.name, clip.blob.stamp


class _Decoder:
    def __init__(self, clip: Clip) -> None:
        self.clip = clip
        self._asked = self._time = -1  # The times of the last request, and of the last frame.
        self._frame: Any = None
        self._open()

    def close(self) -> None:
        self._frames.close()
        self._container.close()

    def has_passed(self, time: int) -> bool:
        return time <= self._asked

    def frame(self, time: int) -> bytes | None:
        """None for a frame that is damaged, or that is built on a damaged one."""
        group = self.clip.group(time)
        key = self.clip.keyframes[group]
        if self.has_passed(time) or key > self._time + SEEK_GAIN:
            self._seek(group)
        self._asked = time
        while self._time < time:
            self._time, self._frame = next(self._frames, (2**62, None))
        if self._time > time + LATEST or any(key <= bad <= self._time for bad in self._damage):
            return None
        return _jpeg(self._frame, self._stream)

    def _open(self) -> None:
        self._container, self._stream = open_video(self.clip.blob)
        codec = self._stream.codec_context
        codec.options = DECODER_OPTIONS
        codec.thread_type, codec.thread_count = 'AUTO', min(MOST_THREADS, torch.get_num_threads())
        self._start(packets_of(self._container, self._stream))

    def _start(self, packets: Iterator[Any]) -> None:
        self._frames: Any = self._decode(packets)
        self._damage: list[int] = []
        self._asked, self._time, self._frame = -1, -1, None

    def _seek(self, group: int) -> None:
        """A format without an index may land too late, so we try ever earlier places."""
        import av

        self._frames.close()
        for step in (step for step in (0, 1, 4, 16, 64) if step < group):
            with suppress(av.FFmpegError, StopIteration):
                self._container.seek(int(self.clip.seeks[group - step]), stream=self._stream)
                packets = packets_of(self._container, self._stream)
                keyframes = (packet for packet in packets if packet.is_keyframe)
                while (time := self._time_of(first := next(keyframes))) < self.clip.keyframes[
                    group
                ]:
                    pass
                if time == self.clip.keyframes[group]:
                    return self._start(chain([first], packets))
        self.close()
        self._open()

    def _decode(self, packets: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        import av

        def decoded(packet: Any) -> Iterator[tuple[int, Any]]:
            try:
                for frame in self._stream.codec_context.decode(packet):
                    if frame.is_corrupt:
                        self._damage.append(self._time_of(frame))
                    yield self._time_of(frame), frame
            except av.FFmpegError:
                self._damage += [self._time_of(packet)] if packet else []

        with suppress(av.FFmpegError):  # The frames before the damage are still in the decoder.
            for packet in packets:
                yield from decoded(packet)
        yield from decoded(None)

    def _time_of(self, part: Any) -> int:
        stamp = part.dts if part.pts is None else part.pts
        return -1 if stamp is None else int(milliseconds(stamp - self.clip.origin, self._stream))


class _Spool:
    """A temporary file without a name. When it is full, it starts again."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[tuple[Key, int], tuple[int, int]] = {}
        self._room = 0

    def get(self, key: Key, time: int) -> bytes | None:
        if not self._file or not (place := self._places.get((key, time))):
            return None
        self._file.seek(place[0])
        return self._file.read(place[1])

    def put(self, key: Key, time: int, data: bytes) -> None:
        with suppress(OSError):  # Without it, the frame is decoded again.
            if not self._file or self._file.seek(0, os.SEEK_END) > self._room:
                self.clear()
                free = shutil.disk_usage(tempfile.gettempdir()).free
                self._room = min(MOST_SPOOLED, free // 16)  # Each worker has a spool.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            start = self._file.tell()
            if self._file.write(data) == len(data):
                self._places[key, time] = start, len(data)

    def clear(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._places = None, {}


class _Player:
    """The decoders and the spool of one process."""

    def __init__(self) -> None:
        self.lock, self._spool = threading.Lock(), _Spool()
        self._decoders: dict[Key, _Decoder] = {}  # The one that was used last comes last.
        self._visited: dict[Key, set[int]] = {}  # The groups that have been decoded.

    def frame(self, clip: Clip, time: int) -> bytes:
        if (data := self._spool.get(key := _key(clip), time)) is None:
            try:
                data = self._decoded(clip, time)
            except BaseException:  # It was stopped in mid-stream.
                if key in self._decoders:
                    self._decoders.pop(key).close()
                raise
        if not data:
            raise OSError('its video is damaged there')
        return data

    def clear(self) -> None:
        while self._decoders:
            self._decoders.popitem()[1].close()
        self._spool.clear()
        self._visited.clear()

    def _decoded(self, clip: Clip, time: int) -> bytes | None:
        key, group = _key(clip), clip.group(time)
        is_open = key in self._decoders
        decoder = self._decoders[key] = self._decoders.pop(key) if is_open else _Decoder(clip)
        starts_again = not is_open or decoder.has_passed(time)
        if len(self._decoders) > MOST_DECODERS:
            self._decoders.pop(next(iter(self._decoders))).close()
        visited = self._visited.setdefault(key, set())
        # A first visit stops at its frame, so a group is decoded no more than twice.
        if not (starts_again and group in visited):
            visited.add(group)
            return decoder.frame(time)
        wanted = _wanted.get(key, clip.times[:0])
        first, *ends = wanted.searchsorted(clip.keyframes[group : group + 2])
        asked = None
        for other in sorted({time, *wanted[first : ends[0] if ends else None].tolist()}):
            self._spool.put(key, other, (data := decoder.frame(other)) or b'')
            asked = data if other == time else asked
        return asked


def _jpeg(frame: Any, stream: Any) -> bytes:
    """The frame as a player shows it: upright, with square pixels, in sRGB."""
    is_unmarked_hd = frame.colorspace == UNSPECIFIED and min(frame.width, frame.height) > SD_HEIGHT
    stretch = float(stream.sample_aspect_ratio or 1)
    rgb = frame.reformat(
        max(1, round(frame.width * stretch)) if stretch <= MOST_STRETCH else None,
        format='rgb24',
        src_colorspace='ITU709' if is_unmarked_hd else None,
        threads=1,
    )
    image = Image.fromarray(_upright(rgb.to_ndarray(), frame))
    image = from_coded_colours(image, frame.color_primaries, frame.color_trc)
    image.save(encoded := io.BytesIO(), 'JPEG', quality=QUALITY, subsampling=0)
    return encoded.getvalue()


def _upright(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """A phone's display matrix turns the picture, and may mirror it."""
    if (matrix := frame.side_data.get('DISPLAYMATRIX')) is None:
        return pixels
    (across, to_down, _), (to_across, down, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3)
    if abs(int(to_down)) > abs(int(across)):
        pixels, across, down = pixels.swapaxes(0, 1), to_across, to_down
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


def _start_afresh() -> None:
    """A fork lacks the threads of its parent's decoders, and would hang if it freed them."""
    global _player
    _inherited.append(_player)
    _player = _Player()


_player, _inherited = _Player(), list[_Player]()
if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_start_afresh)
