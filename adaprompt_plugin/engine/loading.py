"""The loader that a method needs: its backbone's preprocessing, its views, features or pixels."""

from collections import Counter
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mmengine.model import BaseDataPreprocessor
from torch.utils.data import DataLoader

from ..backbones.fast import CHECKED_IMAGES
from ..datasets.base import WHOLE, Domain, classes_of
from ..datasets.images import Source
from ..datasets.samples import Samples, extra_steps
from ..errors import UserError
from ..files import store_root
from ..log import warn
from ..methods import Method
from ..streams.catalog import Catalog
from ..streams.loader import Batch, BatchLoader
from ..streams.plan import Stream, plan_streams
from ..streams.protocol import Protocol
from ..streams.reader import BatchReader
from ..streams.sampler import StreamSampler, is_stock_order, sampled_order
from ..streams.store import FeatureStore

STOCK_COLLATES = ('default_collate', 'pseudo_collate')
WORKER_OPTIONS = ('num_workers', 'timeout', 'prefetch_factor', 'multiprocessing_context')


def load_images(
    model: Method,
    images: Sequence[Source],
    batch_size: int,
    seed: int,
    catalog: Catalog,
    shuffle: bool = False,
    stored: bool = False,
) -> BatchLoader:
    """A user's own images, in the batches of a test. `sample_idx` is each one's place.

    `catalog` has surveyed them. With `stored`, the features of files are kept and
    looked up, if the method allows that.
    """
    domains = [Domain(WHOLE, images, np.full(len(images), -1), upright=True)]
    order, size = StreamSampler(None, shuffle, seed).order(domains), _images_in(batch_size, model)
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    samples, store = Samples(domains), None
    if stored and not _obstacle_to_storing(model):
        _choose_tower(model, samples, order, seed, catalog)
        store = _store_for(model)
    return _batch_loader(model, samples, batches, seed, store=store, catalog=catalog)


def _choose_tower(
    model: Method, samples: Samples, rows: np.ndarray, seed: int, catalog: Catalog
) -> None:
    """Under `--fast` the first images decide on the tower, which the store and the record name."""
    if model.backbone.awaits_fast_tower:
        reader = _reader(model, samples, seed, catalog=catalog)
        firsts = (reader[rows[i : i + CHECKED_IMAGES]] for i in range(0, len(rows), CHECKED_IMAGES))
        if batch := next((batch for batch in firsts if 'inputs' in batch), None):
            model.prepare(batch['inputs'].flatten(0, -4)[:: model.views])


def _store_for(model: Method) -> FeatureStore:
    return FeatureStore(store_root(), model.backbone.feature_key(), model.backbone.dim)


def _obstacle_to_storing(model: Method, dataset: Any = None, collate: Any = None) -> str | None:
    name = type(model).__name__
    obstacles = {
        f'{name} tunes the image tower': model.tunes_image_tower,
        f'{name} draws new views for every seed': model.views > 1,
        "the data set's pipeline changes the images": extra_steps(dataset),
        'collate_fn may change the images': collate,
        'data_preprocessor may change the images': (
            type(model.data_preprocessor) is not BaseDataPreprocessor
        ),
        f'{name} has its own prepare': (
            getattr(model.prepare, '__func__', None) is not Method.prepare
        ),
        'a hook watches the image tower': model.backbone.watched,
    }
    first = next((reason for reason, applies in obstacles.items() if applies), None)
    return first or model.backbone.obstacle_to_storing()


def _is_jpeg(image: Source) -> bool:
    return isinstance(image, str) and image.lower().endswith(('.jpg', '.jpeg'))


def _images_in(batch_size: int, model: Method) -> int:
    """Views count towards the batch size. Methods that use them treat each image alone."""
    return max(1, batch_size // model.views)


def _reader(model: Method, samples: Samples, seed: int, **reading: Any) -> BatchReader:
    backbone = model.backbone
    reading['needed_side'] = int(np.max(backbone.preprocess_cfg['size'])) if backbone.fast else None
    return BatchReader(samples, backbone.fit, model.views, model.augmix, seed, **reading)


def _batch_loader(
    model: Method, samples: Samples, batches: Sequence[np.ndarray], seed: int, **reading: Any
) -> BatchLoader:
    reader = _reader(model, samples, seed, **reading)
    prepared = 'pixels' if model.tunes_image_tower else 'features'
    return BatchLoader(reader, batches, model.prepare, prepared, model.backbone.device)


class StreamLoader:
    """The test data loader: what `source` samples and collates, as `protocol` lays it out.

    `streams` are all of the run's. It yields what is left of those in `playing`.
    """

    def __init__(
        self, source: DataLoader, model: Method, protocol: Protocol, seed: int, given: Sequence[str]
    ) -> None:
        """`given` are the keys that the config set. For the others, we have better defaults."""
        self.model, self.protocol, self.seed = model, protocol, seed
        self.dataset, self.sampler = source.dataset, source.sampler
        self.batch_size = protocol.batch_size or source.batch_size or 1
        self.samples = Samples(protocol.domains(self.dataset), self.dataset)
        if protocol.gradual and not is_stock_order(self.sampler):
            warn(f'{type(self.sampler).__name__} is not used: it cannot order other severities.')
            self.sampler = StreamSampler(self.dataset, getattr(self.sampler, 'shuffle', False))
        order, self.order_name = sampled_order(self.sampler, self.samples.domains, seed)
        self.segments = protocol.segments(
            self.samples.domains, classes_of(self.dataset), seed, order
        )
        collate = getattr(source.collate_fn, 'func', source.collate_fn)
        stock = getattr(collate, '__name__', None) in STOCK_COLLATES
        self.collate = None if stock else source.collate_fn
        keys = {*WORKER_OPTIONS, 'pin_memory', 'worker_init_fn'}.intersection(given)
        self.options = {key: getattr(source, key) for key in keys}
        self.store_features: bool | None = None
        self.seconds: Any = Counter()
        self.plan()

    def plan(self) -> None:
        """Lay out streams on which nothing is done yet."""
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
        store = _store_for(self.model) if self.uses_store() else None
        reading = dict(collate=self.collate, store=store, catalog=self.catalog)
        loader = _batch_loader(self.model, self.samples, left, self.seed, **reading)
        loader.options, loader.seconds = self.options, self.seconds
        return loader.__iter__()

    @cached_property
    def catalog(self) -> Catalog:
        """It has surveyed the run's files. JPEGs have 8 bits, and can wait for their turn."""
        catalog, domains = Catalog(stored=self.store_features is not False), self.samples.domains
        with_files = [n for n, d in enumerate(domains) if not isinstance(d.images, np.ndarray)]
        rows = np.concatenate([stream.samples[:, :2] for stream in self.streams])
        images = (domains[n].images[row] for n, row in rows[np.isin(rows[:, 0], with_files)])
        catalog.survey([image for image in images if not _is_jpeg(image)])
        return catalog

    def choose_tower(self) -> None:
        """By the run's first batch, so that every rank and a resumed run choose alike."""
        for stream in self.streams[:1]:
            _choose_tower(self.model, self.samples, stream.batches()[0], self.seed, self.catalog)

    def undecoded(self, rows: np.ndarray) -> Batch:
        """A batch that was played elsewhere, for those who are to score it."""
        batch = Batch(samples=rows, data_samples=self.samples.packed(rows))
        fit = self.model.backbone.fit
        batch.reader = BatchReader(self.samples, fit, seed=self.seed, catalog=self.catalog)
        return batch

    def uses_store(self) -> bool:
        obstacle = _obstacle_to_storing(self.model, self.dataset, self.collate)
        if obstacle and self.store_features:
            raise UserError(f'Stored features cannot be used: {obstacle}. Unset store_features.')
        return not obstacle and self.store_features is not False

    @property
    def stream(self) -> Stream:
        """The one that the next batch belongs to."""
        return next(stream for stream in self.playing if not stream.finished)
