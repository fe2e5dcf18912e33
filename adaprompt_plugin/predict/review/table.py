"""The table of a review. It holds the answers, the model's labels and the latest audit."""

import codecs
import csv
import json
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import UserError
from ...utils.files import (
    PathLike,
    check_format,
    digest,
    file_digest,
    replacing,
    spreadsheet_text,
    write_bytes,
)
from ...utils.log import warn
from ..inputs.label_tables import has_columns
from ..inputs.tables import read_columns
from ..outputs.irreplaceable import refuse_replacing
from .answers import CANNOT_TELL, Answer, Pictures, Sheet
from .audit import Audit, Evidence, Placement, accuracy_bound
from .quality import ClassBounds, class_bounds

TABLE, FORMAT = 'labels.csv', 1
COLUMNS = (
    *('path', 'sha256', 'label', 'answer', 'model_label'),
    *('frozen_label', 'draw', 'weight', 'copies', 'audit'),
)
OTHER_ANSWERS: dict[str, Answer] = {'none of these': None, 'cannot tell': CANNOT_TELL}
WORDS = {answer: words for words, answer in OTHER_ANSWERS.items()}


class Verdict(NamedTuple):
    """Labels by the position of their images, and the bound that holds for just these labels."""

    bound: float
    labels: dict[int, str | None]
    checked: set[int]
    classes: list[ClassBounds]


@dataclass
class ReviewTable:
    answers: dict[str, Answer]
    guesses: dict[str, str]
    audit: Audit | None

    def verdict(self, fingerprints: Sequence[str]) -> Verdict:
        """Judge the images with these fingerprints. One that the table lacks counts as wrong."""
        sheet = Sheet(pictures := Pictures(fingerprints), self.answers)
        guesses = np.array([self.guesses.get(key, '') for key in pictures.fingerprints], object)
        evidence = Evidence(Placement(self.audit, pictures), sheet) if self.audit else None
        labels = enumerate(sheet.labels(guesses)[pictures.of_file])
        names = sorted({*guesses, *sheet.named.values()} - {''})
        return Verdict(
            accuracy_bound(sheet, guesses, evidence),
            {position: label for position, label in labels if label != ''},
            set(np.flatnonzero(sheet.checked[pictures.of_file]).tolist()),
            class_bounds(sheet, guesses, names, evidence),
        )


def is_review_table(path: PathLike) -> bool:
    return has_columns(path, dict(sha256=[], modellabel=[], frozenlabel=[]))


def spare_edits(path: PathLike, written: Container[str]) -> None:
    """Before a table is replaced, keep a copy of it unless its checksum is among those written."""
    if not (path := Path(path)).is_file() or file_digest(path) in written:
        return
    if not is_review_table(path):
        refuse_replacing({"The review's table": path})
        return
    beside = (path.with_stem(f'{path.stem}.edited{number}') for number in count(1))
    free = next(place for place in beside if not os.path.lexists(place))
    write_bytes(free, path.read_bytes())
    warn(f'{path} was changed outside this review, which does not read it. It is kept as {free}.')


def write_review_table(
    path: PathLike, paths: Sequence[str], sheet: Sheet, guesses: np.ndarray, audit: Audit | None
) -> str:
    """Returns the checksum of the file."""
    with replacing(path) as file:
        # A file's name need not be valid Unicode.
        writer = csv.DictWriter(codecs.getwriter('utf-8')(file, 'backslashreplace'), COLUMNS)
        writer.writeheader()
        for row in _rows(paths, sheet, guesses, audit):
            writer.writerow({column: spreadsheet_text(str(cell)) for column, cell in row.items()})
    return file_digest(path)


def read_review_table(path: PathLike) -> ReviewTable | None:
    """Returns None for a table that no review wrote. Its rows may be in any order."""
    if not is_review_table(path):
        return None
    table, drawn, seal = ReviewTable({}, {}, None), dict[str, dict[str, str]](), ''
    for line, cells in read_columns(path, {column.replace('_', ''): [] for column in COLUMNS[1:]}):
        row = dict(zip(COLUMNS[1:], cells, strict=True))
        key, seal = row['sha256'].lower(), seal or row['audit']
        if not key:
            continue
        if row['label'] or row['answer']:
            answer = _answer_in(row, f'{path}, line {line}')
            if table.answers.setdefault(key, answer) != answer:
                raise UserError(f'{path}, line {line}: a copy has another answer. Keep one.')
        table.guesses[key] = row['model_label']
        if row['draw']:
            drawn[key] = row
    if drawn or seal:
        table.audit = _audit_in(path, drawn, seal)
    return table


def _rows(
    paths: Sequence[str], sheet: Sheet, guesses: np.ndarray, audit: Audit | None
) -> Iterator[dict[str, Any]]:
    pictures, places = sheet.pictures, audit.places if audit else {}
    files = [
        dict(path=path, sha256=pictures.fingerprints[row], model_label=guesses[row])
        for path, row in zip(paths, pictures.of_file.tolist(), strict=True)
    ]
    gone = [dict(sha256=key) for key in places if key not in pictures.rows]
    for row in (*files, *gone):
        if (key := row['sha256']) in sheet.answers:
            answer = sheet.answers[key]
            row |= dict(answer=WORDS[answer]) if answer in WORDS else dict(label=answer)
        if audit and (place := places.get(key)) is not None:
            row |= dict(frozen_label=audit.labels[place], draw=place + 1)
            row |= dict(weight=audit.weights[place], copies=audit.copies[place])
            row |= {} if place else dict(audit=json.dumps(_seal(audit)))
        yield row


def _answer_in(row: Mapping[str, str], place: str) -> Answer:
    if not row['label'] and row['answer'] not in OTHER_ANSWERS:
        raise UserError(
            f"{place}: the answer is 'none of these', 'cannot tell' or empty. "
            'Put a class in the column label.'
        )
    return row['label'] or OTHER_ANSWERS[row['answer']]


def _seal(audit: Audit) -> dict[str, Any]:
    """The audit's settings, with a checksum that shows whether a row was dropped or changed."""
    labels = [label.strip() for label in audit.labels]
    parts = audit.fingerprints, labels, audit.copies.tolist(), audit.weights.tolist()
    settings = dict(format=FORMAT, risk=audit.risk, stake=audit.stake)
    return dict(settings, checksum=digest([settings, *parts]))


def _audit_in(path: PathLike, drawn: Mapping[str, Mapping[str, str]], seal: str) -> Audit:
    damaged = UserError(
        f'{path} has lost rows, or cells of its audit were changed, so it proves no bound. '
        'Let the review write it again.'
    )
    try:
        settings = json.loads(seal)
        keys = sorted(drawn, key=lambda key: float(drawn[key]['draw']))
        labels = np.array([drawn[key]['frozen_label'] for key in keys], object)
        copies, weights = (
            np.array([int(float(drawn[key][column])) for key in keys])
            for column in ('copies', 'weight')
        )
        audit = Audit(keys, labels, copies, weights, settings['risk'], settings['stake'])
        version = settings['format']
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise damaged from error
    check_format(path, version, FORMAT)
    if _seal(audit) != settings:
        raise damaged
    return audit
