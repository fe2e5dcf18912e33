"""The contract that every method must meet. `check_method` tests it on a synthetic stream."""

import copy
import math
import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.utils import to_2tuple
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from ...backbones import Backbone
from ...registry import MODELS, build
from ...utils.errors import UserError, first_line
from ...utils.log import warn
from .base import Method
from .classifier import Classifier
from .state import State

#: Each clause's name, its test, and what to say if that fails.
CLAUSES: dict[str, tuple[Callable[['Trial'], bool], str]] = {}


@torch.inference_mode(False)
def check_method(
    cfg: Mapping[str, Any],
    backbone: Mapping[str, Any] | Backbone | None = None,
    classes: Sequence[str] = CIFAR10_CATEGORIES,
) -> None:
    """Raise a UserError that names every clause which the method of `cfg` breaks.

    `backbone` is a config or a built model. If it is given, it replaces the one in `cfg`.
    """
    if not (backbone := backbone or cfg.get('backbone')):
        raise UserError('This config has no backbone. Give check_method one.')
    faults, crash = [], None
    with torch.random.fork_rng(devices=[]), ExitStack() as afterwards:
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(np.random.set_state, np.random.get_state())
        trial = Trial(cfg, build(MODELS, backbone), classes)
        for name, (holds, advice) in CLAUSES.items():
            try:
                if not holds(trial):
                    faults.append(f'- {name}: {advice}')
            except Exception as error:
                faults.append(f'- {name}: {type(error).__name__}: {first_line(error)}')
                crash = crash or error
    if faults:
        raise UserError('\n'.join([f'{trial.name} breaks the contract:', *faults])) from crash


class Trial:
    """Builds fresh models of one method, and a stream that they classify fairly confidently."""

    def __init__(self, cfg: Mapping[str, Any], backbone: Backbone, classes: Sequence[str]) -> None:
        self.cfg, self.backbone, self.classes = cfg, backbone, classes
        self._weights = {weight: torch.empty_like(weight) for weight in backbone.parameters()}
        model = self.fresh()
        self.name, text = type(model).__name__, model.prompts.untouched.mean(dim=0)
        text = backbone.logit_scale * text
        _seed_global_generators(0)
        if model.tunes_image_tower:
            size = 8 if model.stage_chain else 3  # Stages wait for eight images.
            self.stream = _pixels_near(text, backbone, count=2 * size).split(size)
        elif model.views > 1:
            self.stream = _features_near(text.cpu(), count=6, views=model.views).split(2)
        else:
            self.stream = _features_near(text.cpu(), count=192, views=1)[:, 0].split(48)

    def fresh(self, seed: int = 0) -> Method:
        """A new model. Its weights reuse the last one's memory, so use one model at a time."""
        shared = {id(w): nn.Parameter(own.copy_(w.data), False) for w, own in self._weights.items()}
        tokenizer = self.backbone.text.tokenizer  # It is shared, since copying it is slow.
        backbone = copy.deepcopy(self.backbone, {**shared, id(tokenizer): tokenizer})
        _seed_global_generators(seed)
        model = build(MODELS, self.cfg, backbone=backbone)
        model.set_classes(self.classes)
        return model

    def play(
        self,
        model: Method,
        step: Callable[[Tensor], Tensor] | None = None,
        batches: slice = slice(None),
        seed: int = 0,
    ) -> Tensor:
        """The logits of the stream, and then of a prediction, which shows the last update."""
        _seed_global_generators(seed)  # A method that uses them then breaks only one clause.
        logits = []
        for batch in self.stream[batches]:
            logits.append((step or model.step)(batch.clone()).clone())
            if model.tunes_image_tower and model.updates > 1:
                break  # Such updates are slow, and more of them would show nothing new.
        return torch.cat([*logits, model.predict(self.stream[0].clone())])

    @cached_property
    def expected(self) -> Tensor:
        logits = self.play(model := self.fresh())
        if model.cumulative and not model.updates:
            warn(f'{self.name} counted no update on the made-up stream, so the check shows little.')
        return logits

    def as_expected(self, logits: Tensor) -> bool:
        return _same(logits, self.expected)


def clause(name: str, advice: str) -> Callable[[Callable[[Trial], bool]], None]:
    return lambda holds: CLAUSES.update({name: (holds, advice)})


@clause('the same seed gives the same result', 'Draw only from a generator that `start` seeds.')
def _repeats(trial: Trial) -> bool:
    return trial.as_expected(trial.play(trial.fresh(seed=1), seed=1))


@clause('every image gets finite logits', 'Return float32 (batch, classes), for one image too.')
def _gives_logits(trial: Trial) -> bool:
    usual, first = _sound(trial.expected, len(trial.expected), trial), trial.stream[0]
    model, unusual = trial.fresh(), (first[:0], first[:1], torch.zeros_like(first[:2]))
    return usual and all(_sound(model.step(batch.clone()), len(batch), trial) for batch in unusual)


@clause(
    'reset equals fresh', 'Make all state in `start`, and give all that is tuned to `unfreeze`.'
)
def _resets(trial: Trial) -> bool:
    trial.play(model := trial.fresh(), batches=slice(None, None, -1))
    tuned = State(model).get()['parameters']
    model.reset()
    logits = trial.play(model)
    if not model.reset_keeps_parameters:
        return trial.as_expected(logits)
    model = trial.fresh()
    State(model).set(dict(State(model).get(), parameters=tuned))
    State(model).restart(keep_parameters=True)
    return _same(logits, trial.play(model))


@clause('new classes start afresh', 'Make all that depends on the classes in `start`.')
def _takes_new_classes(trial: Trial) -> bool:
    model = trial.fresh()
    model.set_classes([*trial.classes[::-1], 'something else'])
    trial.play(model, batches=slice(1))
    model.set_classes(trial.classes)
    return trial.as_expected(trial.play(model))


@clause('save and resume equals uninterrupted', 'Name all that `start` makes in `remembered`.')
def _resumes(trial: Trial) -> bool:
    trial.play(model := trial.fresh(), batches=slice(-1))
    with tempfile.TemporaryDirectory() as folder:
        model.save_state(path := Path(folder, 'state.pth'))
        uninterrupted = trial.play(model, batches=slice(-1, None))
        model = trial.fresh()
        model.load_state(path)
    return _same(trial.play(model, batches=slice(-1, None)), uninterrupted)


@clause('labels have no effect', 'Leave the data samples unread.')
def _ignores_labels(trial: Trial) -> bool:
    def scores(label: int) -> Tensor:
        def step(batch: Tensor) -> Tensor:
            samples = [DataSample().set_gt_label(label) for _ in batch]
            data = {'inputs' if model.tunes_image_tower else 'features': batch}
            samples = model.test_step(dict(data, data_samples=samples))
            return torch.stack([sample.pred_score for sample in samples]).to(model.backbone.device)

        return trial.play(model := trial.fresh(), step)

    return _same(scores(0), scores(1))


@clause('inputs and frozen weights are unchanged', 'Change only what was given to `unfreeze`.')
def _changes_only_its_own(trial: Trial) -> bool:
    model, stream = trial.fresh(), [batch.clone() for batch in trial.stream]

    def frozen() -> list[Tensor]:
        learnt = tuple(f'{name}.' for name in (*model.tuned_parameters.named, *model.remembered))
        weights = (w for name, w in model.named_parameters() if not f'{name}.'.startswith(learnt))
        return [*stream, *weights, *model.backbone.buffers(), model.prompts.untouched]

    before = [tensor.clone() for tensor in frozen()]
    for batch in stream:
        model.step(batch)
    return all(map(_same, before, frozen()))


@clause('the length of the features has no effect', 'Encode pixels with `backbone.features`.')
def _normalises(trial: Trial) -> bool:
    if (model := trial.fresh()).reads_feature_length:
        return True
    if model.tunes_image_tower:
        model.backbone.register_forward_hook(lambda _module, _pixels, features: 4 * features)
    logits = trial.play(model, None if model.tunes_image_tower else lambda x: model.step(4 * x))
    return _same(logits, trial.expected, tolerance=1e-3)


@clause('predicting adapts nothing', 'Change no state in `classify` or `classify_untouched`.')
def _only_steps_adapt(trial: Trial) -> bool:
    def step(batch: Tensor) -> Tensor:
        model.predict(batch.clone())
        model.predict_untouched(batch.clone())
        return model.step(batch)

    return trial.as_expected(trial.play(model := trial.fresh(), step))


@clause('the untouched prediction stays', 'Use nothing learnt in `classify_untouched`.')
def _keeps_its_starting_point(trial: Trial) -> bool:
    model = trial.fresh()
    before = model.predict_untouched(trial.stream[0].clone())
    trial.play(model)
    return _same(model.predict_untouched(trial.stream[0].clone()), before)


@clause('only a cumulative method carries anything on', 'Set `remembered` or `cumulative`.')
def _says_if_it_is_cumulative(trial: Trial) -> bool:
    model = trial.fresh()
    return model.cumulative or _same(trial.play(model), trial.play(model))


@clause("the caller's tensors and modes are its own", 'Keep no tensor that is given or returned.')
def _is_apart_from_its_caller(trial: Trial) -> bool:
    def step(batch: Tensor) -> Tensor:
        with torch.inference_mode(), torch.autocast(model.backbone.device.type, torch.bfloat16):
            logits = model.step(batch)
            kept = logits.clone()
            batch.zero_(), logits.zero_()
        return kept

    return trial.as_expected(trial.play(model := trial.fresh(), step))


@clause('a value that is not finite harms no later batch', 'Refuse it before anything changes.')
def _survives_nan(trial: Trial) -> bool:
    def step(batch: Tensor) -> Tensor:
        with suppress(ValueError):
            model.step(torch.full(batch.shape, torch.nan))
        return model.step(batch)

    return trial.as_expected(trial.play(model := trial.fresh(), step))


@clause('the classifier gives the predictions', 'Return None where `classify` has another form.')
def _exports_what_it_predicts(trial: Trial) -> bool:
    if (model := trial.fresh()).tunes_image_tower:
        return True
    predicted = trial.play(model)[-len(trial.stream[0]) :]
    if (classifier := Classifier.of(model)) is None:
        return True
    z = model.plain_view(trial.stream[0]).to(predicted.device)
    mixture = (z @ classifier.text.mT).softmax(dim=-1).mean(dim=0)
    logits = mixture.log() + z @ classifier.weight.T + classifier.bias
    return _same(logits.softmax(dim=-1), predicted.softmax(dim=-1), tolerance=1e-3)


@clause('fit gives finite logits for every row', 'Return float32 (rows, classes) from `fit`.')
def _fits(trial: Trial) -> bool:
    inputs, model = torch.cat(trial.stream), trial.fresh()
    return _sound(model.fit(inputs), len(inputs), trial)


def _same(one: Tensor, other: Tensor, tolerance: float = 0) -> bool:
    return one.shape == other.shape and one.allclose(other, tolerance, tolerance, equal_nan=True)


def _sound(logits: Tensor, rows: int, trial: Trial) -> bool:
    fits = logits.shape == (rows, len(trial.classes)) and logits.dtype == torch.float32
    return fits and bool(logits.isfinite().all())


def _features_near(text: Tensor, count: int, views: int) -> Tensor:
    """Unit features (count, views, dim) whose class leads by a few logits, on any model.

    A smaller margin would fill no buffer, and a much larger one would leave no gradient.
    """
    directions = (text - text.mean(dim=0))[torch.randint(len(text), (count, 1))]
    lead = math.log(len(text)) + 8 * torch.rand(count, views, 1)
    signal = lead * directions / directions.square().sum(dim=-1, keepdim=True)
    noise = F.normalize(torch.randn(count, views, text.shape[1]), dim=-1)
    return F.normalize(signal + noise, dim=-1)


def _pixels_near(text: Tensor, backbone: Backbone, count: int) -> Tensor:
    """Noise images, optimised until they are classified as the first two classes in turn."""
    size, labels = to_2tuple(backbone.preprocess_cfg['size']), torch.arange(count) % 2
    pixels = torch.randint(256, (count, 3, *size)).byte()
    for _ in range(10):
        images = backbone.normalize(pixels).requires_grad_()
        losses = F.cross_entropy(
            (backbone.features(images) @ text.T).cpu(), labels, reduction='none'
        )
        if not (unsure := losses > 0.2).any():
            break
        (gradient,) = torch.autograd.grad(losses[unsure].sum(), images)
        pixels = (pixels - 4 * gradient.sign().cpu()).clamp(0, 255).byte()
    return pixels


def _seed_global_generators(seed: int) -> None:
    for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        set_seed(seed)
