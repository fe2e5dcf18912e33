"""The true class of each image, from its folder or from a table. Labels only ever score."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from ..errors import UserError, abridge, unknown
from ..files import PathLike
from .classes import CLASS_HEADINGS, check_names
from .inputs import Inputs
from .tables import read_columns
from .text import fold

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


def classes_from_folders(inputs: Inputs) -> list[str]:
    names = sorted({folder for folder in inputs.folders if folder})
    check_names(names, 'Put the images into one folder for each class')
    return names


def labels_from_folders(inputs: Inputs, classes: Sequence[str]) -> Labels:
    indexes = {fold(name): index for index, name in enumerate(classes)}
    folders = {folder for folder in inputs.folders if folder}
    for folder in sorted(folders):
        if fold(folder) not in indexes:
            raise UserError(f'The folder {folder!r} has no class. {_advice(folder, classes)}')
    present = set(map(fold, folders | inputs.subfolders))
    if absent := [repr(name) for name in classes if fold(name) not in present]:
        raise UserError(
            f'There is no folder for the class {abridge(absent)}. '
            'Correct the name, or make an empty folder if it has no images.'
        )
    return Labels(np.array([indexes[fold(f)] if f else UNLABELLED for f in inputs.folders]))


def read_labels(table: PathLike, paths: Sequence[str], classes: Sequence[str]) -> Labels:
    indexes = {fold(name): index for index, name in enumerate(classes)}
    finder = _Finder(paths, Path(table).parent)
    labels = Labels(np.full(len(paths), UNLABELLED))
    for line, (path, name) in read_columns(table, HEADINGS):
        if not name:
            continue
        place = f'{table}, line {line}'
        images = finder.find(path)
        if not images:
            labels.unused.append(path or f'line {line}')
            continue
        if len(images) > 1:
            rivals = ' or '.join(paths[image] for image in images[:2])
            raise UserError(f'{place}: {path} could be {rivals}. Write more of its path.')
        if (label := indexes.get(fold(name))) is None:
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


class _Finder:
    """Finds images by a whole path, or by the end of one, with or without the extension."""

    def __init__(self, paths: Sequence[str], table_folder: Path) -> None:
        self.starts = [Path(), table_folder]
        self.places = [_portable(os.path.abspath(path)) for path in paths]
        self.by_place = {place: image for image, place in enumerate(self.places)}
        self.by_end: dict[int, dict[str, list[int]]] = {}

    def find(self, path: str) -> list[int]:
        path = _portable(path)
        places = {_portable(os.path.abspath(os.path.join(start, path))) for start in self.starts}
        exact = sorted(self.by_place[place] for place in places if place in self.by_place)
        return exact or self._ends(path.count('/') + 1).get(path.casefold(), [])

    def _ends(self, parts: int) -> dict[str, list[int]]:
        if parts not in self.by_end:
            ends = self.by_end[parts] = defaultdict(list)
            for image, place in enumerate(self.places):
                end = '/'.join(place.casefold().split('/')[-parts:])
                for spelling in {end, os.path.splitext(end)[0]}:
                    ends[spelling].append(image)
        return self.by_end[parts]


def _portable(path: str) -> str:
    """The same for a path written on Windows, and for one whose accents macOS has split off."""
    return str(PurePosixPath(unicodedata.normalize('NFC', path).replace('\\', '/')))
