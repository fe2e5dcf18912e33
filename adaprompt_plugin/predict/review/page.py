"""One HTML file with the predictions, small pictures, and the script that edits the labels."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...streams.cache import image_key
from ...utils.errors import UserError
from ...utils.files import PathLike, digest, replacing, require_writable
from ..inputs.label_rows import LabelRow
from ..inputs.taught import Taught
from ..predictions import Predictions
from . import web
from .sample import random_sample

MOST_IMAGES = 50_000
MOST_SUGGESTED = 200
LARGE = 512  # The side of the pictures that the page asks about, so that they can be enlarged.
SIDES = {1000: LARGE, 3000: 192, MOST_IMAGES: 128}  # The others shrink as the page grows.
PICTURE = re.compile(rb'^<script type="text/plain" class="picture">(\w+ \d+) (.*)</script>$', re.M)


def check_page(path: PathLike, images: int) -> None:
    if Path(path).suffix.lower() not in ('.html', '.htm'):
        raise UserError(f'Give --review a file that ends in .html, not {path}.')
    if images > MOST_IMAGES:
        raise UserError(
            f'A review page holds up to {MOST_IMAGES:,} images, not {images:,}. '
            'Review a part of them, and teach its labels to the whole.'
        )
    require_writable(path)


def suggestion_count(classes: int) -> int:
    return min(max(20, 2 * classes), MOST_SUGGESTED)


def write_page(
    path: PathLike, predictions: Predictions, taught: Taught, suggested: Sequence[int]
) -> None:
    rows, sample = predictions.rows(), random_sample(predictions, taught)
    place = np.cumsum(predictions.done) - 1  # Each row's position on the page.
    data: dict[str, Any] = dict(
        classes=list(predictions.classes),
        fingerprints=[predictions.fingerprints[row] for row in rows],
        given=[taught.answer(row, predictions.classes) for row in rows],
    )
    data |= dict(
        key=digest(data),  # The browser keeps the steps to undo under this key.
        task=digest(sorted(set(predictions.classes) - set(taught.new_classes)))[:6],
        newClasses=taught.new_classes,
        carried=[
            (web.as_text(row.path), row.label, row.sample_order, row.fingerprint, row.new_class)
            for row in _unseen(predictions, taught)
        ],
        labels=predictions.labels[rows, 0].tolist(),
        percents=(100 * predictions.confidences[rows, 0]).round(1).astype(float).round(1).tolist(),
        zeroShot=predictions.zero_shot[rows].tolist(),
        rejected=np.flatnonzero(predictions.rejected[rows]).tolist(),
        suggested=place[list(suggested)].tolist(),
        sample=place[sample].tolist(),
    )
    pictures = list(_pictures(predictions, path, {*suggested, *sample}))
    paths = [predictions.paths[row] for row in rows]
    with replacing(path) as file:
        stream = web.render('file', paths, data['fingerprints'], data, pictures=pictures)
        file.writelines(part.encode() for part in stream)


def _unseen(predictions: Predictions, taught: Taught) -> Iterator[LabelRow]:
    """The labels of images that are not on the page, which saves them with the new ones."""
    for row in np.flatnonzero(taught.given & ~predictions.done).tolist():
        label, path = taught.answer(row, predictions.classes) or '', predictions.paths[row]
        marks = taught.places.get(row), label in taught.new_classes
        yield LabelRow('', path, label, predictions.fingerprints[row], *marks)
    shown = set(predictions.fingerprints) - {''}
    yield from (row for row in (*taught.elsewhere, *taught.absent) if row.fingerprint not in shown)


def _pictures(predictions: Predictions, page: PathLike, asked: set[int]) -> Iterator[str]:
    """A key and a thumbnail for each image. Thumbnails from the earlier page are reused."""
    rows, known = predictions.rows(), {}
    usual = next(side for most, side in SIDES.items() if len(rows) <= most)
    with suppress(OSError):
        known = dict(PICTURE.findall(Path(page).read_bytes()))

    def line(row: int) -> str:
        side = LARGE if row in asked else usual
        scaling = predictions.catalog.scaling(predictions.paths[row])
        key = f'{image_key(predictions.fingerprints[row], scaling).hex()} {side}'
        try:
            picture = known.get(key.encode()) or _thumbnail(predictions.picture(row), side)
        except UserError:  # The file has gone or changed since it was predicted.
            return ''
        return f'{key} {picture.decode()}'

    return map(line, rows)


def _thumbnail(image: Image.Image, side: int) -> bytes:
    image.thumbnail((side, side))
    image.save(encoded := io.BytesIO(), 'WEBP', quality=70, method=2)
    return base64.b64encode(encoded.getvalue())
