"""What a method has learnt, as tensors and plain values, and as a file."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..errors import UserError, abridge
from ..files import PathLike, read_tensors, write_tensors
from ..log import warn
from ..remembering import capture, recall, remember
from .guard import require_classes

# Format 2 adds stages, phrases and TDA's compact caches. Without any, a state is written as 1.
KIND, FORMAT = 'adapted state', 2


def state_of(model: Any) -> dict[str, Any]:
    require_classes(model)
    state = dict(parameters=capture(model.tuned_parameters()), remembered=remember(model))
    stages = dict(stages=model.stage_chain.state_dict(), format=2) if model.stage_chain else {}
    return {**state, 'updates': model.updates, 'format': model.state_format, **stages}


def recall_state(model: Any, state: dict[str, Any]) -> None:
    """All but the parameters, which a reset may keep."""
    state = model.upgrade_state(state)
    recall(model, state['remembered'])
    if model.stage_chain:
        model.stage_chain.load_state_dict(state['stages'])


def write_state(path: PathLike, model: Any) -> None:
    if not _finite(state := model.get_state()):
        name = type(model).__name__
        raise UserError(f'{name} has diverged, so {path} is not written. Check its options.')
    version = FORMAT if model.class_phrases else state.get('format', 1)
    about = dict(kind=KIND, format=version, settings=model.config_settings, **_owner(model))
    if file := _prompt_file(model):
        about['prompt_source'] = file.source
    if model.backbone.fast:
        about['fast'] = True
    write_tensors(path, dict(about, state=state))


def load_state(path: PathLike, model: Any) -> None:
    require_classes(model)
    check_owner(path, saved := read_state(path), _owner(model))
    if saved['state']['parameters'].keys() != model.tuned_parameters().keys():
        raise UserError(f'{path} and this model tune different parameters. Use the same options.')
    try:
        model.loaded_state = saved['state']
        if saved['classes'] != list(model.classes):
            model.loaded_state = _with_added_classes(path, saved, model)
        model.restart()
    except (KeyError, RuntimeError) as error:  # Such as the moments of another optimizer.
        model.loaded_state = None
        model.restart()
        raise UserError(f'{path} was adapted with other options. Use the same ones.') from error
    taught = model.stage_chain and len(model.stage_chain.taught_features)
    if taught and saved.get('fast', False) != model.backbone.fast:
        warn(
            f'{path} was taught {"without" if model.backbone.fast else "with"} --fast. Its lessons '
            'hold, but its taught images are not recognised. Use the same flag, or teach again.'
        )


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
    if chain:
        chain.features = old['stages']['features'].to(model.backbone.device)
        if chain.lessons:
            taught = old['stages']['stages']['TaughtLabels']
            numbers = torch.tensor([model.classes.index(name) for name in saved['classes']])
            lessons = taught['features'], numbers[taught['labels']]
            chain.lessons.add(*(part.to(model.backbone.device) for part in lessons))
        if len(chain.features) + len(chain.taught_features):
            model.refit_stages()
    added = abridge(repr(name) for name in model.classes if name not in saved['classes'])
    warn(f'Added {added} to the classes of {path}.')
    return model.get_state()


def read_state(path: PathLike) -> dict[str, Any]:
    saved = read_tensors(path, KIND, FORMAT)
    if not _finite(saved['state']):
        raise UserError(f'{path} holds values that are not finite. Use another state.')
    return saved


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
