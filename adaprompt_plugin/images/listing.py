"""The images that an archive or a video holds, each with a name of its own."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..utils.image_names import frame_name, is_archive, is_video
from .finding import FolderWalker
from .opening import blob_of
from .storage.archives import listing
from .storage.clips import Clip

FPS = 1.0
AT_ONCE = 8


def index_together(containers: Sequence[str]) -> None:
    """Go through several archives or videos at once, since most of the time is spent waiting."""

    def index(name: str) -> None:
        with suppress(OSError, ValueError):  # Listing it will report that.
            (listing if is_archive(name) else Clip)(blob_of(name))

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(index, containers))


def members_of(archive: str, walker: FolderWalker) -> tuple[list[str], bool]:
    """The paths of the images and videos in it, in stored order, and whether it is whole."""
    try:
        names, problem = listing(blob_of(archive))
    except OSError:
        return [], False
    members = []
    for name in walker.images_among(names):
        if is_archive(name):
            walker.skip(name)
        else:
            members.append(name)
    return members, not problem


def images_of(name: str, fps: float) -> Iterator[str]:
    """A video's frames, or else the name itself.

    A damaged video is listed after its frames, so that the attempt to read it reports it.
    """
    if is_video(name):
        with suppress(OSError):
            clip = Clip(blob_of(name))
            yield from (frame_name(name, time) for time in clip.sample(fps))
            if not clip.problem:
                return
    yield name
