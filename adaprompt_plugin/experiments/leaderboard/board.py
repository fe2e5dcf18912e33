"""The leaderboard's commands: run what the records lack, draw the tables, and check a cell."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout
from more_itertools import flatten

from ...utils.errors import UserError, require_choice
from ...utils.files import digest, write_bytes
from .data import Data
from .drawing import Records, Scores, draw, redrawn
from .layout import Job
from .playing import Player, settings_digest, takes_pixels
from .records import add_record, key_of, read_records
from .tables import TABLES

RECORDS = 'leaderboard.csv'


class Board:
    """`docs` has our records and pages. `work_dir` gets the images and a user's records."""

    def __init__(self, docs: Path, work_dir: Path, reference: Path | None) -> None:
        self.docs, self.work_dir, self.reference = docs, work_dir, reference

    @cached_property
    def player(self) -> Player:
        return Player(Data(self.reference, self.work_dir / 'data'))

    def run(self, tables: Sequence[str], methods: Sequence[str] = ()) -> None:
        """Make the records that are missing, and those whose method has other settings now."""
        jobs = flatten(TABLES[name].jobs() for name in _chosen(tables))
        self._fill(self.docs / RECORDS, [j for j in jobs if not methods or j.method in methods])

    def compare(self, configs: Sequence[str], tables: Sequence[str]) -> str:
        """Run these configs alone, and return the tables with a row for each."""
        chosen = [TABLES[name] for name in _chosen(tables)]
        for table, config in product(chosen, configs):
            source = table.jobs()[0].stream.source
            if takes_pixels(config, source) and not any(
                takes_pixels(m, source) for m in table.methods
            ):
                raise UserError(
                    f'{config} cannot share features, and {table.title} is for those that do. '
                    'Give --tables pixels, or costliest.'
                )
        ours = self._complete_records(tables)
        jobs = list(flatten(table.jobs(configs) for table in chosen))
        self._fill(self.work_dir / RECORDS, jobs)
        self._fill(self.work_dir / RECORDS, jobs, waits=True)
        records = {**read_records(self.work_dir / RECORDS), **ours}
        drawn = (draw(t, records, [c for c in configs if c not in t.methods]) for t in chosen)
        return '\n'.join(drawn)

    def draw(self) -> list[Path]:
        """Draw the tables into the pages, and return the pages that this has changed."""
        records = self._complete_records([])
        pages = {path: path.read_text('utf-8') for path in sorted(self.docs.glob('*.md'))}
        changed = {p: new for p, old in pages.items() if (new := redrawn(old, records)) != old}
        for path, text in changed.items():
            write_bytes(path, text.encode())
        return list(changed)

    def check(self, tables: Sequence[str]) -> bool:
        """Make one cell of each table again. Return whether all are within their tolerance."""
        records = self._complete_records(tables)
        verdicts = [self._agrees(name, records) for name in _chosen(tables)]
        return all(verdicts)

    def _complete_records(self, tables: Sequence[str]) -> Records:
        records = read_records(self.docs / RECORDS)
        for name in _chosen(tables):
            if any(key_of(job) not in records for job in TABLES[name].jobs()):
                raise UserError(
                    f'The table {name} lacks records. Make them with run --tables {name}.'
                )
        return records

    def _agrees(self, name: str, records: Records) -> bool:
        method, heading = (table := TABLES[name]).sample
        stored = Scores(table, records).of(method, column := table.columns[heading]).mean()
        alone = column.alone()
        jobs = [Job(stream, method, seed) for stream in alone.streams for seed in table.seeds]
        fresh = {key_of(job): self.player.play(job) for job in jobs}
        remade = Scores(table, fresh).of(method, alone).mean()
        agrees = bool(abs(remade - stored) <= table.tolerance)
        print(
            f'Table {name}, {method}, {heading}: {remade:.2f} against {stored:.2f} '
            f'in the records, {"within" if agrees else "NOT within"} {table.tolerance:g}.',
            flush=True,
        )
        return agrees

    def _fill(self, path: Path, jobs: Iterable[Job], waits: bool = False) -> None:
        """Several processes may do this at once. Each skips the others' runs, unless it `waits`."""
        (locks := self.work_dir / 'locks').mkdir(parents=True, exist_ok=True)
        # In this order a source's features, and then a method's texts, stay in memory.
        jobs = sorted(dict.fromkeys(jobs), key=lambda job: (job.stream.source, job.method))
        records = read_records(path)
        jobs = [job for job in jobs if not _is_done(job, records)]
        for number, job in enumerate(jobs, 1):
            with suppress(Timeout), FileLock(locks / digest(key_of(job))).acquire(blocking=waits):
                if not _is_done(job, read_records(path)):
                    add_record(path, record := self.player.play(job), locks)
                    mean = sum(record.accuracies) / len(record.accuracies)
                    about = f'{job.method} on {job.stream}, seed {job.seed}'
                    print(f'[{number:,}/{len(jobs):,}] {about}: {mean:.2f}%', flush=True)


def _is_done(job: Job, records: Records) -> bool:
    settings, record = settings_digest(job.method, job.stream.source), records.get(key_of(job))
    return record is not None and record.settings == settings


def _chosen(names: Sequence[str]) -> list[str]:
    """The names of these tables, or of all if none is given."""
    for name in names:
        require_choice('table', name, TABLES)
    return list(names or TABLES)
