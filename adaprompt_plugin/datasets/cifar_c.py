"""CIFAR-10-C and CIFAR-100-C: one array for each corruption, its five severities in a row."""

from pathlib import Path

import numpy as np
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES, CIFAR100_CATEGORIES

from ..registry import DATASETS
from ..utils.errors import UserError
from ..utils.files import file_digest
from .base import Domain
from .corruptions import SEVERITIES, CorruptionDataset
from .download import Archive, Layout


class ArrayCorruptions(CorruptionDataset):
    """`labels.npy` and one `<corruption>.npy` each, memory-mapped."""

    def read(self, folder: Path) -> None:
        self.folder = folder
        labels = self._load('labels')
        if labels.ndim != 1 or labels.dtype.kind not in 'iu' or not labels.size:
            raise UserError(f'{folder}/labels.npy is not a list of whole numbers. Fetch it again.')
        if labels.min() < 0 or labels.max() >= len(self.classes):
            raise UserError(
                f'{folder}/labels.npy has labels outside the {len(self.classes)} classes of '
                f'{type(self).__name__}. Check --data-root.'
            )
        self.labels = np.array(labels, dtype=np.int64)

    def domain(self, corruption: str, severity: int) -> Domain:
        images = self._load(corruption)
        path = self.folder / f'{corruption}.npy'
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3:
            raise UserError(
                f'{path} holds {images.dtype} {images.shape}. It must be uint8 (N, H, W, 3).'
            )
        if len(images) != len(self.labels):
            raise UserError(
                f'{path} has {len(images):,} images, but labels.npy has {len(self.labels):,} '
                'labels. Fetch both again.'
            )
        rows, rest = divmod(len(images), len(SEVERITIES))
        if rest:
            raise UserError(f'{path} must hold five severities of equal size. Fetch it again.')
        own = slice((severity - 1) * rows, severity * rows)
        return Domain(corruption, np.asarray(images[own]), self.labels[own])

    def _load(self, name: str) -> np.ndarray:
        path = self.folder / f'{name}.npy'
        if not path.is_file():
            there = sorted(p.stem for p in self.folder.glob('*.npy') if p.stem != 'labels')
            raise UserError(
                f'{path} is missing. Add it, or keep to what is there: '
                f'--corruptions {" ".join(there)}'
            )
        try:
            return np.load(path, mmap_mode='r')
        except (ValueError, EOFError) as error:
            raise UserError(f'{path} is truncated or damaged. Fetch it again.') from error


@DATASETS.register_module()
class CIFAR10C(ArrayCorruptions):
    classes = CIFAR10_CATEGORIES
    folder_name = 'CIFAR-10-C'
    archive = Archive(
        'https://zenodo.org/records/2535967/files/CIFAR-10-C.tar',
        2_918_471_680,
        'md5:56bf5dcef84df0e2308c6dcbcbbd8499',
    )
    labels_md5 = 'c439b113295ed5254878798ffe28fd54'

    def open(self, data_root: str, download: bool | str) -> None:
        layout = Layout((self.folder_name,), lambda folder: (folder / 'labels.npy').exists())
        folder = layout.obtain(data_root, self.archive, download)
        # The two sets' files have the same names and shapes.
        if folder.name.upper() in {'CIFAR-10-C', 'CIFAR-100-C'} - {self.folder_name}:
            raise UserError(f'{folder} is not {self.folder_name}. Check --data-root.')
        self.read(folder)
        self.published = file_digest(folder / 'labels.npy', 'md5') == self.labels_md5


@DATASETS.register_module()
class CIFAR100C(CIFAR10C):
    classes = CIFAR100_CATEGORIES
    folder_name = 'CIFAR-100-C'
    archive = Archive(
        'https://zenodo.org/records/3555552/files/CIFAR-100-C.tar',
        2_918_473_216,
        'md5:11f0ed0f1191edbf9fa23466ae6021d3',
    )
    labels_md5 = 'bb4026e9ce52996b95f439544568cdb2'
