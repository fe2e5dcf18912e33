"""A data set is a list of domains, and a domain is images with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mmengine.dataset import Compose
from mmpretrain.datasets import PackInputs

from ..images.decoding import read_image
from ..images.finding import refuse_system_files
from ..utils.errors import UserError

WHOLE = 'all'  # The name of the domain in a data set that has only one.
UNKNOWN = -1  # The label of an image that belongs to none of the model's classes.


@dataclass(frozen=True)
class Domain:
    name: str
    images: Any  # A sequence of paths or RGB arrays.
    labels: np.ndarray
    upright: bool = False  # Whether to apply EXIF rotation, which the benchmarks' own code omits.

    def __len__(self) -> int:
        return len(self.labels)


class DomainDataset:
    """The base of our data sets. A subclass sets `classes` and `domains`.

    Args:
        pipeline: Optional transforms of the RGB array `img`. Loading and the backbone's own
            preprocessing need no entry here.
    """

    classes: Sequence[str]
    domains: list[Domain]
    #: Whether the files look like the published ones, so that published figures apply.
    published = False

    def __init__(self, pipeline: Sequence[Any] = ()) -> None:
        self.pipeline = Compose(pipeline)

    @property
    def metainfo(self) -> dict[str, Any]:
        return dict(classes=tuple(self.classes))

    def __len__(self) -> int:
        return sum(map(len, self.domains))

    def get_data_info(self, index: int) -> dict[str, Any]:
        domain, row = self._locate(index)
        image = domain.images[row]
        source = dict(img_path=image) if isinstance(image, str) else dict(img=np.array(image))
        return dict(source, gt_label=int(domain.labels[row]), domain=domain.name, sample_idx=index)

    def _locate(self, index: int) -> tuple[Domain, int]:
        index, starts = range(len(self))[index], offsets(self.domains)
        number = starts.searchsorted(index, side='right') - 1
        return self.domains[number], int(index - starts[number])

    # What mmpretrain's tools and wrappers ask of a data set. Our own loader goes by `domains`.

    def __getitem__(self, index: int) -> Any:
        domain, row = self._locate(index)
        image = np.array(read_image(domain.images[row], domain.upright))
        sample = self.pipeline(dict(self.get_data_info(index), img=image))
        return sample if 'data_samples' in sample else sample | PackInputs()(sample)

    @property
    def CLASSES(self) -> tuple[str, ...]:
        return tuple(self.classes)

    def full_init(self) -> None:
        """Do nothing, since the data set is fully loaded when it is built."""

    def get_subset_(self, indices: Sequence[int]) -> None:
        locations = [self._locate(index) for index in indices]
        images, labels = zip(*((d.images[row], d.labels[row]) for d, row in locations), strict=True)
        self.domains = [
            replace(self.domains[0], name=WHOLE, images=images, labels=np.array(labels))
        ]


def offsets(domains: Sequence[Domain]) -> np.ndarray:
    """The data set's index of each domain's first image, and then its length."""
    return np.cumsum([0, *map(len, domains)])


def domains_of(dataset: Any) -> list[Domain]:
    """The domains of one of our data sets, or of a concatenation. Any other is one domain."""
    if isinstance(dataset, DomainDataset):
        return dataset.domains
    parts = getattr(dataset, 'datasets', ())
    if parts and all(isinstance(part, DomainDataset) for part in parts):
        return [replace(d, name=f'{n}.{d.name}') for n, p in enumerate(parts, 1) for d in p.domains]
    name = type(dataset).__name__
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    if not infos or not all(np.ndim(info.get('gt_label', [])) == 0 for info in infos):
        raise UserError(f'{name} needs images with one label each. Without labels, use predict.')
    images = [info['img'] if 'img' in info else info['img_path'] for info in infos]
    refuse_system_files(images)
    labels = np.array([int(info['gt_label']) for info in infos])
    return [Domain(WHOLE, images, labels, upright=True)]


def classes_of(dataset: Any) -> list[str]:
    if not (classes := dataset.metainfo.get('classes')):
        raise UserError(f'{type(dataset).__name__} has no class names. Set its `classes`.')
    names = [str(name).removeprefix('\ufeff') for name in classes]  # mmpretrain keeps the mark.
    folders = list(getattr(dataset, 'folder_to_idx', None) or ())
    for hidden in (folder for folder in folders if folder.startswith('.')):
        raise UserError(f'mmpretrain takes the hidden folder {hidden} for a class. Move it away.')
    for name, folder in zip(names, folders, strict=False):
        if name != folder and name in folders:
            raise UserError(
                f'The folder {folder!r} would get the class {name!r}. '
                'List `classes` in the sorted order of the folders, or leave it out.'
            )
    return names
