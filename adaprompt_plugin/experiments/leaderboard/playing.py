"""Plays a method on a stream as `adaprompt test` does, but keeps only the scores.

The leaderboard has thousands of short runs. Here they share one backbone and their features, and
write no work directory, which would take longer than most of the methods.
"""

import time
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.device import get_device
from more_itertools import consume
from torch import Tensor
from torch.utils.data import DataLoader

from ...config.defaults import protocol_of, resolve
from ...config.loading import load_config, shipped
from ...datasets.names import worded_classes_of
from ...datasets.opening import open_dataset
from ...evaluation.record import score_domains, summarise
from ...methods import Method
from ...methods.core.state import State
from ...predict.method_config import model_section, read_method
from ...registry import MODELS, build, find_class
from ...streams.loading import StreamLoader
from ...streams.plan import join, plan_streams
from ...streams.sampler import StreamSampler
from ...utils.devices import hardware
from ...utils.files import digest
from ..sweeps.user_code import CodeReader
from .data import Data
from .layout import BASELINE, Job, Stream
from .records import Record
from .tables import VARIANTS

BACKBONE = dict(type='OpenCLIP', name='ViT-B-32-quickgelu', pretrained='openai')
BATCH = 64


@cache
def method_config(method: str, source: str) -> Config:
    """The `model` and `batch_size` of a method. It has the published settings for this source."""
    variant = VARIANTS.get(method)
    name = variant.method if variant else method
    names = f'{name}_{source.partition("/")[0]}c', f'{name}_cifar10c'
    given = read_method(next((own for own in names if own in shipped()), name))
    cfg = model_section(given)
    cfg.merge_from_dict({f'model.{k}': v for k, v in (variant.options if variant else {}).items()})
    cfg.model.backbone = BACKBONE
    cfg.batch_size = given.get('test_dataloader', {}).get('batch_size', BATCH)
    return cfg


@cache
def settings_digest(method: str, source: str) -> str:
    """It changes with a method's options, and with its code if that is the user's own."""
    settings = resolve(MODELS, (cfg := method_config(method, source)).model)
    code = CodeReader().used_by([settings, cfg.model.to_dict()])
    return digest([settings, cfg.batch_size, code and code.digest])[:8]


def takes_pixels(method: str, source: str) -> bool:
    """Whether the method encodes every image itself, instead of sharing stored features."""
    cls = find_class(MODELS, model := method_config(method, source).model)
    return cls.tunes_image_tower or resolve(MODELS, model).get('views', cls.views) > 1


class Player:
    """Methods run with `--amp`. Those on features get the ones that `--fast` stores."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._encoder = build(MODELS, dict(type='ZeroShot', backbone=BACKBONE)).to(get_device())
        self._encoder.set_fast(True)
        self._frozen = build(MODELS, BACKBONE)
        self._open = lru_cache(maxsize=1)(self._open_stream)
        self._model = lru_cache(maxsize=1)(self._build)
        self._features: Any = lru_cache(maxsize=15)(lambda *domain: {})

    def play(self, job: Job) -> Record:
        dataset, protocol = self._open(job.stream)
        classes = tuple(protocol.known(worded_classes_of(dataset)))
        model = self._model(job.method, job.stream.source, classes)
        loader = self._loader(job, model)
        if job.stream.int8 and loader.uses_cache():
            batches = iter(self._stored_batches(job, loader))
        else:
            batches = (batch.get('pixels', batch.get('features')) for batch in loader)
        started = time.process_time()
        for stream in loader.streams:
            State(model).restart()
            while not stream.finished:
                if stream.position in stream.resets:
                    model.reset()
                confidence, predicted = model.step(next(batches)).softmax(dim=-1).cpu().max(dim=-1)
                stream.record(predicted=predicted.numpy(), confidence=confidence.numpy())
        seconds = time.process_time() - started
        consume(batches)  # At its end, a loader stores the features that it has encoded.
        columns = join(loader.streams)
        columns |= dict.fromkeys(('before', 'updates', 'seconds'), np.zeros_like(columns['row']))
        scores = score_domains(columns, [domain.name for domain in loader.samples.domains])
        totals = summarise(scores)
        return Record(
            str(job.stream),
            job.method,
            job.seed,
            totals['images'],
            [round(own['accuracy'], 2) for own in scores.values()],
            round(totals['calibration_error'], 2),
            round(totals['auroc'], 2) if 'auroc' in totals else None,
            round(1000 * seconds / totals['images'], 2),
            settings_digest(job.method, job.stream.source),
            f'{hardware(model.backbone.device)}, {model.backbone.precision}',
        )

    def _open_stream(self, stream: Stream) -> tuple[Any, Any]:
        options: dict[str, Any] = self._data.options(stream.source)
        options['corruptions' if stream.severity else 'domains'] = list(stream.domains) or None
        cfg = load_config(
            f'{BASELINE}_cifar10c',
            protocol=stream.protocol,
            severity=stream.severity,
            limit=stream.limit,
            overrides={'protocol.classes': stream.classes or None},
            **options,
        )
        return open_dataset(cfg.test_dataloader.dataset), protocol_of(cfg)

    def _build(self, method: str, source: str, classes: tuple[str, ...]) -> Method:
        model = build(MODELS, method_config(method, source).model, backbone=self._frozen)
        if any(parameter.requires_grad for parameter in self._frozen.parameters()):
            self._frozen = build(MODELS, BACKBONE)  # This method keeps the one that it tunes.
        model.to(get_device()).eval().backbone.set_amp(True)
        model.set_classes(classes)
        return model

    def _loader(self, job: Job, model: Method) -> StreamLoader:
        dataset, protocol = self._open(job.stream)
        size = method_config(job.method, job.stream.source).batch_size
        source = DataLoader(dataset, size, sampler=StreamSampler(dataset))
        return StreamLoader(source, model, protocol, job.seed, given=())

    def _stored_batches(self, job: Job, loader: StreamLoader) -> list[Tensor]:
        stream, batches = job.stream, [b for s in loader.streams for b in s.batches()]
        known = [
            self._features(stream.source, stream.severity, domain.name)
            for domain in loader.samples.domains
        ]
        rows = [row for batch in batches for row in batch if row[1] not in known[row[0]]]
        if rows:
            encoding = self._loader(job, self._encoder)
            encoding.streams = plan_streams(dict(new=np.stack(rows)), BATCH, False, False)
            encoding.playing = encoding.streams
            encoding.choose_tower()
            for batch in encoding:
                for (domain, row, _), own in zip(batch['samples'], batch['features'], strict=True):
                    known[domain][row] = own
        return [torch.stack([known[d][row] for d, row, _ in own.tolist()]) for own in batches]
