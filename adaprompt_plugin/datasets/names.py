"""A data set's class names, with the words that the prompts use for them."""

from typing import Any

from mmpretrain.datasets import CustomDataset

from ..classes.list_marks import AmbiguousMark, named, read_marks
from ..classes.names import Name, is_split
from ..utils.errors import UserError, abridge
from .base import classes_of
from .folders import ClassFolders, DomainFolders


def worded_classes_of(dataset: Any) -> list[str]:
    """Benchmark names are kept as published. A user's folder names lose their list marks."""
    names, part = classes_of(dataset), _first_part(dataset)
    if type(part) is not CustomDataset and not isinstance(part, ClassFolders | DomainFolders):
        return [Name(name, fixed=True) for name in names]
    if type(part) is CustomDataset and names != list(getattr(part, 'folder_to_idx', None) or ()):
        # Names from a class file already have their words, and names from a list have no marks.
        given = zip(dataset.metainfo['classes'], names, strict=True)
        return [own if isinstance(own, Name) else name for own, name in given]
    if all(map(is_split, names)):
        raise UserError(
            f'The folders {abridge(map(repr, names))} are parts of a data set, not classes. '
            'Set --data-root to a folder that holds a folder for each class.'
        )
    return without_marks(names, 'Name every folder like "1. cat", or spell the number out')


def without_marks(names: list[str], advice: str) -> list[str]:
    try:
        return named(names, read_marks(names).words)
    except AmbiguousMark as doubt:
        raise UserError(f'{doubt}. {advice}.') from doubt


def _first_part(dataset: Any) -> Any:
    """The data set inside any wrappers."""
    inner = getattr(dataset, 'datasets', None) or [getattr(dataset, 'dataset', None)]
    return dataset if inner[0] is None else _first_part(inner[0])
