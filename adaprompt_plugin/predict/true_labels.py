"""The true class of each image, from a table."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np

from ..errors import UserError, unknown
from ..files import PathLike
from ..text_files import fold, visible
from .classes import CLASS_HEADINGS
from .tables import read_columns

UNLABELLED = -1
HEADINGS = dict(
    path=(
        *('file', 'filename', 'filepath', 'name', 'id', 'photo', 'img', 'imgpath'),
        *('image', 'imagename', 'imagepath', 'imagefile', 'imageid'),
    ),
    label=(*CLASS_HEADINGS, 'gtlabel', 'truelabel', 'groundtruth', 'target'),
)


@dataclass
class Labels:
    values: np.ndarray  # For each image, the index of its class, or UNLABELLED.
    unused: list[str] = field(default_factory=list)  # Paths in the table that name no image.


def read_labels(
    table: PathLike,
    paths: Sequence[str],
    classes: Sequence[str],
    find_images: Callable[[str], list[int]] | None = None,
) -> Labels:
    find_class = class_finder(classes)
    find_images = find_images or image_finder(paths, Path(table).parent)
    labels = Labels(np.full(len(paths), UNLABELLED))
    for line, (path, name) in read_columns(table, HEADINGS):
        if not name:
            continue
        place = f'{table}, line {line}'
        if not (images := find_images(path)):
            labels.unused.append(path or f'line {line}')
            continue
        if len(images) > 1:
            options = ' or '.join(paths[image] for image in images[:2])
            raise UserError(f'{place}: {path} could be {options}. Write more of its path.')
        if (label := find_class(name)) is None:
            raise UserError(f'{place}: {_advice(name, classes)}')
        if (earlier := labels.values[images[0]]) not in (UNLABELLED, label):
            raise UserError(f'{place}: {path} has the label {classes[earlier]!r} too. Keep one.')
        labels.values[images[0]] = label
    if (labels.values == UNLABELLED).all():
        example = f': it has {labels.unused[0]}, they are like {paths[0]}' if labels.unused else ''
        raise UserError(f'{table} labels none of the images{example}.')
    return labels


def _advice(name: str, classes: Sequence[str]) -> str:
    if name.isdigit():
        return f'{name} is not a class name. Write names in the place of numbers.'
    return str(unknown('class', name, classes))


def class_finder(classes: Sequence[str]) -> Callable[[str], int | None]:
    """Finds a class's index by its name. Invisible characters count only between equal names."""
    exact = {fold(name): index for index, name in enumerate(classes)}
    seen = {fold(visible(name)): index for index, name in enumerate(classes)}
    return cache(lambda name: exact.get(fold(name), seen.get(fold(visible(name)))))


def image_finder(paths: Sequence[str], table_folder: Path) -> Callable[[str], list[int]]:
    """Finds images by a whole path, or by the end of one, with or without the extension."""
    by_path = {_portable(os.path.abspath(path)): image for image, path in enumerate(paths)}

    @cache
    def by_ending(parts: int) -> dict[str, list[int]]:
        images = defaultdict(list)
        for image, path in enumerate(paths):
            ending = '/'.join(_portable(os.path.abspath(path)).casefold().split('/')[-parts:])
            for spelling in {ending, os.path.splitext(ending)[0]}:
                images[spelling].append(image)
        return images

    def find(path: str) -> list[int]:
        path = _portable(path)
        whole = {_portable(os.path.abspath(start / path)) for start in (Path(), table_folder)}
        exact = sorted(by_path[place] for place in whole if place in by_path)
        return exact or by_ending(path.count('/') + 1).get(path.casefold(), [])

    return find


def _portable(path: str) -> str:
    """One spelling for Windows' backslashes, macOS's decomposed accents and bytes of no text."""
    path = path.encode('utf-8', 'backslashreplace').decode()
    return str(PurePosixPath(unicodedata.normalize('NFC', path).replace('\\', '/')))
