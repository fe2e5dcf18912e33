"""Which frames a video has. Its packets tell us that, so nothing is decoded."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np

from ...utils.errors import first_line
from ..sources import MAX_PIXELS
from .blobs import Blob
from .indexes import Index, index_of

# FFmpeg goes by a file's content, and a playlist named .mp4 would have it open other files.
OPTIONS = dict(
    format_whitelist='mov,matroska,avi,asf,flv,ogg,mpeg,mpegts', protocol_whitelist='none'
)
DECODER_OPTIONS = dict(max_pixels=str(MAX_PIXELS))
SLACK = 1000  # The milliseconds by which a file's time stamps may be off.


class Clip:
    """Times are milliseconds since the first frame."""

    def __init__(self, blob: Blob) -> None:
        index = index_of(blob, _build)
        self.blob, self.problem = blob, index.problem
        self.times = index.arrays['times']  # Of every frame, in rising order.
        self.keyframes = index.arrays['keyframes']  # Their times.
        self.seeks = index.arrays['seeks']  # For each keyframe, what to ask the container for.
        self.origin = index.arrays['origin']  # The first frame's time stamp.
        self.sha256 = index.arrays['sha256']

    def sample(self, fps: float) -> list[int]:
        """The first frame of each interval. While a picture stands still, there is none."""
        _, firsts = np.unique(np.floor((self.times + 0.5) * fps / 1000), return_index=True)
        return self.times[firsts].tolist()

    def frame_at(self, time: int) -> int:
        """The time of the first frame that is not earlier."""
        if (place := self.times.searchsorted(time)) == len(self.times):
            raise OSError(self.problem or 'its video ends before that time')
        return int(self.times[place])

    def group(self, time: int) -> int:
        """The number of the keyframe from which this frame is decoded."""
        return int(self.keyframes.searchsorted(time, 'right')) - 1

    def fingerprint(self, time: int) -> str:
        """It does not depend on the pixels, so labels outlast a change of the decoder."""
        return hashlib.sha256(self.sha256.tobytes() + b'%d' % self.frame_at(time)).hexdigest()


def open_video(blob: Blob) -> tuple[Any, Any]:
    """The container and its main video stream."""
    import av  # Only videos pay for loading FFmpeg.

    with _explained():
        container = av.open(
            _Unnamed(blob),
            'r',
            container_options=dict(OPTIONS, fflags='+genpts'),
            options=DECODER_OPTIONS,
            buffer_size=2**16,
            metadata_errors='ignore',
        )
    stream = container.streams.best('video')
    if stream is None or stream.codec_context is None:
        container.close()
        raise OSError('it holds no video that FFmpeg decodes')
    return container, stream


def packets_of(container: Any, *streams: Any) -> Iterator[Any]:
    """The packets with data. We stop at PyAV's end marks, which fail if a stream came late."""
    packets = takewhile(lambda p: p.size or p.dts is not None, container.demux(*streams))
    return (packet for packet in packets if packet.size)


def milliseconds(ticks: Any, stream: Any) -> Any:
    return np.rint(ticks * float(1000 * stream.time_base)).astype(np.int64)


class _Unnamed:
    """FFmpeg gets only the bytes. After a failed seek it expects a number, and no exception."""

    def __init__(self, blob: Blob) -> None:
        self._file = blob.open()
        self.read, self.tell = self._file.read, self._file.tell

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, OverflowError):
            return -1


@contextmanager
def _explained() -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise OSError('it is not a video, or it is truncated or damaged') from error


def _build(blob: Blob) -> Index:
    shown: list[int] = []
    keyframes: list[tuple[int, int]] = []
    arrays = dict.fromkeys(('times', 'keyframes', 'seeks', 'origin', 'sha256'), np.empty(0, int))
    try:
        container, stream = open_video(blob)
        with container:
            problem = _scan(container, stream, shown, keyframes)
            if not shown:
                return Index(arrays, problem or 'it has no frames')
            origin, (keys, seeks) = min(shown), np.array(sorted(keyframes)).T
            times = np.unique(milliseconds(np.array(shown) - origin, stream))
            keys = milliseconds(keys - origin, stream)
        with blob.open() as file:
            sha256 = hashlib.file_digest(file, 'sha256').digest()
    except OSError as error:
        return Index(arrays, error.strerror or first_line(error))
    arrays = dict(times=times, keyframes=keys, seeks=seeks, origin=np.array(origin))
    arrays['sha256'] = np.frombuffer(sha256, np.uint8)
    return Index(arrays, problem and f'{problem} after {times[-1] / 1000:.1f} seconds')


def _scan(container: Any, stream: Any, shown: list[int], keyframes: list[tuple[int, int]]) -> str:
    """Collect the time stamps, and return what is wrong with the file."""
    import av

    latest, reached, packets, is_cut = None, 0.0, 0, False
    try:
        for packet in packets_of(container):
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is None:
                continue
            reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            order = stamp if packet.dts is None else min(packet.dts, stamp)
            if latest is not None and milliseconds(latest - order, stream) > 10 * SLACK:
                return 'its time stamps start again'
            latest, packets, is_cut = order, packets + 1, packet.is_corrupt
            if packet.is_keyframe:
                keyframes.append((stamp, order))
            # An edit list hides some frames, and those before the first keyframe cannot be decoded.
            if keyframes and stamp >= keyframes[0][0] and not (packet.is_discard or is_cut):
                shown.append(stamp)
    except av.FFmpegError:
        return 'it is damaged'
    # Some formats count the duration from zero, and others from their first time stamp.
    ends_early = 1000 * (container.duration or 0) / av.time_base > 1000 * reached + SLACK
    lacks_frames = 'mov' in container.format.name and packets < len(stream.index_entries)
    return 'it is truncated' if is_cut or ends_early or lacks_frames else ''
