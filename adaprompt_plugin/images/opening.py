"""The one place that stamps and opens an image by its name, whether or not it is a local file.

`utils/image_names.py` describes the names. Any thread or process can read from a name alone.
Whatever cannot be read raises an OSError.
"""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from more_itertools import map_reduce

from ..utils.image_names import ARCHIVE_END, is_archive, is_url, is_video, split_frame, split_member
from .storage.archives import listing, member_blob
from .storage.blobs import Blob, local_blob
from .storage.clips import Clip
from .storage.frames import expect_frames, forget_frames, frame_bytes
from .storage.indexes import forget_indexes, save_index
from .storage.remote import forget_remote_files, is_remote_file, remote_blob


def is_plain_file(name: str) -> bool:
    """Whether the system can open the image by this name."""
    return not (is_url(name) or split_frame(name) or split_member(name))


def require(name: str) -> None:
    """Raise an OSError unless there is something of this name."""
    if frame := split_frame(name):
        Clip(blob_of(frame[0])).frame_at(frame[1])
    else:
        blob_of(name)


def exists(name: str) -> bool:
    with suppress(OSError, ValueError):
        require(name)
        return True
    return False


def stamp(name: str) -> tuple[str, int]:
    """A hash that changes with the file that holds the image, and when that last changed.

    Both are empty if there is no such file.
    """
    with suppress(OSError, ValueError):
        name = frame[0] if (frame := split_frame(name)) else name
        blob = _outer_blob(member[0] if (member := _split(name)) else name)
        return blob.stamp, blob.since
    return '', 0


def open_image(name: str) -> IO[bytes]:
    """A frame comes as a JPEG file."""
    if is_plain_file(name) and not (is_archive(name) or is_video(name)):
        return open(name, 'rb')
    return io.BytesIO(read_bytes(name))


def read_bytes(name: str) -> bytes:
    if frame := split_frame(name):
        return frame_bytes(Clip(blob_of(frame[0])), frame[1])
    blob = blob_of(name)
    # A damaged archive or video stands among the images, so that a run reports it like one.
    if is_archive(name):
        raise OSError(listing(blob)[1] or 'it is an archive, and not one image')
    if is_video(name):
        raise OSError(Clip(blob).problem or 'it is a video, and not one image')
    return blob.whole()


def frame_fingerprint(name: str) -> str | None:
    """None if the name is not a frame's."""
    frame = split_frame(name)
    return Clip(blob_of(frame[0])).fingerprint(frame[1]) if frame else None


def blob_of(name: str) -> Blob:
    """The bytes of a file, of a URL or of a member."""
    if member := _split(name):
        return member_blob(_outer_blob(member[0]), member[1])
    return _outer_blob(name)


def prepare(names: Iterable[str], save_indexes: bool) -> None:
    """Get ready to read these images in any order."""
    archives, frames = set(), []
    for name in names:
        if frame := split_frame(name):
            frames.append(frame)
        if ARCHIVE_END.search(name):
            archives.add(os.path.dirname(name) + '/_')  # Few folders hold many members.
    for name in archives if save_indexes else ():
        with suppress(OSError, ValueError):
            if member := _split(name):
                save_index(_outer_blob(member[0]))
    for name, times in map_reduce(frames, lambda frame: frame[0], lambda frame: frame[1]).items():
        with suppress(OSError, ValueError):  # Reading a frame will report it.
            expect_frames(clip := Clip(blob_of(name)), times)
            if save_indexes:
                save_index(clip.blob)


def look_again() -> None:
    """Start a new run, which notices changed objects in buckets and retries what has failed."""
    forget_remote_files()
    forget_indexes(only_failed=True)
    forget_frames()


def _split(name: str) -> tuple[str, str] | None:
    return split_member(name, is_remote_file if is_url(name) else os.path.isfile)


def _outer_blob(name: str) -> Blob:
    return remote_blob(name) if is_url(name) else local_blob(name)
