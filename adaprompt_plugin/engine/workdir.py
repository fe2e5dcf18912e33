"""Only one run uses a work directory at a time, and no run overwrites another's results."""

import errno
import itertools
import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config

from ..evaluation.record import FILE_NAME
from ..upgrades.old_files import is_saved_config
from ..utils.errors import UserError
from ..utils.log import info, warn
from .ledger import Ledger

LOCK, SNAPSHOTS, EARLIER = '.run.lock', 'snapshots', 'earlier'
RESULTS = (FILE_NAME, 'predictions.npz', 'adapted.pth')
SNAPSHOT_NAMES = 'stream-*.pth'


def lock(work_dir: Path) -> AbstractContextManager[Any]:
    """The lock lasts until the context or this process ends. Loader workers do not inherit it."""
    try:
        return _lock(work_dir / LOCK)
    except Timeout as error:
        raise UserError(
            f'Another run is using {work_dir}. Wait for it, or choose another --work-dir. '
            'For the ranks of one run, pass --launcher.'
        ) from error


def _lock(path: Path) -> AbstractContextManager[Any]:
    try:
        import fcntl
    except ImportError:  # Windows, where workers are not forked and so inherit no lock.
        return FileLock(path).acquire(blocking=False)
    file = path.open('ab')
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is from a file system without locks, as some Lustre mounts are.
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise Timeout(str(path)) from error
    return file


def require_shared(work_dir: Path) -> None:
    """Check that this rank sees the lock file that rank 0 has made."""
    if not (work_dir / LOCK).exists():
        raise UserError(f'Rank 0 does not see {work_dir}. Choose a --work-dir that all share.')


def save_config(work_dir: Path, cfg: Config, timestamp: str) -> None:
    """Save the config as mmengine does, but atomically, and never over a file of the user's."""
    given = Path(cfg.filename or f'{timestamp}.py')
    saved = work_dir / given.name
    if saved.resolve() == given.resolve():
        return
    ledger, content = Ledger(work_dir), cfg.dump().encode()
    records = [work_dir / FILE_NAME, *work_dir.glob(f'{EARLIER}/*/{FILE_NAME}')]
    if ledger.would_lose(saved.name, content) and not is_saved_config(saved, records):
        warn(f'{saved} is yours and stays. The resolved config goes into {FILE_NAME} alone.')
    else:
        ledger.write({saved.name: content})


def new_earlier_folder(parent: Path) -> Path:
    numbered = (parent / EARLIER / str(number) for number in itertools.count(1))
    folder = next(path for path in numbered if not path.exists())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def set_aside(work_dir: Path, checkpoint: str | None, config: str | None) -> None:
    """Move what an earlier run left, so that it is neither lost nor taken for this run's."""
    left = [work_dir / name for name in RESULTS if (work_dir / name).exists()]
    left += (work_dir / SNAPSHOTS).glob(SNAPSHOT_NAMES)  # The user may have checkpoints there too.
    if not left:
        return
    folder = new_earlier_folder(work_dir)
    for path in left:
        target = folder / path.relative_to(work_dir)
        target.parent.mkdir(exist_ok=True)
        if checkpoint and path.resolve() == Path(checkpoint).resolve():
            shutil.copy2(path, target)  # This run needs it again if it is resumed.
        else:
            shutil.move(path, target)
    if config and (saved := work_dir / Path(config).name).is_file():
        shutil.copy2(saved, folder)
    if (folder / SNAPSHOTS).exists() and not (folder / FILE_NAME).exists():
        warn(
            'Starting afresh, though an earlier run here is unfinished. To go on with that one, '
            f'pass --resume --work-dir {folder}'
        )
    else:
        info(f'Moved the results of an earlier run to {folder}')
