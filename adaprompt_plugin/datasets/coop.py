"""The test splits of the fine-grained data sets, as CoOp defines them (Zhou et al., IJCV 2022)."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..registry import DATASETS
from ..utils.errors import UserError, first_line
from ..utils.text_files import read_lines
from .base import WHOLE, Domain, DomainDataset

SOURCE = 'https://github.com/KaiyangZhou/CoOp/blob/main/DATASETS.md'


@DATASETS.register_module()
class CoOpSplit(DomainDataset):
    """The test split of a CoOp data set. It is not downloaded, as the files lack stable links.

    Args:
        split_file: A `split_zhou_*.json`, or FGVC-Aircraft's `images_variant_test.txt`.
        image_folder: The folder that the paths in the split file are relative to.
        data_root: The folder that both paths are relative to, or their common first folder.
    """

    def __init__(
        self, split_file: str, image_folder: str, data_root: str = 'data', **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        root = Path(data_root).expanduser().absolute()
        if not (root / split_file).exists() and root.name == Path(split_file).parts[0]:
            root = root.parent
        split = root / split_file
        if not split.is_file():
            raise UserError(f'{split} is missing. See {SOURCE} for it.')
        read = _read_aircraft if split.suffix.lower() == '.txt' else _read_json
        try:
            self.classes, samples = read(split)
            names, labels = zip(*samples, strict=True)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f'{split} is not a CoOp split file ({first_line(error)}). See {SOURCE} for it.'
            ) from error

        paths = [str(root / image_folder / name) for name in names]
        if missing := next((path for path in paths if not Path(path).is_file()), None):
            raise UserError(f'{missing} is missing. Set image_folder to where the images are.')
        self.domains = [Domain(WHOLE, paths, np.array(labels, dtype=np.int64))]


def _read_json(path: Path) -> tuple[list[str], list[tuple[str, int]]]:
    parts = json.loads(path.read_bytes())
    name_of = {int(label): name for part in parts.values() for _, label, name in part}
    classes = [name_of[label] for label in range(len(name_of))]
    return classes, [(image, int(label)) for image, label, _ in parts['test']]


def _read_aircraft(path: Path) -> tuple[list[str], list[tuple[str, int]]]:
    classes = read_lines(path.with_name('variants.txt'))
    rows = [line.split(maxsplit=1) for line in read_lines(path)]
    return classes, [(f'{image}.jpg', classes.index(name)) for image, name in rows]
