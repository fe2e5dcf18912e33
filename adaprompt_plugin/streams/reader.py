"""One batch of images from disk to uint8 tensors. This is what runs in the loader's workers."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..datasets.samples import Samples, pack, run_steps
from ..images.catalog import Catalog
from ..images.decoding import pillow_settings, read_image
from ..images.sources import Source
from ..utils.errors import UserError
from .augmentation import random_views
from .cache import Address, FeatureCache, image_key
from .gpu_decoding import Encoded, EncodedBatch, for_gpu
from .jpegs import MOST_BYTES

MAX_ASPECT = 200  # Resizing a thinner strip to the model's height could fill the memory.
THREADS = 8  # The most images that are decoded at once.

# A data sample, its cache address, and its cached feature, its pixels or its file for the GPU.
Item = tuple[Any, Address | None, np.ndarray | Encoded]


class Unreadable(UserError):
    """One image cannot be read. The rest of its batch may still be usable."""

    row: int  # The image's position in its domain.


@dataclass
class BatchReader:
    """`reader[rows]` reads an array whose first columns are (domain, row).

    The result has `data_samples` for the readable images and `errors` for the rest. `cached` maps
    positions to the features found in the cache, and `inputs` has the pixels of the other images.
    With `gpu_decode`, most JPEGs are in `encoded` instead, and `is_encoded` says which those are.
    """

    samples: Samples
    fit: Callable[[Image.Image], Image.Image]
    views: int = 1
    augmix: bool = False
    seed: int = 0
    collate: Callable[[list[dict[str, Any]]], Any] | None = None
    cache: FeatureCache | None = None
    needed_side: int | None = None  # Under `--fast`: JPEGs are decoded smaller, several at once.
    catalog: Catalog = field(default_factory=Catalog)
    gpu_decode: bool = False

    def __getitem__(self, rows: np.ndarray) -> dict[str, Any]:
        readable, pixels, addresses, errors = [], [], [], []
        samples: list[Any] = []
        cached, encoded, is_encoded = {}, [], []
        for position, item in enumerate(self._read_all(rows[:, :2].tolist())):
            if isinstance(item, UserError):
                errors.append(item)
                continue
            sample, address, values = item
            if isinstance(values, Encoded):
                encoded.append(values)
            elif values.ndim == 1:
                cached[len(samples)] = values
            else:
                pixels.append(values)
            if len(samples) not in cached:
                addresses.append(address)
                is_encoded.append(isinstance(values, Encoded))
            readable.append(position)
            samples.append(sample)
        batch = dict(data_samples=samples, samples=rows[readable], cached=cached, errors=errors)
        # A worker's catalog is a copy, so the main process saves what it has learnt.
        batch['examined'], self.catalog.unsaved = self.catalog.unsaved, []
        if addresses:
            batch['addresses'] = addresses
        if pixels:
            batch['inputs'] = torch.from_numpy(np.stack(pixels)).movedim(-1, -3)
        if encoded:
            batch.update(encoded=EncodedBatch.of(encoded), is_encoded=is_encoded)
        return self._collated(batch, self.collate) if self.collate and pixels else batch

    def _read_all(self, rows: list[list[int]]) -> Iterable[Item | UserError]:
        threads = min(THREADS, torch.get_num_threads()) if self.needed_side else 1
        if threads == 1 or not all(self._is_independent(*row) for row in rows):
            return map(self._read, rows)
        # The settings are global, so we apply them once here and not in each thread.
        with pillow_settings(), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(self._read, rows))

    def _is_independent(self, index: int, row: int) -> bool:
        """Whether a thread can read this image without sharing a generator or an open file."""
        is_open = isinstance(self.samples.domains[index].images[row], Image.Image)
        return self.views == 1 and not self.samples.steps(index, row) and not is_open

    def _read(self, row: list[int]) -> Item | UserError:
        sample, address = self.samples.info(*row), self._address(*row)
        try:
            feature = self.cache.get(*address) if self.cache and address else None
            values = self._pixels(sample, *row) if feature is None else feature
            return pack(sample), address, values
        except UserError as error:  # If a worker raised it, torch would add a traceback.
            if isinstance(error, Unreadable):
                error.row = row[1]
            return error

    def _address(self, index: int, row: int) -> Address | None:
        domain = self.samples.domains[index]
        # In-memory images are not cached: they seldom recur, and would only fill the disk.
        cacheable = self.samples.dataset is not None or isinstance(domain.images[row], str)
        if not (self.cache and cacheable) or not (
            fingerprint := self.catalog.fingerprint(domain.images[row])
        ):
            return None
        key = image_key(fingerprint, domain.upright, self.catalog.scaling(domain.images[row]))
        return self.samples.partition(index), key

    def _pixels(self, sample: dict[str, Any], index: int, row: int) -> np.ndarray | Encoded:
        """(height, width, 3), or (views, height, width, 3) with the plain view first."""
        domain, steps = self.samples.domains[index], self.samples.steps(index, row)
        only_resized = self.views == 1 and not steps
        try:
            needed_side = self.needed_side if only_resized else None
            image = self._image(domain.images[row], domain.upright, needed_side, only_resized)
        except UserError as error:
            raise Unreadable(str(error)) from error
        if isinstance(image, Encoded):
            sample.update(ori_shape=image.geometry.size[::-1], img_shape=image.geometry.size[::-1])
            return image
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise Unreadable(
                f'Cannot read {sample.get("img_path", f"image {row} of {domain.name}")}: its sides '
                f'{image.size} are past the limit of {MAX_ASPECT} to 1.'
            )
        sample.update(ori_shape=image.size[::-1], img_shape=image.size[::-1])
        if only_resized:
            return np.asarray(self.fit(image))
        with _seeded(zlib.crc32(f'{self.seed} {domain.name} {row}'.encode())):
            image = run_steps(steps, sample, image)
            plain = np.asarray(self.fit(image))
            if self.views == 1:
                return plain
            size = plain.shape[0], plain.shape[1]
            return np.stack([plain, *random_views(image, size, self.views - 1, self.augmix)])

    def _image(
        self, source: Source, upright: bool, needed_side: int | None, only_resized: bool
    ) -> Image.Image | Encoded:
        may_suit = self.gpu_decode and upright and only_resized and is_jpeg(source)
        if may_suit and (data := self.catalog.read_bytes(str(source), MOST_BYTES)):
            # The file may have come from far away, so we read it again only to name it in an error.
            with suppress(UserError):
                return for_gpu(data, self.fit) or read_image(
                    data, upright, needed_side, self.catalog.ranges
                )
        return self.catalog.read(source, upright, needed_side)

    @staticmethod
    def _collated(batch: dict[str, Any], collate: Callable[..., Any]) -> dict[str, Any]:
        pairs = list(zip(batch['inputs'], batch['data_samples'], strict=True))
        own = collate([dict(inputs=image, data_samples=sample) for image, sample in pairs])
        given = own.get('data_samples', batch['data_samples']) if isinstance(own, Mapping) else []
        same = [s.sample_idx for s in given] == [s.sample_idx for _, s in pairs]
        if not same or len(own.get('inputs', ())) != len(pairs):
            problem = "collate_fn must give a dict with every image's `inputs`, in the same order."
            return dict(batch, errors=[UserError(problem)])
        return {**batch, **own, 'inputs': torch.stack(list(own['inputs']))}


def is_jpeg(image: Source) -> bool:
    return isinstance(image, str) and image.lower().endswith(('.jpg', '.jpeg'))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, so that an image's random draws are the same in every run."""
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
