"""One batch of images from disk to uint8 tensors. This is what runs in the loader's workers."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import UserError
from .base import Domain
from .images import read_image
from .store import FeatureStore, image_key
from .views import random_views

OWN_STEPS = ('LoadImageFromFile', 'PackInputs')  # The reader does the work of these itself.
MAX_ASPECT = 200  # Resizing a thinner strip to the model's height could fill the memory.


def extra_steps(dataset: Any) -> list[Callable[[dict[str, Any]], dict[str, Any]]]:
    """The transforms of a data set's pipeline that come between loading and the backbone's."""
    steps = getattr(getattr(dataset, 'pipeline', None), 'transforms', [])
    return [step for step in steps if type(step).__name__ not in OWN_STEPS]


@dataclass
class BatchReader:
    """`reader[samples]` reads the rows of an array that starts with columns (domain, row).

    The result has `inputs`, the pixels of the images at the positions `decoded`, and `stored`,
    the features of those at the positions `found`. `errors` tells of the rest, by position.
    """

    domains: Sequence[Domain]
    fit: Callable[[Image.Image], Image.Image]
    views: int = 1
    augmix: bool = False
    seed: int = 0
    steps: Sequence[Callable[[dict[str, Any]], dict[str, Any]]] = ()
    store: FeatureStore | None = None
    shelf: str = ''

    def __getitem__(self, samples: np.ndarray) -> dict[str, Any]:
        pixels, stored, places, errors = {}, {}, {}, {}
        if self.store:
            self.store.keep_indexes({self._shelf(self.domains[d]) for d in samples[:, 0]})
        for position, (index, row) in enumerate(samples[:, :2].tolist()):
            domain = self.domains[index]
            place = self._place(domain, row)
            if self.store and place and (feature := self.store.get(*place)) is not None:
                stored[position] = feature
                continue
            try:
                pixels[position] = self._pixels(domain, row)
                places[position] = place
            except UserError as error:
                errors[position] = str(error)
        return dict(
            decoded=list(pixels),
            inputs=torch.from_numpy(np.stack(list(pixels.values()))) if pixels else None,
            places=places,
            found=list(stored),
            stored=torch.from_numpy(np.stack(list(stored.values()))) if stored else None,
            errors=errors,
        )

    def _shelf(self, domain: Domain) -> str:
        return f'{self.shelf}/{domain.name}'

    def _place(self, domain: Domain, row: int) -> tuple[str, bytes] | None:
        if self.store:
            with suppress(OSError):  # Reading the image will report it.
                return self._shelf(domain), image_key(domain.images[row], domain.upright)
        return None

    def _pixels(self, domain: Domain, row: int) -> np.ndarray:
        """(height, width, 3), or (views, height, width, 3) with the plain view first."""
        image = read_image(domain.images[row], domain.upright)
        if max(image.size) > MAX_ASPECT * min(image.size):
            source = domain.images[row]
            name = source if isinstance(source, str | PathLike) else f'image {row} of {domain.name}'
            raise UserError(
                f'Cannot read {name}: its sides {image.size} are past the limit of '
                f'{MAX_ASPECT} to 1.'
            )
        if self.views == 1 and not self.steps:
            return np.asarray(self.fit(image))
        with _seeded(zlib.crc32(f'{self.seed} {domain.name} {row}'.encode())):
            for step in self.steps:
                image = read_image(step(dict(img=np.array(image)))['img'])
            plain = np.asarray(self.fit(image))
            if self.views == 1:
                return plain
            size = plain.shape[0], plain.shape[1]
            return np.stack([plain, *random_views(image, size, self.views - 1, self.augmix)])


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Make an image's draws its own: the same in any batch, worker, rank or resumed run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
