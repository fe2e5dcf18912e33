"""The true class of each image, from the folder that it lies in."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
from more_itertools import map_reduce

from ...classes.list_marks import AmbiguousMark, named, read_marks
from ...classes.lists import SETTLE
from ...classes.names import Name, is_split, name_key, prompt_words
from ...images.sources import container_of
from ...utils.errors import UserError, abridge, unknown
from .classes import check_names
from .paths import Inputs, Trail
from .true_labels import UNLABELLED, Labels

Finder = Callable[[str], int | None]


def classes_from_folders(inputs: Inputs) -> list[str]:
    trails = _below_splits(inputs.trails)
    _refuse_numbered_shards(inputs)
    _refuse_two_readings(inputs, trails)
    # 'Cat' in one split is 'cat' in another.
    found = sorted({folder for folder in _folders(inputs, trails) if folder})
    names = found if trails == inputs.trails else [*map_reduce(found, name_key, None, min).values()]
    check_names(names, 'Put the images into one folder for each class')
    try:
        return named(names, read_marks(names).words)
    except AmbiguousMark as doubt:
        raise UserError(
            f'The folder {doubt}. Add --classes with the names that you mean, with or without it.'
        ) from doubt


def labels_from_folders(
    inputs: Inputs, classes: Sequence[str], numbers: Mapping[int, str] | None = None
) -> Labels:
    """The classes tell which level of folders is meant. A folder may have a class's number."""
    below = _below_splits(inputs.trails)
    refusals = []
    for trails in (below, inputs.trails, [trail[1:] for trail in below]):
        folders = _folders(inputs, trails)
        names = {folder for folder in folders if folder}
        find = _finder(classes, sorted(names), numbers or {})
        if strays := sorted(name for name in names if find(name) is None):
            advice = unknown('class', strays[0], classes)
            refusals.append(UserError(f'The folder {strays[0]!r} has no class. {advice}'))
        elif names:
            present = set(map(find, names | inputs.subfolders))
            if absent := [repr(name) for name in classes if find(name) not in present]:
                raise UserError(
                    f'There is no folder for the class {abridge(absent)}. '
                    'Correct the name, or make an empty folder if it has no images.'
                )
            return Labels(np.array([find(f) if f else UNLABELLED for f in folders]))
    raise refusals[0] if refusals else UserError('Put the images into one folder for each class.')


def _folders(inputs: Inputs, trails: Sequence[Trail]) -> list[str | None]:
    """An image that lies in a split itself has no label, as in Kaggle's test folders."""
    return [
        (trail[0] if trail else None) if whole else own
        for trail, whole, own in zip(trails, inputs.trails, inputs.folders, strict=True)
    ]


def _below_splits(trails: list[Trail]) -> list[Trail]:
    """'train' is a class beside 'car', and a split if only splits stand beside it."""
    tops = {trail[0] for trail in trails if trail}
    if all(map(is_split, tops)) and any(len(trail) > 1 for trail in trails):
        return _below_splits([trail[1:] for trail in trails])
    return trails


def _refuse_two_readings(inputs: Inputs, trails: Sequence[Trail]) -> None:
    names = sorted({folder for folder in _folders(inputs, trails) if folder})
    nested = map_reduce((t for t in trails if len(t) > 1), lambda t: t[0], lambda t: t[1], set)
    flat = {folder for folder, t in zip(inputs.folders, inputs.trails, strict=True) if not t}
    # 'train' and 'test' can be classes, so only a folder that is nested unlike the rest is odd.
    odd = set(nested) | (flat if any(inputs.trails) else set())
    splits = [name for name in names if is_split(name)]
    doubtful = [name for name in splits if name in odd]
    if len(splits) == len(names) > 1 or (doubtful and doubtful != ['train']):
        raise UserError(
            f'The folders {abridge(map(repr, splits))} could be parts of a data set or classes. '
            f'Give only folders that hold class folders, or {SETTLE}.'
        )
    shared = set.intersection(*nested.values()) if len(nested) == len(names) > 1 else set()
    worded = sorted(name for name in shared if not is_split(name) and not name.isdecimal())
    if len(worded) > 1:
        raise UserError(
            f'The classes could be {abridge(map(repr, names), 3)}, or the folders '
            f'{abridge(map(repr, worded), 3)} inside each. Name them with --classes.'
        )


def _refuse_numbered_shards(inputs: Inputs) -> None:
    """An archive without folders names a class, unless it is one of a numbered series."""
    names = sorted(set(filter(None, inputs.folders)))
    is_series = len(names) > 1 and len({re.sub(r'\d+', '0', name) for name in names}) == 1
    if is_series and not any(inputs.trails) and all(map(container_of, inputs.paths)):
        raise UserError(
            f'{abridge(map(repr, names), 2)} look like numbered shards, and hold no class folders. '
            'Give --classes, and any labels in a table with --labels, since .cls is not read.'
        )


def _finder(classes: Sequence[str], folders: list[str], numbers: Mapping[int, str]) -> Finder:
    """Finds a class by its name, or else by its words, and a folder without its list mark."""
    worded = {
        name_key(name.words[0]): index
        for index, name in enumerate(classes)
        if isinstance(name, Name) and name.words
    }
    indices = worded | {name_key(name): index for index, name in enumerate(classes)}
    exact = {name: index for index, name in enumerate(classes)}
    bare = dict(zip(folders, prompt_words(read_marks(folders, 'strip').words), strict=True))

    @cache
    def find(folder: str) -> int | None:
        stated = numbers.get(int(folder), folder) if folder.isdecimal() else folder
        keys = map(name_key, (folder, stated, bare.get(folder, folder)))
        return exact.get(folder, next((indices[key] for key in keys if key in indices), None))

    return find
