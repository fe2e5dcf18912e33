"""One HTML file with the predictions, small pictures, and the script that edits the labels."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from ...streams.cache import image_key
from ...utils.errors import UserError
from ...utils.files import PathLike, digest, replacing, require_writable
from ..inputs.label_rows import LabelRow
from ..inputs.taught import Taught
from ..predictions import Predictions
from .sample import random_sample

MOST_IMAGES = 50_000
MOST_SUGGESTED = 200
SIDES = {3000: 192, MOST_IMAGES: 128}  # A page with more images gets smaller thumbnails.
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
    rows = predictions.rows()
    place = np.cumsum(predictions.done) - 1  # Each row's position on the page.
    data: dict[str, Any] = dict(
        classes=list(predictions.classes),
        fingerprints=[predictions.fingerprints[row] for row in rows],
        given=taught.labels[rows].tolist(),
    )
    data |= dict(
        key=digest(data),  # The browser keeps the steps to undo under this key.
        task=digest(sorted(predictions.classes))[:6],
        paths=[_as_text(predictions.paths[row]) for row in rows],
        carried=[
            (_as_text(row.path), row.label, row.sample_order or '', row.fingerprint)
            for row in _unseen(predictions, taught)
        ],
        labels=predictions.labels[rows, 0].tolist(),
        percents=(100 * predictions.confidences[rows, 0]).round(1).astype(float).round(1).tolist(),
        zeroShot=predictions.zero_shot[rows].tolist(),
        rejected=np.flatnonzero(predictions.rejected[rows]).tolist(),
        suggested=place[list(suggested)].tolist(),
        sample=place[random_sample(predictions, taught)].tolist(),
    )
    pictures = list(_pictures(predictions, path))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, '.'), autoescape=True)
    with replacing(path) as file:
        stream = templates.get_template('page.html').generate(data=data, pictures=pictures)
        file.writelines(part.encode() for part in stream)


def _unseen(predictions: Predictions, taught: Taught) -> Iterator[LabelRow]:
    """The labels of images that are not on the page, which saves them with the new ones."""
    for row in np.flatnonzero(taught.given & ~predictions.done).tolist():
        label, fingerprint = predictions.classes[taught.labels[row]], predictions.fingerprints[row]
        yield LabelRow('', predictions.paths[row], label, fingerprint, taught.places.get(row))
    shown = set(predictions.fingerprints) - {''}
    yield from (row for row in (*taught.elsewhere, *taught.absent) if row.fingerprint not in shown)


def _as_text(path: str) -> str:
    return path.encode('utf-8', 'backslashreplace').decode()


def _pictures(predictions: Predictions, page: PathLike) -> Iterator[str]:
    """A key and a thumbnail for each image. Thumbnails from the earlier page are reused."""
    rows, known = predictions.rows(), {}
    side = next(side for most, side in SIDES.items() if len(rows) <= most)
    with suppress(OSError):
        known = dict(PICTURE.findall(Path(page).read_bytes()))

    def line(row: int) -> str:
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
