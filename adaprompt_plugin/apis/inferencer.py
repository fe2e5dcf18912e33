"""A method behind mmpretrain's inferencer interface."""

import fnmatch
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmpretrain.apis import BaseInferencer
from mmpretrain.structures import DataSample
from PIL import Image
from torch import Tensor

from ..datasets.depth import Ranges
from ..datasets.images import Source, as_rgb_source
from ..devices import device_notice, find_device
from ..engine.driver import drive
from ..engine.loading import load_images
from ..errors import UserError, require_choice, require_count, unknown
from ..files import PathLike
from ..log import info, warn
from ..methods import Method
from ..methods.model import with_predictions
from ..methods.teaching import require_teachable
from ..phrases import Classes, described, phrases_of
from ..predict.export import export_classifier
from ..predict.inputs import Inputs
from ..predict.irreplaceable import refuse_replacing
from ..predict.model_spec import (
    BATCH_SIZE,
    DEFAULT_METHOD,
    class_list,
    method_names,
    method_of,
    specify_model,
)
from ..predict.pictures import Gallery
from ..predict.true_labels import class_finder
from ..privacy import Privacy
from ..streams.catalog import Catalog
from ..streams.loader import Batch, BatchLoader

# One for each backbone, which several inferencers may share. A lock inside it could not be copied.
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
BGR_WARNING = (
    'Arrays are taken as BGR, as OpenCV reads them. If they are RGB, as from Pillow, pass '
    "channel_order='rgb': the wrong order costs accuracy. Pass 'bgr' to silence this."
)


class Unstated(str):
    """A default that can be told from the same value, given."""


UNSTATED = Unstated('bgr')


class AdaPromptInferencer(BaseInferencer):
    """Classifies images, and goes on adapting to them from one call to the next.

    Calls from several threads take turns.

    Args:
        model: The name of a method or of a shipped config, a config or its file, or a `Method`.
        pretrained: The backbone's weights, as a tag or a file. Adapted state goes to `load`.
        device: By default a GPU if there is one. A built `Method` stays where it is.
        classes: Their names, or a dict of each one's phrases. A built `Method` that has classes
            needs none, and keeps its state.
        backbone: An open_clip model: a name, `hf-hub:REPOSITORY` or `local-dir:FOLDER`.
        templates: Prompts with `{}` for the class name, in the place of the method's own.
        prompts: In their place too: a piece's name, a JSON of descriptions or a CoOp checkpoint.
        amp: Whether to use mixed precision.
        fast: Whether to give up a little accuracy for speed, as `--fast` does.
        workers: Processes that decode. By default none on a CPU, and up to 12 on a GPU.
        state: Saved state to go on from. It supplies the classes, templates and backbone.
    """

    model: Method

    def __init__(
        self,
        model: PathLike | Config | Method = DEFAULT_METHOD,
        pretrained: str | None = None,
        device: str | torch.device | None = None,
        classes: Classes | None = None,
        *,
        backbone: str | None = None,
        templates: Sequence[str] | None = None,
        prompts: PathLike | None = None,
        amp: bool | None = None,
        fast: bool | None = None,
        workers: int | None = None,
        state: PathLike | None = None,
    ) -> None:
        if workers is not None:
            require_count('workers', workers, least=0)
        self._options = {} if workers is None else dict(num_workers=workers)
        choices: dict[str, Any] = dict(
            backbone=backbone,
            pretrained=pretrained,
            templates=templates,
            prompts=prompts,
            state=state,
        )
        if isinstance(model, Method):
            for name in (name for name, value in choices.items() if value is not None):
                raise UserError(f'This model is built already, so {name} cannot be chosen.')
            _prepare(model, classes, device, amp, fast)
            self._batch_size, self._seed = BATCH_SIZE, 0
            model._config = getattr(model, '_config', Config())
        else:
            spec = specify_model(model, classes, device=device, amp=amp, fast=fast, **choices)
            self._batch_size, self._seed = spec.description.batch_size, spec.seed
            model = spec.build()
            model._config = spec.cfg
        super().__init__(model, pretrained=False)
        self._pictures, self._warned, self._privacy = 0, set[str](), Privacy([state])
        info(device_notice(self.model.backbone.device))

    @classmethod
    def from_state(cls, path: PathLike, **options: Any) -> Self:
        """Of the method that saved this state, with its options. `classes` may add to its own."""
        return cls(method_of(path), state=path, **options)

    @property
    def _lock(self) -> Any:
        return _LOCKS.setdefault(self.model.backbone, threading.RLock())

    @property
    def classes(self) -> list[str]:
        return list(self.model.classes)

    def __call__(
        self,
        inputs: Source | Sequence[Source],
        return_datasamples: bool = False,
        batch_size: int | None = None,
        *,
        adapt: bool = True,
        channel_order: str = UNSTATED,
        show_dir: PathLike | None = None,
        skip_unreadable: bool = False,
    ) -> list[Any]:
        """One result for each image, in the order given, which is also the order of adapting.

        Args:
            inputs: A path, a file's bytes, a PIL image, a tensor or an array, a list of them, or
                a folder.
            return_datasamples: Return `DataSample`s in the place of dicts.
            batch_size: By default the config's, or 64. Most methods update once a batch.
            adapt: False predicts with what has been learnt so far, and changes nothing.
            channel_order: Of arrays: 'bgr', as OpenCV and mmcv read them, or 'rgb'. Without
                it they are taken as BGR, with a warning.
            show_dir: Draw each image with its prediction into this folder.
            skip_unreadable: Go on past a bad file. Its result has an `error` and no label.
        """
        images = self._images(inputs, channel_order)
        samples = list[DataSample]()

        def predict(batch: Batch) -> None:
            samples.extend(own := self.forward(batch, adapt))
            self._apply_taught_labels(own, batch[loader.prepared], loader)

        with self._lock:
            loader = self._loader(images, batch_size, learns=adapt)
            errors = self._play(loader, predict, skip_unreadable)
            if adapt and self.model.updates and samples:
                labels = np.array([int(sample.pred_label_before) for sample in samples])
                if advice := self.model.harm_advice(labels):
                    self._warn_once('harm', f'In this call, {advice}')
            shown = [images[sample.sample_idx] for sample in samples]
            self.visualize(shown, samples, show_dir, loader.reader.catalog)
        return self.postprocess(_in_order(images, samples, errors), None, return_datasamples)

    def fit(
        self,
        inputs: Source | Sequence[Source],
        return_datasamples: bool = False,
        batch_size: int | None = None,
        *,
        channel_order: str = UNSTATED,
        skip_unreadable: bool = False,
    ) -> list[Any]:
        """As a call, but the method takes the images as a whole, in whatever order they come."""
        images = self._images(inputs, channel_order)
        with self._lock:
            loader = self._loader(images, batch_size, learns=True)
            samples, prepared, errors = self._encode(loader, skip_unreadable)
            if samples:
                size = self._batch_size if batch_size is None else batch_size
                before = [self.model.predict_untouched(part) for part in prepared.split(size)]
                logits = self.model.fit(prepared, max(1, size // self.model.views), self._seed)
                scores = logits.softmax(dim=-1).cpu()
                with_predictions(samples, scores, torch.cat(before).argmax(dim=-1).cpu())
                self._apply_taught_labels(samples, prepared, loader)
        return self.postprocess(_in_order(images, samples, errors), None, return_datasamples)

    def teach(
        self,
        inputs: Source | Sequence[Source],
        labels: Sequence[str | int] | str | int,
        *,
        channel_order: str = UNSTATED,
    ) -> None:
        """Learn from a class's name or number for each image. Those images keep their labels."""
        require_teachable(self.model)
        images, find = self._images(inputs, channel_order), class_finder(self.classes)
        numbers: list[Any] = []
        for label in (
            [labels] if isinstance(labels, str) or not isinstance(labels, Iterable) else labels
        ):
            numbers.append(find(label) if isinstance(label, str) else label)
            if numbers[-1] is None:
                raise unknown('class', label, self.classes)
        if len(numbers) != len(images):
            raise UserError(
                f'There are {len(images)} images and {len(numbers)} labels. Give one each.'
            )
        with self._lock:
            if images:
                samples, features, _ = self._encode(loader := self._loader(images, learns=True))
                self.model.teach(features, numbers, _fingerprints(samples, loader))

    def suggest(
        self,
        inputs: Source | Sequence[Source],
        count: int,
        *,
        channel_order: str = UNSTATED,
        skip_unreadable: bool = False,
    ) -> list[Any]:
        """Those of the images that are most worth a label, the best first. A folder gives paths."""
        require_count('count', count, least=0)
        given = self._inputs_to_list(inputs)
        with self._lock:
            loader = self._loader(self._images(given, channel_order))
            samples, prepared, _ = self._encode(loader, skip_unreadable)
            rows = self.model.suggest(prepared, count, _fingerprints(samples, loader)).tolist()
        return [given[samples[row].sample_idx] for row in rows]

    def reset(self) -> None:
        """Forget the images so far. After `load`, this returns to the loaded state."""
        with self._lock:
            self.model.restart()

    def save(self, path: PathLike) -> None:
        with self._lock, self._privacy.applied():
            refuse_replacing({'Saving': path}, saves_state='Saving')
            self.model.save_state(path)

    def load(self, path: PathLike) -> None:
        """Go on from saved state of the same method, backbone, classes and templates."""
        with self._lock:
            self.model.load_state(path)
            self._privacy.add([path])

    def export(self, path: PathLike) -> None:
        """Write a .onnx file for onnxruntime, or a .safetensors file for plain open_clip."""
        with self._lock, self._privacy.applied():
            export_classifier(self.model, path)

    @staticmethod
    def list_models(pattern: str | None = None) -> list[str]:
        return fnmatch.filter(method_names(), f'{pattern or ""}*')

    def _images(self, inputs: Any, channel_order: str) -> list[Source]:
        items = self._inputs_to_list(inputs)
        require_choice('channel_order', channel_order, ['bgr', 'rgb'])
        if channel_order is UNSTATED and any(map(_is_coloured_array, items)):
            self._warn_once('order', BGR_WARNING)
        return [as_rgb_source(item, channel_order) for item in items]

    def _loader(
        self, images: Sequence[Source], batch_size: int | None = None, learns: bool = False
    ) -> BatchLoader:
        batch_size = self._batch_size if batch_size is None else batch_size
        require_count('batch_size', batch_size)
        loader = self.preprocess(images, batch_size)
        if learns:
            self._privacy.add(images)
            self.model.value_ranges = dict(loader.reader.catalog.ranges)
        return loader

    def _apply_taught_labels(
        self, samples: list[DataSample], prepared: Tensor, loader: BatchLoader
    ) -> None:
        if not (self.model.stage_chain and len(self.model.stage_chain.taught_features)):
            return
        labels = self.model.taught_labels(prepared, _fingerprints(samples, loader))
        for sample, label in zip(samples, labels, strict=True):
            if label >= 0:
                certain = F.one_hot(label, len(self.model.classes)).float()
                sample.set_pred_score(certain).set_pred_label(label[None])

    @staticmethod
    def _play(loader: BatchLoader, take: Callable[[Batch], None], skip: bool) -> list[str]:
        """Returns why each unreadable image was so, in their order."""
        errors: list[str] = []
        loader.on_unreadable = errors.append if skip else None
        drive(loader, take)
        return errors

    def _encode(
        self, loader: BatchLoader, skip: bool = False
    ) -> tuple[list[DataSample], Tensor, list[str]]:
        """The samples of those that can be read, what the method takes of them, and the errors."""
        samples, parts = list[DataSample](), list[Tensor]()

        def keep(batch: Batch) -> None:
            samples.extend(batch['data_samples'])
            parts.append(batch[loader.prepared])

        errors = self._play(loader, keep, skip)
        return samples, torch.cat(parts or [torch.empty(0)]), errors

    def _warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            if topic not in self._warned:
                self._warned.add(topic)
                warn(message)

    # mmpretrain's stages.

    def _init_pipeline(self, cfg: Config) -> Callable[[Image.Image], Image.Image]:
        return self.model.backbone.fit

    def _inputs_to_list(self, inputs: Any) -> list[Any]:
        if isinstance(inputs, str | os.PathLike):
            return list(Inputs([inputs]).paths) if os.path.isdir(inputs) else [inputs]
        stacked = isinstance(inputs, np.ndarray | Tensor) and inputs.ndim == 4
        return list(inputs) if stacked or isinstance(inputs, list | tuple | Iterator) else [inputs]

    def preprocess(self, inputs: Sequence[Source], batch_size: int = 1) -> BatchLoader:
        catalog = Catalog()
        catalog.ranges = Ranges(self.model.value_ranges)
        catalog.survey(inputs)
        loader = load_images(self.model, inputs, batch_size, self._seed, catalog)
        loader.options = self._options
        return loader

    def forward(self, inputs: Batch, adapt: bool = True) -> list[DataSample]:
        return self.model.test_step(inputs, adapt)

    def visualize(
        self,
        inputs: Sequence[Source],
        preds: list[DataSample],
        show_dir: PathLike | None = None,
        catalog: Catalog | None = None,
    ) -> None:
        if show_dir is None:
            return
        with Privacy(inputs).applied():
            gallery = Gallery(show_dir, self.classes)
            for image, sample in zip(inputs, preds, strict=True):
                self._pictures += 1  # Counted over all calls, so that none overwrites another's.
                ranking = [(int(sample.pred_label), float(sample.pred_score.max()))]
                gallery.draw(self._pictures, image, catalog or Catalog(), ranking)

    def postprocess(
        self, preds: list[DataSample], visualization: None, return_datasamples: bool = False
    ) -> list[Any]:
        return preds if return_datasamples else list(map(self._as_dict, preds))

    def _as_dict(self, sample: DataSample) -> dict[str, Any]:
        path = dict(img_path=sample.get('img_path'))
        if 'error' in sample:
            keys = 'pred_label', 'pred_score', 'pred_class', 'pred_scores'
            return dict(dict.fromkeys(keys), **path, error=sample.error)
        return dict(
            pred_label=int(sample.pred_label),
            pred_score=float(sample.pred_score.max()),
            pred_class=self.model.classes[int(sample.pred_label)],
            pred_scores=sample.pred_score.numpy(),
            **path,
        )


def _in_order(
    images: Sequence[Source], samples: list[DataSample], errors: list[str]
) -> list[DataSample]:
    """One for each image: its own, or else one that has the next error."""
    read, reasons = {sample.sample_idx: sample for sample in samples}, iter(errors)

    def failed(row: int) -> DataSample:
        path = dict(img_path=images[row]) if isinstance(images[row], str) else {}
        return DataSample(metainfo=dict(path, sample_idx=row, error=next(reasons)))

    return [read[row] if row in read else failed(row) for row in range(len(images))]


def _fingerprints(samples: Sequence[DataSample], loader: BatchLoader) -> list[str]:
    images = loader.reader.samples.domains[0].images
    return [loader.reader.catalog.fingerprint(images[sample.sample_idx]) for sample in samples]


def _is_coloured_array(image: object) -> bool:
    return isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[-1] > 1


def _prepare(
    model: Method,
    classes: Classes | None,
    device: str | torch.device | None,
    amp: bool | None,
    fast: bool | None,
) -> None:
    if device is not None:
        model.to(find_device(device))
    if amp is not None:
        model.backbone.set_amp(amp)
    if fast is not None:
        model.set_fast(fast)
    if classes is not None or not model.classes:
        model.set_classes(
            described(class_list(classes), phrases_of(() if classes is None else classes))
        )
