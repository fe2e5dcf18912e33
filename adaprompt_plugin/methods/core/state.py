"""What a method has learnt, as tensors and plain values, and as a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from ...classes.phrases import described, phrases_of, with_saved_words, wordings
from ...upgrades.old_files import upgrade_state, upgrade_state_file
from ...utils.errors import UserError, abridge
from ...utils.files import PathLike, read_tensors, write_tensors
from ...utils.log import warn
from ...utils.remembering import recall, remember
from .description import describe_model, prompt_file, require_state_fits
from .guard import require_classes

if TYPE_CHECKING:
    from .base import Method

KIND, FORMAT = 'adapted state', 2


@dataclass
class Provenance:
    """What a model's saved state records about its origin."""

    settings: dict[str, Any] | None = None  # The method's options, if a config built the model.
    loaded: dict[str, Any] | None = None  # The state that a restart returns to.
    # How the values of 16-bit and float images were scaled.
    value_ranges: dict[str, Any] = field(default_factory=dict)


class State:
    """Takes, restores, saves and loads the state of `model`."""

    def __init__(self, model: 'Method') -> None:
        self.model = model

    def get(self) -> dict[str, Any]:
        """Return a copy of the state, on the CPU."""
        require_classes(model := self.model)
        state = dict(parameters=model.tuned_parameters.values(), remembered=remember(model))
        stages = dict(stages=model.stage_chain.state_dict()) if model.stage_chain else {}
        ranges = dict(model.provenance.value_ranges)
        return dict(state, **stages, updates=model.updates, value_ranges=ranges)

    @torch.inference_mode(False)
    def set(self, state: dict[str, Any]) -> None:
        self.model.tuned_parameters.assign(state['parameters'])
        self._recall(state)
        self.model.updates = state['updates']

    @torch.inference_mode(False)
    def restart(self, keep_parameters: bool = False) -> None:
        """Go back to the loaded state, or to the initial state if none was loaded."""
        require_classes(model := self.model)
        if not keep_parameters:
            model.tuned_parameters.rewind()
        model.updates, model.provenance.value_ranges = 0, {}
        model.start()
        if model.stage_chain:
            model.stage_chain.start(
                model.backbone.logit_scale * model.prompts.untouched.mean(dim=0)
            )
        if model.provenance.loaded:
            self._recall(model.provenance.loaded)

    def unload(self) -> None:
        self._start_from(None)

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Carry the state along while the model's parameters move to another device."""
        model, tuned = self.model, self.model.tuned_parameters
        device = model.prompts.context.device  # A shared backbone may have moved already.
        state = self.get() if model.classes else None
        yield
        tuned.named = {name: model.get_parameter(name) for name in tuned.named}
        if state and model.backbone.device != device:
            with tuned.untouched():
                model.prompts.set_classes(model.worded_classes)
            self.restart()
            self.set(state)

    def save(self, path: PathLike) -> None:
        model = self.model
        if not _finite(state := self.get()):
            name = type(model).__name__
            raise UserError(f'{name} has diverged, so {path} is not written. Check its options.')
        refuse_losing_labels(path, model)
        about = dict(kind=KIND, format=FORMAT, settings=model.provenance.settings)
        about |= dict(describe_model(model), words=wordings(model.worded_classes))
        if file := prompt_file(model):
            about['prompt_source'] = file.source
        write_tensors(path, dict(about, state=state))

    def load(self, path: PathLike) -> None:
        require_classes(model := self.model)
        require_state_fits(path, saved := read_state(path), model)
        if saved['state']['parameters'].keys() != model.tuned_parameters.named.keys():
            raise UserError(
                f'{path} and this model tune different parameters. Use the same options.'
            )
        names = with_saved_words(list(model.worded_classes), saved)
        worded = described(names, phrases_of(model.worded_classes))
        if wordings(worded) != wordings(model.worded_classes):
            model.set_classes(worded)
        try:
            if saved['classes'] == list(model.classes):
                self._start_from(upgrade_state(saved['state'], model))
            else:
                self._start_from(self._with_added_classes(path, saved))
        except (KeyError, RuntimeError) as error:  # The state may be of another optimizer.
            self.unload()
            raise UserError(f'{path} was adapted with other options. Use the same ones.') from error

    def _start_from(self, state: dict[str, Any] | None) -> None:
        self.model.provenance.loaded = state
        self.model.tuned_parameters.loaded_values = state['parameters'] if state else None
        self.restart()

    def _recall(self, state: dict[str, Any]) -> None:
        """Restore everything but the parameters, which a reset may keep."""
        model = self.model
        recall(model, state['remembered'])
        model.provenance.value_ranges = dict(state['value_ranges'])
        if model.stage_chain:
            model.stage_chain.load_state_dict(state['stages'])

    @torch.no_grad()
    def _with_added_classes(self, path: PathLike, saved: dict[str, Any]) -> dict[str, Any]:
        """Keep what stays valid: the tuned parameters, remembered images and taught labels."""
        model, old, device = self.model, saved['state'], self.model.backbone.device
        self.unload()
        chain = model.stage_chain if model.can_rescore else None
        if not (chain or old['parameters']) and model.cumulative:
            raise UserError(f'No class can be added to {path}. Adapt anew, or use the method auto.')
        self.set(self.get() | {key: old[key] for key in ('parameters', 'value_ranges')})
        if chain:
            chain.features = old['stages']['features'].to(device)
            if chain.taught and (taught := _taught_stage(saved)):
                numbers = torch.tensor([model.classes.index(name) for name in saved['classes']])
                labels = numbers[taught['labels']].to(device)
                chain.taught.add(taught['features'].to(device), labels, taught['fingerprints'])
            if len(chain.features) + len(chain.taught_features):
                model.refit_stages()
        added = abridge(repr(name) for name in model.classes if name not in saved['classes'])
        warn(f'Added {added} to the classes of {path}.')
        return self.get()


def read_state(path: PathLike) -> dict[str, Any]:
    saved = upgrade_state_file(read_tensors(path, KIND, FORMAT))
    if not _finite(saved['state']):
        raise UserError(f'{path} holds values that are not finite. Use another state.')
    return saved


def taught_in(path: PathLike) -> dict[str, Any] | None:
    """The `features`, `labels`, `fingerprints` and `classes` of a saved state, if it was taught."""
    taught = _taught_stage(saved := read_state(path))
    return dict(taught, classes=saved['classes']) if taught and len(taught['labels']) else None


def _taught_stage(saved: dict[str, Any]) -> dict[str, Any] | None:
    stages = saved['state'].get('stages', {}).get('stages', {}).values()
    return next((stage for stage in stages if {'features', 'labels'} <= stage.keys()), None)


def refuse_losing_labels(path: PathLike, model: 'Method') -> None:
    """A file with taught labels may be replaced only by a state that labels the same images."""
    old = None
    with suppress(UserError):  # A damaged file has no labels to lose.
        old = taught_in(path) if os.path.isfile(path) else None
    if not old:
        return
    taught, lost = model.stage_chain and model.stage_chain.taught, len(old['labels'])
    if taught:
        # Another model's features equal none of ours, so only the fingerprints can match.
        features = F.pad(old['features'], (0, model.backbone.dim - old['features'].shape[1]))
        labelled = taught.labels_of(features, old['fingerprints']).cpu() >= 0
        same_task = torch.tensor([name in model.classes for name in old['classes']])[old['labels']]
        lost = int((~(labelled & same_task)).sum())
    if lost:
        raise UserError(
            f'{path} holds taught labels that would be lost ({lost:,}), since this run was not '
            'taught the same pictures. Load it first, as with --load-state, or save under another '
            'name.'
        )


def _finite(state: dict[str, Any]) -> bool:
    return all(leaf.isfinite().all() for leaf in tree_leaves(state) if torch.is_tensor(leaf))
