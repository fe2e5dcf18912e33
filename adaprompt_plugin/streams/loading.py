"""Building the loader for a method, with the preprocessing, views and inputs that it needs."""

import typing
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from ..datasets.base import WHOLE, Domain, classes_of
from ..datasets.samples import Samples, extra_steps
from ..images.catalog import Catalog
from ..images.sources import Source
from ..utils.errors import UserError
from ..utils.files import digest, features_dir
from ..utils.log import warn
from .cache import FeatureCache
from .gpu_decoding import GpuDecoder
from .loader import Batch, BatchLoader
from .plan import Stream, plan_streams
from .protocol import Protocol
from .reader import BatchReader, is_jpeg
from .sampler import StreamSampler, generator, is_stock_order, sampled_order

STOCK_COLLATES = ('default_collate', 'pseudo_collate')
WORKER_OPTIONS = ('num_workers', 'timeout', 'prefetch_factor', 'multiprocessing_context')


class Consumer(typing.Protocol):
    """What a loader needs to know of the method that it feeds."""

    backbone: Any
    views: int
    augmix: bool
    tunes_image_tower: bool
    reset_keeps_parameters: bool

    def prepare(self, inputs: Tensor) -> Tensor: ...

    def obstacle_to_caching(self) -> str | None: ...


def load_images(
    model: Consumer,
    images: Sequence[Source],
    order: np.ndarray,
    batch_size: int,
    seed: int,
    catalog: Catalog,
) -> BatchLoader:
    """Load a user's images in `order`. The feature cache is used if `catalog` is cached."""
    samples = Samples([Domain(WHOLE, images, np.full(len(images), -1), upright=True)])
    rows, size = np.c_[np.zeros_like(order), order], _images_in(batch_size, model)
    batches, cache = [rows[start : start + size] for start in range(0, len(rows), size)], None
    backbone = model.backbone
    decoder = GpuDecoder(backbone.fit, backbone.device) if backbone.gpu_decode else None
    if catalog.cached and not model.obstacle_to_caching():
        _choose_tower(model, samples, rows, seed, catalog)
        cache = _cache_for(model, decoder)
    reading = dict(cache=cache, catalog=catalog, gpu_decode=backbone.gpu_decode)
    return replace(_batch_loader(model, samples, batches, seed, **reading), decoder=decoder)


def shuffled_rows(images: int, seed: int) -> np.ndarray:
    """The order in which a test run would visit a data set of this many images."""
    return generator(seed, WHOLE).permutation(np.arange(images))


def _choose_tower(
    model: Consumer, samples: Samples, rows: np.ndarray, seed: int, catalog: Catalog
) -> None:
    """Under `--fast`, choose the tower now, since the cache key and the record depend on it."""
    if model.backbone.awaits_fast_tower:
        reader = _reader(model, samples, seed, catalog=catalog)
        size = model.backbone.fast_sample_size
        firsts = (reader[rows[start : start + size]] for start in range(0, len(rows), size))
        if batch := next((batch for batch in firsts if 'inputs' in batch), None):
            model.prepare(batch['inputs'].flatten(0, -4)[:: model.views])


def _cache_for(model: Consumer, decoder: GpuDecoder | None = None) -> FeatureCache:
    key = model.backbone.feature_key()
    key = digest([key, decoder.key]) if decoder else key
    return FeatureCache(features_dir(), key, model.backbone.dim)


def _obstacle_to_caching(model: Consumer, dataset: Any, collate: Any) -> str | None:
    if extra_steps(dataset):
        return "the data set's pipeline changes the images"
    return 'collate_fn may change the images' if collate else model.obstacle_to_caching()


def _images_in(batch_size: int, model: Consumer) -> int:
    """The images per batch. Views count towards the batch size."""
    return max(1, batch_size // model.views)


def _reader(model: Consumer, samples: Samples, seed: int, **reading: Any) -> BatchReader:
    backbone = model.backbone
    reading['needed_side'] = int(np.max(backbone.preprocess_cfg['size'])) if backbone.fast else None
    return BatchReader(samples, backbone.fit, model.views, model.augmix, seed, **reading)


def _batch_loader(
    model: Consumer, samples: Samples, batches: Sequence[np.ndarray], seed: int, **reading: Any
) -> BatchLoader:
    reader = _reader(model, samples, seed, **reading)
    prepared = 'pixels' if model.tunes_image_tower else 'features'
    return BatchLoader(reader, batches, model.prepare, prepared, model.backbone.device)


class StreamLoader:
    """The test data loader. It follows `source`'s sampler and collate function, and `protocol`.

    `streams` lists all streams of the run. Iterating yields the remaining batches of `playing`.
    """

    def __init__(
        self,
        source: DataLoader,
        model: Consumer,
        protocol: Protocol,
        seed: int,
        given: Sequence[str],
    ) -> None:
        """`given` lists the loader keys that the config set. The others get our own defaults."""
        self.model: Any = model
        self.protocol, self.seed = protocol, seed
        self.dataset, self.sampler = source.dataset, source.sampler
        self.batch_size = protocol.batch_size or source.batch_size or 1
        self.samples = Samples(protocol.domains(self.dataset), self.dataset)
        if protocol.gradual and not is_stock_order(self.sampler):
            warn(f'{type(self.sampler).__name__} is not used: it cannot order other severities.')
            self.sampler = StreamSampler(self.dataset, getattr(self.sampler, 'shuffle', False))
        order, self.order_name = sampled_order(self.sampler, self.samples.domains, seed)
        classes = protocol.known(classes_of(self.dataset))
        self.segments = protocol.segments(self.samples.domains, classes, seed, order)
        collate = getattr(source.collate_fn, 'func', source.collate_fn)
        stock = getattr(collate, '__name__', None) in STOCK_COLLATES
        self.collate = None if stock else source.collate_fn
        keys = {*WORKER_OPTIONS, 'pin_memory', 'worker_init_fn'}.intersection(given)
        self.options = {key: getattr(source, key) for key in keys}
        self.store_features: bool | None = None
        self.seconds: Any = Counter()
        self.plan()

    def plan(self) -> None:
        """Plan the streams afresh, with no batch done."""
        self.streams = self.playing = plan_streams(
            self.segments,
            _images_in(self.batch_size, self.model),
            self.protocol.separates_domains,
            reset_is_complete=not self.model.reset_keeps_parameters,
        )

    def __len__(self) -> int:
        return sum(len(stream.edges) - 1 - stream.position for stream in self.playing)

    def __iter__(self) -> Generator[Batch, None, None]:
        left = [batch for stream in self.playing for batch in stream.batches()[stream.position :]]
        cache = _cache_for(self.model) if self.uses_cache() else None
        reading = dict(collate=self.collate, cache=cache, catalog=self.catalog)
        loader = _batch_loader(self.model, self.samples, left, self.seed, **reading)
        loader.options, loader.seconds = self.options, self.seconds
        return loader.__iter__()

    @cached_property
    def catalog(self) -> Catalog:
        """The catalog of the run's files. JPEGs always have 8 bits, so they need no survey."""
        catalog, domains = Catalog(cached=self.store_features is not False), self.samples.domains
        with_files = [n for n, d in enumerate(domains) if not isinstance(d.images, np.ndarray)]
        rows = np.concatenate([stream.samples[:, :2] for stream in self.streams])
        images = (domains[n].images[row] for n, row in rows[np.isin(rows[:, 0], with_files)])
        catalog.survey([image for image in images if not is_jpeg(image)])
        return catalog

    def choose_tower(self) -> None:
        """Choose the fast tower on the run's first batch, so that all ranks and resumes agree."""
        for stream in self.streams[:1]:
            _choose_tower(self.model, self.samples, stream.batches()[0], self.seed, self.catalog)

    def undecoded(self, rows: np.ndarray) -> Batch:
        """A batch without pixels, for scoring predictions that another rank or run has made."""
        batch = Batch(samples=rows, data_samples=self.samples.packed(rows))
        fit = self.model.backbone.fit
        batch.reader = BatchReader(self.samples, fit, seed=self.seed, catalog=self.catalog)
        return batch

    def uses_cache(self) -> bool:
        obstacle = _obstacle_to_caching(self.model, self.dataset, self.collate)
        if obstacle and self.store_features:
            raise UserError(f'The feature cache cannot be used: {obstacle}. Unset store_features.')
        return not obstacle and self.store_features is not False

    @property
    def stream(self) -> Stream:
        """The stream that the next batch belongs to."""
        return next(stream for stream in self.playing if not stream.finished)
