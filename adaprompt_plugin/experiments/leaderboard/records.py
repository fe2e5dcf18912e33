"""The leaderboard's records: a CSV file with one row for each run."""

import csv
import io
from pathlib import Path
from typing import Annotated, NamedTuple

from filelock import FileLock
from pydantic import BeforeValidator, TypeAdapter

from ...utils.errors import UserError, first_line
from ...utils.files import write_bytes
from ...utils.text_files import read_lines
from .layout import Job

Key = tuple[str, str, int]


class Record(NamedTuple):
    """Scores are in percent."""

    stream: str
    method: str
    seed: int
    images: int
    accuracies: Annotated[list[float], BeforeValidator(str.split)]  # One for each domain.
    calibration_error: float
    auroc: Annotated[float | None, BeforeValidator(lambda text: text or None)]
    ms: float  # The method's own processor time for an image.
    settings: str  # A digest of the method's options.
    hardware: str


def key_of(job: Job | Record) -> Key:
    return str(job.stream), job.method, job.seed


def read_records(path: Path) -> dict[Key, Record]:
    try:
        rows = list(csv.DictReader(filter(None, read_lines(path)))) if path.exists() else []
        records = TypeAdapter(list[Record]).validate_python(rows)
    except ValueError as error:
        raise UserError(f'{path} is damaged: {first_line(error)}. Restore or remove it.') from error
    return {key_of(record): record for record in records}


def add_record(path: Path, record: Record, locks: Path) -> None:
    """The rows are sorted, so that the file does not depend on the order of the runs."""
    with FileLock(locks / 'records.lock'):
        records = read_records(path) | {key_of(record): record}
        writer = csv.writer(text := io.StringIO(), lineterminator='\n')
        writer.writerow(Record._fields)
        for _, own in sorted(records.items()):
            accuracies = ' '.join(f'{accuracy:g}' for accuracy in own.accuracies)
            writer.writerow((own._asdict() | dict(accuracies=accuracies)).values())
        write_bytes(path, text.getvalue().encode())
