"""What a method has learnt, as tensors and plain values, and as a file."""

import os
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from ..errors import UserError, abridge
from ..files import PathLike, read_tensors, write_tensors
from ..log import warn
from ..phrases import described, with_saved_words, wordings
from ..remembering import capture, recall, remember
from .guard import require_classes

# Format 2 adds stages, phrases and TDA's compact caches. Without any, a state is written as 1.
KIND, FORMAT = 'adapted state', 2


def state_of(model: Any) -> dict[str, Any]:
    require_classes(model)
    state = dict(parameters=capture(model.tuned_parameters()), remembered=remember(model))
    state['value_ranges'] = dict(model.value_ranges)
    stages = dict(stages=model.stage_chain.state_dict(), format=2) if model.stage_chain else {}
    return {**state, 'updates': model.updates, 'format': model.state_format, **stages}


def recall_state(model: Any, state: dict[str, Any]) -> None:
    """All but the parameters, which a reset may keep."""
    state = model.upgrade_state(state)
    recall(model, state['remembered'])
    model.value_ranges = dict(state.get('value_ranges', {}))
    if model.stage_chain:
        model.stage_chain.load_state_dict(state['stages'])


def write_state(path: PathLike, model: Any) -> None:
    if not _finite(state := model.get_state()):
        name = type(model).__name__
        raise UserError(f'{name} has diverged, so {path} is not written. Check its options.')
    refuse_losing_labels(path, model)
    version = FORMAT if model.class_phrases else state.get('format', 1)
    about = dict(kind=KIND, format=version, settings=model.config_settings, **_owner(model))
    about['words'] = wordings(model.worded_classes)
    if file := _prompt_file(model):
        about['prompt_source'] = file.source
    write_tensors(path, dict(about, state=state))


def load_state(path: PathLike, model: Any) -> None:
    require_classes(model)
    check_owner(path, saved := read_state(path), _owner(model))
    if saved['state']['parameters'].keys() != model.tuned_parameters().keys():
        raise UserError(f'{path} and this model tune different parameters. Use the same options.')
    worded = described(with_saved_words(list(model.worded_classes), saved), model.class_phrases)
    if wordings(worded) != wordings(model.worded_classes):
        model.set_classes(worded)
    try:
        model.loaded_state = saved['state']
        if saved['classes'] != list(model.classes):
            model.loaded_state = _with_added_classes(path, saved, model)
        model.restart()
    except (KeyError, RuntimeError) as error:  # Such as the moments of another optimizer.
        model.loaded_state = None
        model.restart()
        raise UserError(f'{path} was adapted with other options. Use the same ones.') from error


@torch.no_grad()
def _with_added_classes(path: PathLike, saved: dict[str, Any], model: Any) -> dict[str, Any]:
    """What holds for any classes: tuned parameters, the images in memory, and the taught labels."""
    model.loaded_state, old = None, saved['state']
    model.restart()
    chain = model.stage_chain if model.keeps_what_it_learns and model.views == 1 else None
    chain = None if model.tunes_image_tower else chain  # Its features may go by more than weights.
    if not (chain or old['parameters']) and model.cumulative:
        raise UserError(f'No class can be added to {path}. Adapt anew, or use the method auto.')
    model.set_state(dict(model.get_state(), parameters=old['parameters']))
    model.value_ranges = old.get('value_ranges', {})
    if chain:
        chain.features = old['stages']['features'].to(model.backbone.device)
        if chain.lessons:
            taught = _lessons_in(saved) or {}
            numbers = torch.tensor([model.classes.index(name) for name in saved['classes']])
            lessons = taught['features'], numbers[taught['labels']]
            features, labels = (part.to(model.backbone.device) for part in lessons)
            chain.lessons.add(features, labels, taught['fingerprints'])
        if len(chain.features) + len(chain.taught_features):
            model.refit_stages()
    added = abridge(repr(name) for name in model.classes if name not in saved['classes'])
    warn(f'Added {added} to the classes of {path}.')
    return model.get_state()


def read_state(path: PathLike) -> dict[str, Any]:
    saved = read_tensors(path, KIND, FORMAT)
    if not _finite(saved['state']):
        raise UserError(f'{path} holds values that are not finite. Use another state.')
    if taught := _lessons_in(saved):  # Older state knows its taught images by their features.
        taught.setdefault('fingerprints', [''] * len(taught['labels']))
    return saved


def taught_in(path: PathLike) -> dict[str, Any] | None:
    """The `features`, `labels`, `fingerprints` and `classes` of a saved state, if it was taught."""
    taught = _lessons_in(saved := read_state(path))
    return dict(taught, classes=saved['classes']) if taught and len(taught['labels']) else None


def _lessons_in(saved: dict[str, Any]) -> dict[str, Any] | None:
    stages = saved['state'].get('stages', {}).get('stages', {}).values()
    return next((stage for stage in stages if {'features', 'labels'} <= stage.keys()), None)


def refuse_losing_labels(path: PathLike, model: Any) -> None:
    """A state may replace a taught one only if it has a label for each of the same images."""
    old = None
    with suppress(UserError):  # Nothing can be had from a damaged file.
        old = taught_in(path) if os.path.isfile(path) else None
    if not old:
        return
    lessons, lost = model.stage_chain and model.stage_chain.lessons, len(old['labels'])
    if lessons:
        # Another model's features equal none of ours, so only the fingerprints can match.
        features = F.pad(old['features'], (0, model.backbone.dim - old['features'].shape[1]))
        labelled = lessons.labels_of(features, old['fingerprints']).cpu() >= 0
        same_task = torch.tensor([name in model.classes for name in old['classes']])[old['labels']]
        lost = int((~(labelled & same_task)).sum())
    if lost:
        raise UserError(
            f'{path} holds taught labels that would be lost ({lost:,}). Load it first, as with '
            '--load-state, or save under another name.'
        )


def _finite(state: dict[str, Any]) -> bool:
    return all(leaf.isfinite().all() for leaf in tree_leaves(state) if torch.is_tensor(leaf))


def _prompt_file(model: Any) -> Any:
    return getattr(model.prompts, 'file', None)  # A user's own prompts need not have one.


def _owner(model: Any) -> dict[str, Any]:
    return dict(
        backbone=model.backbone.identity,
        method=type(model).__name__,
        classes=list(model.classes),
        phrases=model.class_phrases,
        prompts=file.identity if (file := _prompt_file(model)) else {},
        templates=model.prompts.templates,
        options={name: getattr(model, name) for name in model.saved_options},
        stages=model.listed_stages,
    )


def check_owner(path: PathLike, saved: dict[str, Any], owner: dict[str, Any]) -> None:
    """Refuses a state that differs in any key of `owner`, which may have more classes."""
    for key, ours in owner.items():
        theirs = saved.get(key, {} if key in ('phrases', 'prompts') else [])
        if key == 'classes' and set(theirs) < set(ours):
            continue
        if key == 'phrases':
            ours = {name: own for name, own in ours.items() if name in saved['classes']}
        if key == 'backbone':
            if any(theirs[part] != ours[part] for part in ('sha256', 'activation')):
                raise UserError(
                    f'{path} was adapted with another backbone: {theirs["name"]} '
                    f'({theirs["activation"]}, weights {theirs["sha256"][:12]}). Use that one.'
                )
        elif key == 'method' and theirs != ours:
            advice = 'Give the config or --method that it was saved with.'
            raise UserError(f'{path} was adapted with another method, {theirs}. {advice}')
        elif key == 'prompts' and theirs != ours:
            then = f'{saved["prompt_source"]}, as that file was then' if theirs else 'templates'
            raise UserError(f'{path} was adapted with other prompts: {then}. Use those.')
        elif theirs != ours:
            raise UserError(f'{path} was adapted with other {key}: {theirs!r:.200}. Use those.')
