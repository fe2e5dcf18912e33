"""Records which files of a folder we wrote, so that we never overwrite a file of the user's."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import TypeAdapter

from ..utils.errors import UserError
from ..utils.files import file_digest, read_checked_json, write_bytes, write_checked_json

FILE_NAME, FORMAT = '.adaprompt-files.json', 1


class Ledger:
    """Keeps, for each file name in `folder`, the checksums of the versions that we wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checksums: dict[str, list[str]] = {}
        try:
            stored = read_checked_json(folder / FILE_NAME, FORMAT)['files']
            self.checksums = TypeAdapter(dict[str, list[str]]).validate_python(stored)
        except UserError:  # The file has a later format.
            raise
        except (OSError, ValueError, KeyError):  # Then no file counts as ours, so none is lost.
            pass

    def is_ours(self, name: str) -> bool:
        """Whether we wrote that file, and nobody has changed it since."""
        path = self.folder / name
        return (
            name in self.checksums and path.is_file() and file_digest(path) in self.checksums[name]
        )

    def would_lose(self, name: str, content: bytes) -> bool:
        """Whether writing `content` would destroy a file that we did not write."""
        path = self.folder / name
        return path.is_file() and not self.is_ours(name) and path.read_bytes() != content

    def write(self, files: Mapping[str, bytes]) -> None:
        """Both checksums are listed during the write, so the ledger survives a killed run."""
        new = {name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()}
        self._save({name: [*self.checksums.get(name, ()), *new[name]] for name in new})
        for name, content in files.items():
            write_bytes(self.folder / name, content)
        self._save(new)

    def remove(self, names: Iterable[str]) -> None:
        """Delete the named files, but only if we wrote them."""
        for name in {path.name for path in self.folder.iterdir()}.intersection(names):
            if self.is_ours(name):
                (self.folder / name).unlink(missing_ok=True)

    def _save(self, changes: Mapping[str, list[str]]) -> None:
        self.checksums.update(changes)
        write_checked_json(self.folder / FILE_NAME, dict(format=FORMAT, files=self.checksums))
