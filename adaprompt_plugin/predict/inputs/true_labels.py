"""The true class of each image, from a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from more_itertools import unique_everseen

from ...classes.names import name_key
from ...utils.errors import UserError, unknown
from ...utils.text_files import fold
from .label_rows import CANNOT_TELL_LABEL, NONE_OF_THESE_LABEL, LabelRow
from .label_tables import WHOLE_NUMBER
from .matching import Match

UNLABELLED, NO_CLASS, UNSURE = -1, -2, -3
OTHER_ANSWERS = {NONE_OF_THESE_LABEL: NO_CLASS, CANNOT_TELL_LABEL: UNSURE}

# Gives the index of a row's class, NO_CLASS or UNSURE, or refuses the row.
ClassReader = Callable[[LabelRow], int]


@dataclass
class Labels:
    values: np.ndarray  # For each image, the index of its class, or UNLABELLED.
    unused: list[str] = field(default_factory=list)  # Paths in the table that name no image.


def labels_of(matches: Sequence[Match], images: int, read: ClassReader) -> Labels:
    labels, names = Labels(np.full(images, UNLABELLED)), dict[int, str]()
    for match in matches:
        row = match.row
        if not match.images:
            labels.unused.append(row.path or row.place)
        for image in match.images:
            if labels.values[image] not in (UNLABELLED, label := max(read(row), UNLABELLED)):
                raise UserError(
                    f'{row.place}: {row.path} has the label {names[image]!r} too. Keep one.'
                )
            labels.values[image], names[image] = label, row.label
    return labels


def class_reader(classes: Sequence[str], numbers: Mapping[int, str] = {}) -> ClassReader:
    """A label is a class's name, or one of the `numbers` that the class file gives them."""
    find_class = class_finder(classes)

    def read(row: LabelRow) -> int:
        number = WHOLE_NUMBER.fullmatch(row.label)
        by_name = find_class(row.label)
        by_number = find_class(numbers[n]) if number and (n := int(number[1])) in numbers else None
        labels = {label for label in (by_name, by_number) if label is not None}
        if len(labels) == 1:
            return labels.pop()
        if row.label in OTHER_ANSWERS:
            return OTHER_ANSWERS[row.label]
        if labels:
            advice = f"{row.label} is one class's name and another's number. Reword that name."
        elif not number:
            advice = str(unknown('class', row.label, classes))
        elif numbers:
            advice = f'The class file has no number {row.label}. Add its class.'
        else:
            advice = (
                f'{row.label} is not a class name. Write names in the place of numbers, or give '
                'a class file that numbers them, such as {"0": "cat", "1": "dog"}.'
            )
        raise UserError(f'{row.place}: {advice}')

    return read


def new_classes(names: Iterable[str], classes: Sequence[str]) -> list[str]:
    """The `names` that are none of the classes. They are sorted, so every run has one order."""
    find_class = class_finder(classes)
    unknown_names = (name for name in set(names) - OTHER_ANSWERS.keys() if find_class(name) is None)
    return list(unique_everseen(sorted(filter(None, unknown_names)), name_key))


def class_finder(classes: Sequence[str]) -> Callable[[str], int | None]:
    """Finds a class by its name, ignoring a final full stop unless two classes differ in it."""
    exact = {fold(name): index for index, name in enumerate(classes)}
    seen = {name_key(name): index for index, name in enumerate(classes)}
    return cache(lambda name: exact.get(fold(name), seen.get(name_key(name))))
