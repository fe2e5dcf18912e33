"""Putting a report's files into a folder, without losing any file of the user's."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...engine.ledger import Ledger
from ...engine.workdir import new_earlier_folder
from ...utils.errors import UserError, abridge
from ...utils.log import warn

PAGE = 'index.html'
IN_EVERY_PAGE = b': AdaPrompt report</title>'


def publish(files: Mapping[str, bytes], out: Path, parts: Sequence[str], is_default: bool) -> None:
    """Write the files. Old files are removed only in the default folder, which is ours."""
    ledger = Ledger(out)
    changed = [name for name, content in files.items() if ledger.would_lose(name, content)]
    foreign = [name for name in changed if name not in ledger.checksums]
    if foreign and not is_default and not _is_of_earlier_release(ledger):
        raise UserError(
            f'The report would overwrite {abridge(foreign)} in {out}, which no report wrote. '
            'Choose another --out.'
        )
    if changed:
        kept = new_earlier_folder(out)
        for name in changed:
            shutil.copy2(out / name, kept)
        warn(f'{abridge(changed)} may hold changes of yours, so {kept} keeps a copy.')
    ledger.write(files)
    if is_default:
        starts = tuple(f'{part}{sign}' for part in parts for sign in '-.')
        ledger.remove(name for name in ledger.checksums.keys() - files if name.startswith(starts))


def _is_of_earlier_release(ledger: Ledger) -> bool:
    """Whether an old release wrote the report. It kept no ledger, so edits cannot be detected."""
    page = ledger.folder / PAGE
    return not ledger.checksums and page.is_file() and IN_EVERY_PAGE in page.read_bytes()
