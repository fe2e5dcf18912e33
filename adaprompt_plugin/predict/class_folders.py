"""The true class of each image, from the folder that it lies in."""

from collections.abc import Sequence

import numpy as np

from ..errors import UserError, abridge, unknown
from .classes import check_names
from .inputs import Inputs
from .true_labels import UNLABELLED, Labels, class_finder


def classes_from_folders(inputs: Inputs) -> list[str]:
    names = sorted({folder for folder in inputs.folders if folder})
    check_names(names, 'Put the images into one folder for each class')
    return names


def labels_from_folders(inputs: Inputs, classes: Sequence[str]) -> Labels:
    find_class = class_finder(classes)
    folders = {folder for folder in inputs.folders if folder}
    for folder in sorted(folders):
        if find_class(folder) is None:
            advice = unknown('class', folder, classes)
            raise UserError(f'The folder {folder!r} has no class. {advice}')
    present = set(map(find_class, folders | inputs.subfolders))
    if absent := [repr(name) for name in classes if find_class(name) not in present]:
        raise UserError(
            f'There is no folder for the class {abridge(absent)}. '
            'Correct the name, or make an empty folder if it has no images.'
        )
    return Labels(np.array([find_class(f) if f else UNLABELLED for f in inputs.folders]))
