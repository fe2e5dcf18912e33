"""The part of a run's description that a built model can give without a config.

Saved state stores it as it is, and `RunDescription` reads it for a run's record and snapshots.
"""

from typing import TYPE_CHECKING, Any

from ...classes.phrases import phrases_of
from ...registry import parameters
from ...upgrades.old_files import without_safeguards
from ...utils.errors import UserError
from ...utils.files import PathLike

if TYPE_CHECKING:
    from .base import Method


def describe_model(model: 'Method') -> dict[str, Any]:
    """Everything that two models must share for the state of one to be valid in the other."""
    return dict(
        backbone=model.backbone.identity,
        method=type(model).__name__,
        classes=list(model.classes),
        phrases=phrases_of(model.worded_classes),
        prompts=file.identity if (file := prompt_file(model)) else {},
        templates=model.prompts.templates,
        options={name: getattr(model, name) for name in model.saved_options},
        stages=model.stage_chain.listed if model.stage_chain else [],
    )


def prompt_file(model: 'Method') -> Any:
    return getattr(model.prompts, 'file', None)  # A user's own class of prompts may have no file.


def require_state_fits(path: PathLike, saved: dict[str, Any], model: 'Method') -> None:
    """An option that the method has gained since the state was saved counts as its default."""
    defaults = parameters(type(model))
    options = {name: defaults[name] for name in model.saved_options if name in defaults}
    require_same(path, dict(saved, options=options | saved['options']), describe_model(model))


def require_same(path: PathLike, saved: dict[str, Any], description: dict[str, Any]) -> None:
    """Refuse a state that differs in any key of `description`. Added classes are allowed."""
    for key, ours in description.items():
        theirs = saved[key]
        if key == 'classes' and set(theirs) < set(ours):
            continue
        if key == 'stages' and theirs == without_safeguards(ours):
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
