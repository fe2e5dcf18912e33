"""Finding a data set's folder, and fetching it when it is missing."""

import os
import shutil
import sys
import tarfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..utils.errors import UserError, first_line
from ..utils.files import PathLike, file_digest
from ..utils.log import info
from .transfer import cause_of, size_of, transfer

ASK_ABOVE_BYTES = 5e9


@dataclass(frozen=True)
class Archive:
    url: str
    size: int
    checksum: str  # 'md5:...' or 'sha256:...'

    @property
    def name(self) -> str:
        return self.url.rpartition('/')[2]

    def matches(self, path: Path) -> bool:
        algorithm, _, expected = self.checksum.partition(':')
        return file_digest(path, algorithm) == expected


@dataclass(frozen=True)
class Layout:
    """How to recognise a data set's folder. A download gets the first of `names`."""

    names: tuple[str, ...]
    holds_data: Callable[[Path], bool]
    inner_names: tuple[str, ...] = ()  # Subfolders, such as 'images', that may hold the data.

    def find(self, root: Path) -> Path | None:
        """The data set's folder: `root` itself, or one below it that has one of the names."""
        if not root.is_dir():
            return None
        names = {name.lower() for name in self.names}
        if root.name.lower() in names:
            names.update(self.inner_names)
        for child in sorted(root.iterdir()):
            if child.name.lower() in names and (found := self.find(child)):
                return found
        return root if self.holds_data(root) else None

    def home(self, data_root: PathLike) -> Path:
        """Where the folder is, or else where it belongs."""
        root = Path(data_root).expanduser().absolute()
        return self.find(root) or (root if root.name in self.names else root / self.names[0])

    def obtain(self, data_root: PathLike, archive: Archive, download: bool | str) -> Path:
        """The folder, fetched first if it is missing."""
        home = self.home(data_root)
        fetch(archive, self, home, download, done=lambda: bool(self.find(home)))
        return home


def fetch(
    archive: Archive, layout: Layout, home: Path, download: bool | str, done: Callable[[], bool]
) -> None:
    """Unpack `archive` into `home`, unless `done()`. Other jobs never see half a folder."""
    if done():
        return
    by_hand = home.parent / archive.name
    advice = f'Fetch {archive.url} ({archive.size / 1e9:.1f} GB) and put it in {home.parent}.'
    if not by_hand.is_file():
        _require_consent(archive, home, download, advice)
    home = home.resolve()  # A link to a larger disk stays a link, and the data goes there.
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.parent / f'.{home.name}.lock'):
        if done():  # Another job fetched it while this one waited for the lock.
            return
        if home.exists() and any(home.iterdir()) and not layout.holds_data(home):
            raise UserError(f'{home} does not hold the data set. Move it away, or set --data-root.')
        part = home.parent / f'.{archive.name}.download'
        if not (
            archive.matches(by_hand) if by_hand.is_file() else _download(archive, part, advice)
        ):
            raise UserError(
                f'{archive.name} is damaged, or another archive of that name: its checksum is '
                f'wrong. {advice}'
            )
        scratch = home.parent / f'.{home.name}.part'
        shutil.rmtree(scratch, ignore_errors=True)  # A killed job may have left it.
        try:
            _unpack(by_hand if by_hand.is_file() else part, archive.name, scratch, layout, home)
        except OSError as error:  # Such as a full disk, which is no reason to download again.
            raise UserError(
                f'Cannot unpack {archive.name}: {first_line(error)}. The archive is kept, so make '
                'room and run this again.'
            ) from error
        except UserError:
            part.unlink(missing_ok=True)
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        part.unlink(missing_ok=True)


def _require_consent(archive: Archive, home: Path, download: bool | str, advice: str) -> None:
    if download not in (True, False, 'ask'):
        raise UserError(f"download is True, False or 'ask', not {download!r}.")
    if not download:
        raise UserError(f'{home} is missing, and downloads are off. {advice}')
    if download is True or archive.size <= ASK_ABOVE_BYTES:
        return
    what = f'{archive.name} ({archive.size / 1e9:.1f} GB)'
    with suppress(EOFError):
        if sys.stdin.isatty() and input(f'Download {what}? [y/N] ').strip().lower() in ('y', 'yes'):
            return
    raise UserError(f'{home} needs {what}. Pass --yes to download it, or set --data-root.')


def _download(archive: Archive, part: Path, advice: str) -> bool:
    """Download the archive and return whether its checksum matches. If not, delete the file."""
    resumed = size_of(part) > 0
    info(f'{"Resuming" if resumed else "Downloading"} {archive.url}')
    try:
        transfer(archive.url, part)
    except OSError as error:
        kept = ' The same command resumes the download.' if size_of(part) else ''
        raise UserError(
            f'Cannot download {archive.name} ({cause_of(error)}).{kept} {advice}'
        ) from error
    if archive.matches(part):
        return True
    part.unlink()
    return resumed and _download(archive, part, advice)  # The earlier run's part may be at fault.


def _unpack(path: Path, name: str, scratch: Path, layout: Layout, home: Path) -> None:
    info(f'Unpacking {name}')
    # The format 'tar' detects the compression from the content. Some archives are misnamed.
    kind: dict[str, Any] = dict(format='tar', filter='data')
    try:
        shutil.unpack_archive(
            path, scratch, **dict(format='zip') if name.endswith('.zip') else kind
        )
    except (shutil.ReadError, tarfile.TarError) as error:
        raise UserError(f'Cannot unpack {name}: {first_line(error)}') from error
    if not (unpacked := layout.find(scratch)):
        raise UserError(f'{name} does not hold {layout.names[0]}. Set --data-root to a copy.')
    if home.exists() and any(home.iterdir()):  # Each archive adds some corruptions to the set.
        for part in unpacked.iterdir():
            if not os.path.lexists(home / part.name):
                part.replace(home / part.name)
        return
    if home.exists():  # An empty folder that the user has made keeps its permissions.
        shutil.copymode(home, unpacked)
        home.rmdir()
    unpacked.replace(home)
