"""The location of the cache, and atomic, checksummed reading and writing of files."""

import hashlib
import io
import json
import os
import stat
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO, Any

import platformdirs
import torch

from .drafts import clear_drafts, draft_in
from .errors import UserError
from .log import warn
from .privacy import allowed_bits

PathLike = str | os.PathLike[str]


def cache_dir() -> Path:
    return Path(os.environ.get('ADAPROMPT_CACHE') or platformdirs.user_cache_dir('adaprompt'))


def features_dir() -> Path:
    return cache_dir() / 'features'


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only after it has been written completely.

    If `path` is a link, its target is replaced. The mode is kept, and the owner where allowed.
    """
    target = _target(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_drafts_once(target.parent)
        with draft_in(target.parent, 0o666 & allowed_bits(target.parent)) as draft:
            with draft.open('wb') as file:
                _inherit_access(draft, target)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise UserError(
            f'Cannot write {path}: {error.strerror}. Make room or choose another place; '
            'what was saved before is intact.'
        ) from error


# Listing a folder again for each of its many pictures would take quadratic time.
_clear_drafts_once = lru_cache(clear_drafts)


def _inherit_access(draft: Path, target: Path) -> None:
    """Copy the target's owner and mode to the draft, as far as the file system allows."""
    with suppress(OSError):
        old = target.stat()
        for owner in (old.st_uid, -1) if hasattr(os, 'chown') else ():
            with suppress(OSError):
                os.chown(draft, owner, old.st_gid)
                break
        gid, mode = draft.stat().st_gid, stat.S_IMODE(old.st_mode)
        if gid != old.st_gid:  # The new group gets no more rights than all users had.
            mode &= ~stat.S_IRWXG | mode << 3
        draft.chmod(mode & allowed_bits(target.parent, gid))


def _target(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        kind = 'a folder' if target.is_dir() else 'not a regular file'
        raise UserError(f'{path} is {kind}. Give the name of a file.')
    return target


def require_writable(path: PathLike, size: int = 4096) -> None:
    """Check that `size` bytes can be written at `path`, before any long work starts."""
    folder = _target(path).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        clear_drafts(folder)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(size))  # A file system might compress zeros away.
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        raise UserError(
            f'Cannot write {path}: {error.strerror}. Make room or choose another place.'
        ) from error


def refuse_overwriting(outputs: Mapping[str, Any], inputs: Iterable[tuple[str, Any]]) -> None:
    """Refuse an output that is the same file as an input or as another output.

    Each path is paired with its role, such as '--out', for the error message.
    """

    def identity(path: PathLike) -> object:
        try:
            return (facts := os.stat(path)).st_dev, facts.st_ino
        except OSError:
            return os.path.realpath(path)

    written = [(role, path) for role, path in outputs.items() if path]
    taken = {identity(path): (role, path) for role, path in written}
    existing = inputs if any(os.path.exists(path) for _, path in written) else ()
    for other, path in chain(written, (pair for pair in existing if pair[1])):
        role, output = taken.get(identity(path), (other, None))
        if role != other and (other, role) != ('--load-state', '--save-state'):
            raise UserError(
                f'{role} would overwrite {output}, which is {other} too. Choose another.'
            )


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: PathLike, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b'\n')


def write_checked_json(path: PathLike, value: dict[str, Any]) -> None:
    """Write `value` with a `checksum` that does not depend on the JSON formatting."""
    write_json(path, dict(value, checksum=digest(json.loads(json.dumps(value)))))


def read_checked_json(path: PathLike, version: int) -> dict[str, Any]:
    """Raise ValueError if the file is damaged. A file without a checksum is trusted."""
    value = json.loads(text := Path(path).read_bytes())
    if not isinstance(value, dict) or type(value.get('format')) is not int:
        raise ValueError('it names no format')
    check_format(path, value['format'], version)
    if 'checksum' in value and value.pop('checksum') != digest(value):
        if text.startswith(b'{\n "'):  # We format it this way, so no other program rewrote it.
            raise ValueError('its checksum does not match')
        warn(f'{path} was changed after it was written, and is taken as it is.')
    return value


def write_tensors(path: PathLike, value: dict[str, Any]) -> None:
    # We serialise to memory first, because torch.save reports a full disk as an internal error.
    buffer = io.BytesIO()
    crc32_before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    torch.save(value, buffer)
    torch.serialization.set_crc32_options(crc32_before)
    write_bytes(path, buffer.getvalue())


def read_tensors(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Load a file of `write_tensors` that says it holds `kind`, without unpickling objects."""
    if not Path(path).is_file():
        raise UserError(f'There is no {kind} at {path}. Check the path.')
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes a CRC for each part, and checks none.
            whole = archive.testzip() is None
        value = whole and torch.load(path, map_location='cpu', weights_only=True)
    except Exception:  # torch raises different errors for different damage.
        value = None
    if not isinstance(value, dict) or value.get('kind') != kind:
        raise UserError(
            f'{path} holds no {kind} of ours: it is damaged, or no key matches. '
            "Give a file that a run saved; CLIP's own weights go in --pretrained."
        )
    check_format(path, value.get('format'), version)
    return value


def check_format(path: PathLike, found: object, version: int) -> None:
    if found not in range(1, version + 1):
        raise UserError(
            f'{path} has format {found}, and this release reads up to {version}. '
            'Upgrade AdaPrompt to open it.'
        )


def digest(value: Any) -> str:
    """A short, stable hash of a JSON-like value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: PathLike, algorithm: str = 'sha256') -> str:
    with open(path, 'rb') as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def spreadsheet_text(value: str) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    return f"'{value}" if value.startswith(('=', '+', '-', '@', '\t', '\r')) else value
