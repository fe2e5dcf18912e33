"""A review's project folder. It holds one SQLite file, which lists all that has happened."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...classes.names import name_key
from ...utils.errors import UserError, abridge
from ...utils.files import PathLike, check_format, require_writable
from ...utils.privacy import allowed_bits
from .answers import CANNOT_TELL, Answer, History
from .audit import RISK, Audit
from .table import TABLE, is_review_table

FILE, FORMAT = 'review.sqlite', 1
APPLICATION = int.from_bytes(b'AdaR')
PATIENCE = 30  # Seconds to wait for another writer.


def check_project(folder: PathLike, classes: Sequence[str] = ()) -> None:
    """Refuse a place that cannot hold a review of these classes, before the images are encoded."""
    with closing(Project(folder)) as project:
        project.require_same_task(classes)


class Spending(NamedTuple):
    """What the audits so far have used."""

    audits: int = 0
    risk_left: float = RISK
    answers: int = 0  # So many had been given when the latest audit began.


class Project:
    """The state that results from a list of events, which only ever grows.

    Several processes may share a folder, since each change first reads what the others wrote.
    Without a folder, the events stay in memory.
    """

    def __init__(self, folder: PathLike | None) -> None:
        self.folder = None if folder is None else Path(folder).absolute()
        self.history = History()
        self.audit: Audit | None = None  # The latest one.
        self.doubts = np.empty(0)  # What the model expected of that audit's labels.
        self.frozen = False  # Whether that audit is still going on.
        self.spending, self.closed = Spending(), False
        self.given_classes: list[str] = []
        self.tables: set[str] = set()  # The checksums of the tables that were written.
        self.version = 0  # The number of the last event.
        with self._explained():
            self._database = sqlite3.connect(
                _created(self.folder / FILE) if self.folder else ':memory:',
                timeout=PATIENCE,
                isolation_level=None,
                check_same_thread=False,
            )
            self._database.execute('PRAGMA synchronous = EXTRA')
            self._database.execute('PRAGMA fullfsync = ON')  # On macOS, fsync alone is not durable.
            with self._transaction():
                self._check_or_start()
        self.catch_up()

    def catch_up(self) -> None:
        if self.closed:
            return
        query = 'SELECT number, kind, value FROM events WHERE number > ? ORDER BY number'
        with self._explained():
            for number, kind, value in self._database.execute(query, [self.version]).fetchall():
                self._apply(kind, json.loads(value))
                self.version = number

    @contextmanager
    def changing(self) -> Iterator[None]:
        """No one else writes in this context. Its events take effect once they are on disk."""
        with self._explained(), self._transaction():
            self.catch_up()
            yield
        self.catch_up()

    def record(self, kind: str, value: Any = None) -> None:
        self.record_text(kind, json.dumps(value))

    def record_text(self, kind: str, text: str) -> None:
        self._database.execute('INSERT INTO events (kind, value) VALUES (?, ?)', [kind, text])

    def record_answers(self, answers: Mapping[str, Answer]) -> None:
        stored = {
            key: False if answer is CANNOT_TELL else answer for key, answer in answers.items()
        }
        self.record('answers', stored)

    def require_same_task(self, classes: Sequence[str]) -> None:
        """Classes may come and go between sessions, but old answers must not join a new task."""
        earlier = set(map(name_key, self.given_classes))
        if (
            classes
            and earlier
            and self.history.answers
            and earlier.isdisjoint(map(name_key, classes))
        ):
            raise UserError(
                f'{self.folder} holds a review of {abridge(map(repr, self.given_classes))}. '
                'Choose another project folder for other classes.'
            )

    def adopt(self, classes: Sequence[str]) -> None:
        self.require_same_task(classes)
        if list(classes) != self.given_classes:
            with self.changing():
                self.record('classes', list(classes))

    def close(self) -> None:
        self.closed = True
        self._database.close()

    def _apply(self, kind: str, value: Any) -> None:
        match kind:
            case 'answers':
                self.history.add({k: CANNOT_TELL if v is False else v for k, v in value.items()})
            case 'withdrawn':
                self.history.add(dict.fromkeys(value, ...))
            case 'undo':
                self.history.undo()
            case 'redo':
                self.history.redo()
            case 'table':
                self.tables.add(value)
            case 'classes':
                self.given_classes = value
            case 'audit':
                labels = np.array(value['labels'], object)
                copies, weights = np.array(value['copies']), np.array(value['weights'])
                risk, stake = value['risk'], value['stake']
                self.audit = Audit(value['fingerprints'], labels, copies, weights, risk, stake)
                self.doubts, self.frozen = np.array(value['doubts']), True
                audits, risk_left, _ = self.spending
                self.spending = Spending(audits + 1, risk_left - risk, len(self.history.answers))
            case 'thaw':
                self.frozen = False
            case _:
                raise sqlite3.DatabaseError(f'it has an unknown event, {kind!r}')

    def _check_or_start(self) -> None:
        def read(query: str) -> int:
            return self._database.execute(query).fetchone()[0]

        if not read('SELECT count(*) FROM sqlite_master'):
            self._database.execute(f'PRAGMA application_id = {APPLICATION}')
            self._database.execute(f'PRAGMA user_version = {FORMAT}')
            self._database.execute(
                'CREATE TABLE events (number INTEGER PRIMARY KEY, kind TEXT, value TEXT)'
            )
        if read('PRAGMA application_id') != APPLICATION:
            raise sqlite3.DatabaseError('another program wrote it')
        check_format(f'The project {self.folder}', read('PRAGMA user_version'), FORMAT)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._database.execute('BEGIN IMMEDIATE')
        with self._database:  # This commits, or rolls back after an error.
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError as error:
            raise UserError('This review is closed. Open it again.') from error
        except (sqlite3.OperationalError, OSError) as error:
            reason = getattr(error, 'strerror', None) or error
            raise UserError(
                f'Cannot write to {self.folder}: {reason}. Make room and try again; '
                'the answers that were saved are intact.'
            ) from error
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise UserError(
                f'Cannot read {FILE} in {self.folder}: {error}. Choose another project folder.'
            ) from error


def audit_text(audit: Audit, doubts: np.ndarray) -> str:
    arrays = dict(labels=audit.labels, copies=audit.copies, weights=audit.weights)
    lists = {name: array.tolist() for name, array in arrays.items()}
    about = dict(risk=audit.risk, stake=audit.stake, doubts=doubts.round(4).tolist())
    return json.dumps(dict(fingerprints=audit.fingerprints, **lists, **about))


def _created(path: Path) -> Path:
    """SQLite would create the file without regard to who may read the images."""
    if os.path.lexists(path.parent) and not path.parent.is_dir():
        raise UserError(f'{path.parent} is a file. Give a folder for the project.')
    if (table := path.with_name(TABLE)).exists() and not is_review_table(table):
        raise UserError(
            f'A review would overwrite {table}. Move it, or choose another project folder.'
        )
    if not path.exists():
        require_writable(path)
        path.touch(0o666 & allowed_bits(path.parent))
    return path
