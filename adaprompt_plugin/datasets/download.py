"""Finding a data set's folder, and fetching it when it is missing."""

import shutil
import sys
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pooch
from filelock import FileLock

from ..errors import UserError, first_line
from ..files import PathLike, file_digest
from ..log import info

ASK_ABOVE_BYTES = 5e9


@dataclass(frozen=True)
class Archive:
    url: str
    size: int
    checksum: str  # 'md5:...' or 'sha256:...'

    @property
    def name(self) -> str:
        return self.url.rpartition('/')[2]


@dataclass(frozen=True)
class Layout:
    """The names of a data set's folder, ours first, and how to tell it by its contents."""

    names: tuple[str, ...]
    holds_data: Callable[[Path], bool]
    inner_names: tuple[str, ...] = ()  # Too common to count outside a folder of one of `names`.

    def find(self, root: Path) -> Path | None:
        """The folder, given itself, its parent, or a wrapper around that."""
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
        if not self.find(home):
            # The lock waits for a job that is fetching it; then there is nothing left to do.
            fetch(archive, self, home, download, done=lambda: bool(self.find(home)))
        return home


def fetch(
    archive: Archive, layout: Layout, home: Path, download: bool | str, done: Callable[[], bool]
) -> None:
    """Unpack `archive` into `home`. Other jobs see each part whole or not at all."""
    by_hand = home.parent / archive.name
    advice = f'Fetch {archive.url} ({archive.size / 1e9:.1f} GB) and put it in {home.parent}.'
    if not by_hand.is_file():
        _require_consent(archive, home, download, advice)
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.parent / f'.{home.name}.lock'):
        if done():
            return
        if home.exists() and any(home.iterdir()) and not layout.holds_data(home):
            raise UserError(f'{home} does not hold the data set. Move it away, or set --data-root.')
        scratch = home.parent / f'.{home.name}.part'
        shutil.rmtree(scratch, ignore_errors=True)  # What a killed job left.
        scratch.mkdir()
        try:
            path = by_hand if by_hand.is_file() else _download(archive, scratch, advice)
            algorithm, _, expected = archive.checksum.partition(':')
            if file_digest(path, algorithm) != expected:
                raise UserError(
                    f'{archive.name} is damaged, or another archive of that name: its checksum is '
                    f'wrong. {advice}'
                )
            _install(_unpack(path, scratch / 'unpacked', layout), home)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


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


def _download(archive: Archive, folder: Path, advice: str) -> Path:
    info(f'Downloading {archive.url}')
    path = folder / archive.name
    try:
        pooch.HTTPDownloader(progressbar=True, chunk_size=2**20)(archive.url, str(path), None)
    except OSError as error:
        status = getattr(getattr(error, 'response', None), 'status_code', None)
        cause = f'HTTP {status}' if status else error.strerror or type(error).__name__
        raise UserError(f'Cannot download {archive.name} ({cause}). {advice}') from error
    return path


def _unpack(path: Path, folder: Path, layout: Layout) -> Path:
    info(f'Unpacking {path.name}')
    try:
        if path.suffix == '.zip':
            with zipfile.ZipFile(path) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(path) as tar:  # Some archives' names lie about their compression.
                tar.extractall(folder, filter='data')
    except (OSError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(f'Cannot unpack {path.name}: {first_line(error)}') from error
    if not (found := layout.find(folder)):
        raise UserError(f'{path.name} does not hold {layout.names[0]}. Set --data-root to a copy.')
    return found


def _install(unpacked: Path, home: Path) -> None:
    if not home.exists() or not any(home.iterdir()):
        unpacked.replace(home)
        return
    for part in unpacked.iterdir():  # A set of several archives grows by whole corruptions.
        if not (home / part.name).exists():
            part.replace(home / part.name)
