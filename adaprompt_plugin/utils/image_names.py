"""How an image that is not a local file is named. Every such name is a string, like a path.

| Image                   | Name                    |
| ----------------------- | ----------------------- |
| An object in a bucket   | `s3://bucket/cat/1.jpg` |
| A member of an archive  | `shard.tar/cat/1.jpg`   |
| A frame of a video      | `clip.mp4#t=12.500`     |

The forms combine, as in `s3://bucket/shard.tar/clip.mp4#t=12.500`.
"""

import os
import re
from collections.abc import Callable

ARCHIVES = ('.tar', '.zip')
COMPRESSED_TARS = ('.tar.gz', '.tar.bz2', '.tar.xz', '.tar.zst', '.tgz', '.tbz2', '.txz')
VIDEOS = (
    *('.mp4', '.m4v', '.mov', '.3gp', '.mkv', '.webm', '.avi', '.wmv', '.flv', '.ogv'),
    *('.mpg', '.mpeg', '.ts', '.mts', '.m2ts'),
)
URL = re.compile(r'(?:\w+::)*[A-Za-z][\w+.-]+://')
FRAME = re.compile(r'(.+)#t=(\d{1,15}(?:\.\d+)?)', re.DOTALL)
ARCHIVE_END = re.compile(r'\.(?:tar|zip)(?=[/\\].)', re.IGNORECASE | re.DOTALL)


def is_url(name: str) -> bool:
    return '://' in name and bool(URL.match(name))


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEOS)


def frame_name(clip: str, milliseconds: int) -> str:
    """The form is a media fragment, at which a browser opens the clip."""
    return f'{clip}#t={milliseconds / 1000:.3f}'


def split_frame(name: str) -> tuple[str, int] | None:
    """The clip and the time in milliseconds, if this is the name of a frame."""
    found = FRAME.fullmatch(name) if '#t=' in name else None
    return (found[1], round(1000 * float(found[2]))) if found and is_video(found[1]) else None


def split_member(
    name: str, is_file: Callable[[str], bool] = os.path.isfile
) -> tuple[str, str] | None:
    """The archive and the path in it. `is_file` tells an archive from a folder of such a name."""
    for found in ARCHIVE_END.finditer(name):
        if is_file(archive := name[: found.end()]):
            return archive, name[found.end() + 1 :].replace(os.sep, '/')
    return None


def local_file(name: str) -> str | None:
    """The file on this machine that holds the image, or None for a URL."""
    if is_url(name):
        return None
    name = frame[0] if (frame := split_frame(name)) else name
    return member[0] if (member := split_member(name)) else name


def absolute(name: str) -> str:
    return name if is_url(name) else os.path.abspath(name)


def real(name: str) -> str:
    """The name with the links in it resolved."""
    return name if is_url(name) else os.path.realpath(name)


def file_name(name: str) -> str:
    """What a copy of the image is called."""
    if frame := split_frame(name):
        stem = os.path.splitext(os.path.basename(frame[0]))[0]
        return f'{stem}_{frame[1] / 1000:09.3f}s.jpg'
    return os.path.basename(name)
