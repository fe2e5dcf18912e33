"""A method behind mmpretrain's inferencer interface."""

import fnmatch
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from mmengine.config import Config
from mmpretrain.apis import BaseInferencer
from mmpretrain.structures import DataSample
from PIL import Image
from torch import Tensor

from ..classes.phrases import Classes, described, phrases_of
from ..images.catalog import Catalog
from ..images.sources import Source, as_rgb_source, clip_of
from ..methods import Method
from ..methods.core.harm import doubt
from ..methods.core.state import State, read_state
from ..methods.core.teaching import Teacher
from ..predict.clips import label_clips
from ..predict.folder import Folder
from ..predict.inputs.paths import Inputs, check_fps, listed, may_be_folder
from ..predict.inputs.true_labels import class_finder
from ..predict.method_config import method_names, require_method
from ..predict.model_spec import BATCH_SIZE, class_list, specify_model
from ..predict.outputs.export import export_classifier
from ..predict.outputs.irreplaceable import refuse_replacing
from ..predict.outputs.pictures import Gallery
from ..streams.driver import drive
from ..streams.loader import BatchLoader
from ..utils.devices import device_notice, find_device
from ..utils.errors import UserError, require_choice, require_count, unknown
from ..utils.files import PathLike
from ..utils.image_names import split_frame
from ..utils.log import info, warn
from ..utils.privacy import Privacy
from .results import SampleResults

# Inferencers that share a backbone share a lock. A backbone that held its own could not be copied.
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
BGR_WARNING = (
    'Arrays are taken as BGR, as OpenCV reads them. If they are RGB, as from Pillow, pass '
    "channel_order='rgb': the wrong order costs accuracy. Pass 'bgr' to silence this."
)


class Unstated(str):
    """A default value that differs by identity from the same value passed by a caller."""


UNSTATED = Unstated('bgr')


class AdaPromptInferencer(BaseInferencer):
    """Classifies images, and goes on adapting to them from one call to the next.

    Calls from several threads take turns.

    Args:
        model: The name of a method or of a shipped config, a config or its file, or a `Method`.
            By default the method of `state`, or else `auto`.
        pretrained: The backbone's weights, as a tag or a file. Adapted state goes to `load`.
        device: By default a GPU if there is one. A built `Method` stays where it is.
        classes: Their names, or a dict of each one's phrases. A built `Method` that has classes
            needs none, and keeps its state.
        backbone: An open_clip model: a name, `hf-hub:REPOSITORY` or `local-dir:FOLDER`. By
            default SigLIP 2 for `auto` and `zeroshot`, and OpenAI's ViT-B/16 for other methods.
        templates: Prompts with `{}` for the class name, in the place of the method's own.
        prompts: The name of shipped prompts, a JSON of descriptions or a CoOp checkpoint.
        amp: Whether to use mixed precision.
        fast: Whether to give up a little accuracy for speed, as `--fast` does.
        workers: Processes that decode. By default none on a CPU, and up to 12 on a GPU.
        state: Saved state to go on from. It supplies the method, classes, templates and backbone.
        store_features: Whether `fit`, `suggest` and `teach` keep the features of files on disk.
            SigLIP's features of the prompts are then kept too.
        fps: How many frames a second are taken from a video, as with `--fps`.
    """

    model: Method

    def __init__(
        self,
        model: PathLike | Config | Method | None = None,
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
        store_features: bool = True,
        fps: float | None = None,
    ) -> None:
        check_fps(fps)
        if workers is not None:
            require_count('workers', workers, least=0)
        self._workers, self._cached, self._fps = workers, store_features, fps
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
            model = spec.build(store_features)
            model._config = spec.cfg
        super().__init__(model, pretrained=False)
        self._pictures, self._warned, self._privacy = 0, set[str](), Privacy([state])
        info(device_notice(self.model.backbone.device))

    @classmethod
    def from_state(cls, path: PathLike, **options: Any) -> Self:
        """Rebuild the method that saved this state. `classes` may add to the saved classes."""
        return cls(state=path, **options)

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
                a folder. A path may be a URL, an archive or a video.
            return_datasamples: Return `DataSample`s in the place of dicts.
            batch_size: By default the config's, or 64. Most methods update once a batch.
            adapt: False predicts with what has been learnt so far, and changes nothing.
            channel_order: Of arrays: 'bgr', as OpenCV and mmcv read them, or 'rgb'. Without
                it they are taken as BGR, with a warning.
            show_dir: Draw each image with its prediction into this folder.
            skip_unreadable: Go on past a bad file. Its result has an `error` and no label.
        """
        images = self._images(inputs, channel_order)
        with self._lock:
            folder = self._folder(images, batch_size, learns=adapt, cached=False)
            results = SampleResults(images, len(self.classes))
            folder.on_unreadable = results.note if skip_unreadable else None
            folder.stream(results, adapt)
            samples = list(results.samples.values())
            if adapt and self.model.updates and samples:
                labels = np.array([int(sample.pred_label_before) for sample in samples])
                if advice := self.model.harm_advice(labels):
                    self._warn_once('harm', f'In this call, {advice}')
            shown = [images[row] for row in results.samples]
            self.visualize(shown, samples, show_dir, folder.catalog)
        return self.postprocess(results.in_order(), None, return_datasamples)

    def fit(
        self,
        inputs: Source | Sequence[Source],
        return_datasamples: bool = False,
        batch_size: int | None = None,
        *,
        channel_order: str = UNSTATED,
        skip_unreadable: bool = False,
    ) -> list[Any]:
        """Fit all the images together and return their results. Their order does no harm."""
        images = self._images(inputs, channel_order)
        with self._lock:
            folder = self._folder(images, batch_size, learns=True)
            results = SampleResults(images, len(self.classes))
            folder.on_unreadable = results.note if skip_unreadable else None
            generator = torch.Generator().manual_seed(self._seed)  # As in `Method.fit`.
            folder.fit(results, torch.randperm(len(images), generator=generator).numpy())
            if advice := doubt(self.model.findings()):
                self._warn_once('doubt', f'In this folder, {advice}, with `teach` or `Review`.')
        return self.postprocess(results.in_order(), None, return_datasamples)

    def teach(
        self,
        inputs: Source | Sequence[Source],
        labels: Sequence[str | int] | str | int,
        *,
        channel_order: str = UNSTATED,
    ) -> None:
        """Learn from a class's name or number for each image. Those images keep their labels."""
        Teacher(self.model).require_teachable()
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
            self._folder(images, learns=True).teach(numbers)

    def suggest(
        self,
        inputs: Source | Sequence[Source],
        count: int,
        *,
        channel_order: str = UNSTATED,
        skip_unreadable: bool = False,
    ) -> list[Any]:
        """The images that are most worth a label, the best first. A folder gives paths."""
        require_count('count', count, least=0)
        given = self._inputs_to_list(inputs)
        with self._lock:
            folder = self._folder(self._sources(given, channel_order))
            folder.on_unreadable = (lambda error: None) if skip_unreadable else None
            return [given[row] for row in folder.suggest(count)]

    def reset(self) -> None:
        """Forget the images so far. After `load`, this returns to the loaded state."""
        with self._lock:
            State(self.model).restart()

    def save(self, path: PathLike) -> None:
        with self._lock, self._privacy.applied():
            refuse_replacing({'Saving': path}, saves_state='Saving')
            self.model.save_state(path)

    def load(self, path: PathLike) -> None:
        """Go on from saved state of the same method, backbone, classes and templates."""
        with self._lock:
            require_method(path, read_state(path), type(self.model))
            self.model.load_state(path)
            self._privacy.add([path])

    def export(self, path: PathLike, *, int8: bool = False, flag_unfamiliar: bool = False) -> None:
        """Write a .onnx file for onnxruntime, or a .safetensors file for plain open_clip.

        Args:
            int8: Give an ONNX file's image tower 8-bit weights, for about a quarter of the size.
            flag_unfamiliar: Let the file tell which images are unlike the fitted ones.
        """
        with self._lock, self._privacy.applied():
            export_classifier(self.model, path, int8, flag_unfamiliar)

    @staticmethod
    def list_models(pattern: str | None = None) -> list[str]:
        return fnmatch.filter(method_names(), f'{pattern or ""}*')

    def _images(self, inputs: Any, channel_order: str) -> list[Source]:
        return self._sources(self._inputs_to_list(inputs), channel_order)

    def _sources(self, items: Sequence[Any], channel_order: str) -> list[Source]:
        require_choice('channel_order', channel_order, ['bgr', 'rgb'])
        if channel_order is UNSTATED and any(map(_is_coloured_array, items)):
            self._warn_once('order', BGR_WARNING)
        return [as_rgb_source(item, channel_order) for item in items]

    def _folder(
        self,
        images: Sequence[Source],
        batch_size: int | None = None,
        learns: bool = False,
        cached: bool = True,
    ) -> Folder:
        batch_size = self._batch_size if batch_size is None else batch_size
        require_count('batch_size', batch_size)
        if learns:
            self._privacy.add(images)
        catalog, privacy = Catalog(cached=cached and self._cached), Privacy(images)
        with privacy.applied():
            catalog.survey(images)

        def play(*arguments: Any, **options: Any) -> None:
            with privacy.applied():  # The loader writes to the cache.
                drive(*arguments, **options)

        return Folder(
            self.model, images, catalog, batch_size, self._seed, workers=self._workers, play=play
        )

    def _warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            if topic not in self._warned:
                self._warned.add(topic)
                warn(message)

    # mmpretrain's stages.

    def _init_pipeline(self, cfg: Config) -> Callable[[Image.Image], Image.Image]:
        return self.model.backbone.fit

    def _inputs_to_list(self, inputs: Any) -> list[Any]:
        if isinstance(inputs, str | os.PathLike) and may_be_folder(inputs):
            return list(Inputs([inputs], self._fps).paths)
        stacked = isinstance(inputs, np.ndarray | Tensor) and inputs.ndim == 4
        is_list = stacked or isinstance(inputs, list | tuple | Iterator)
        return listed(list(inputs) if is_list else [inputs], self._fps)

    def preprocess(self, inputs: Sequence[Source], batch_size: int = 1) -> BatchLoader:
        return self._folder(inputs, batch_size, cached=False).loader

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
        if return_datasamples:
            return preds
        results = list(map(self._as_dict, preds))
        frames = [own for own in results if clip_of(own['img_path'])]
        clips = label_clips((f['img_path'], f['pred_label'], f['pred_score']) for f in frames)
        for own in frames:
            clip, time = split_frame(own['img_path']) or ('', 0)
            name = None if (label := clips[clip].label) is None else self.model.classes[label]
            own.update(clip=clip, time=time / 1000, clip_class=name)
        return results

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
