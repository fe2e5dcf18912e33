"""What a data set says about each image, and the steps of its pipeline."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mmpretrain.structures import DataSample
from PIL import Image

from ..images.decoding import read_image
from ..images.sources import as_rgb_source
from ..utils.errors import UserError, first_line
from ..utils.notices import warn_once
from .base import Domain, DomainDataset, offsets

Sample = dict[str, Any]
Step = Callable[[Sample], Sample]
OWN_STEPS = ('LoadImageFromFile', 'PackInputs')  # The reader does the work of these itself.


class Samples:
    """The images of `domains`, by (domain, row). `dataset` is where they come from, if any."""

    def __init__(self, domains: Sequence[Domain], dataset: Any = None) -> None:
        self.domains, self.dataset, self.starts = domains, dataset, offsets(domains).tolist()

    def info(self, index: int, row: int) -> Sample:
        """The sample without its pixels. A negative label means that the image has none."""
        domain, number = self.domains[index], self.starts[index] + row
        sample = {}
        if self.dataset is not None and not isinstance(self.dataset, DomainDataset):
            given = self.dataset.get_data_info(number).items()
            sample = {key: value for key, value in given if key not in ('img', 'gt_label')}
        if isinstance(image := domain.images[row], str | os.PathLike):
            sample['img_path'] = os.fspath(image)
        if (label := int(domain.labels[row])) >= 0:
            sample['gt_label'] = label
        return dict(sample, domain=domain.name, sample_idx=number)

    def packed(self, rows: np.ndarray) -> list[DataSample]:
        return [pack(self.info(index, row)) for index, row in rows[:, :2].tolist()]

    def steps(self, index: int, row: int) -> list[Step]:
        """The pipeline steps of the image's own data set, inside any wrappers."""
        dataset, number = self.dataset, self.starts[index] + row
        while not hasattr(dataset, 'pipeline') and hasattr(dataset, '_get_ori_dataset_idx'):
            location = dataset._get_ori_dataset_idx(number)
            part, number = location if isinstance(location, tuple) else (0, location)
            dataset = _parts(dataset)[part]
        return extra_steps(dataset)

    def partition(self, index: int) -> str:
        """The partition of the feature cache that holds this domain's images."""
        if self.dataset is None:
            return 'files'
        kind, severity = type(self.dataset).__name__, getattr(self.dataset, 'severity', '')
        return f'{kind}/{severity}/{self.domains[index].name}'


def _parts(dataset: Any) -> list[Any]:
    return getattr(dataset, 'datasets', [dataset.dataset] if hasattr(dataset, 'dataset') else [])


def extra_steps(dataset: Any) -> list[Step]:
    """The transforms that come between loading and the backbone's own, in all its parts."""
    if not hasattr(dataset, 'pipeline'):
        return [step for part in _parts(dataset) for step in extra_steps(part)]
    steps = getattr(dataset.pipeline, 'transforms', [])
    if any(type(step).__name__ == 'Normalize' for step in steps):
        raise UserError(
            'Take Normalize out of the pipeline: the backbone normalises with its own mean and '
            'std. For others, set them in data_preprocessor.'
        )
    if any(getattr(step, 'color_type', 'color') != 'color' for step in steps):
        warn_once('color_type', 'color_type has no effect: an image is loaded as RGB.')
    return [step for step in steps if type(step).__name__ not in OWN_STEPS]


def run_steps(steps: Sequence[Step], sample: Sample, image: Image.Image) -> Image.Image:
    """The steps get the whole sample, with `img` as an RGB array. What they add stays in it."""
    if not steps:
        return image
    label, result = sample.get('gt_label'), dict(sample, img=np.array(image))
    names = ', '.join(type(step).__name__ for step in steps)
    for step in steps:
        try:
            output = step(result)
        except Exception as error:  # Each transform has errors of its own.
            raise UserError(
                f'The pipeline ({names}) fails with {type(error).__name__}: {first_line(error)}. '
                'Its first step gets `img` as an RGB array, and the backbone normalises.'
            ) from error
        if not isinstance(output, dict) or output.get('gt_label', label) != label:
            raise UserError(f'{type(step).__name__} may neither drop nor relabel an image.')
        result = output
    try:
        image = read_image(as_rgb_source(result.pop('img', None), 'rgb'))
    except UserError as error:
        raise UserError(f'The pipeline ({names}) must leave `img` an image. {error}') from error
    sample.update(result)
    return image


def pack(sample: Sample) -> DataSample:
    packed = DataSample()
    for key, value in sample.items():
        if key == 'gt_label':
            packed.set_gt_label(value)
        else:
            packed.set_field(value, key, field_type='metainfo')
    return packed
