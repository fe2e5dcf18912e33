"""What a method has learnt, as tensors and plain values, and as a file."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UserError
from ..files import PathLike, read_tensors, write_tensors

if TYPE_CHECKING:
    from .base import Method

KIND, FORMAT = 'adapted state', 1


def capture(value: Any) -> Any:
    """A copy of an attribute's state, on the CPU."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    state = value.state_dict() if hasattr(value, 'state_dict') else value
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to('cpu', copy=True), state)


def restore(fresh: Any, saved: Any) -> Any:
    """The attribute `fresh`, put into the state that `capture` took."""
    if isinstance(fresh, torch.Generator):
        return fresh.set_state(saved)
    if isinstance(fresh, torch.Tensor):
        return saved.to(fresh.device, copy=True)
    if isinstance(fresh, torch.optim.Optimizer):
        # The moments are state. The learning rate is a setting, which the config decides.
        fresh.load_state_dict({**fresh.state_dict(), 'state': copy.deepcopy(saved['state'])})
        return fresh
    if hasattr(fresh, 'load_state_dict'):
        fresh.load_state_dict(copy.deepcopy(saved))
        return fresh
    return copy.deepcopy(saved)


def describe(model: 'Method') -> dict[str, Any]:
    """What a state belongs to."""
    return dict(
        method=type(model).__name__,
        backbone=model.backbone.identity,
        classes=list(model.classes),
        templates=model.prompts.templates,
        options={name: getattr(model, name) for name in model.saved_options},
    )


def write_state(path: PathLike, model: 'Method', state: dict[str, Any]) -> None:
    write_tensors(path, dict(kind=KIND, format=FORMAT, **describe(model), state=state))


def read_state(path: PathLike) -> dict[str, Any]:
    saved = read_tensors(path, KIND, FORMAT)
    tensors = [leaf for leaf in tree_leaves(saved['state']) if isinstance(leaf, torch.Tensor)]
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UserError(f'{path} holds values that are not finite. Use another state.')
    return saved


def read_state_for(path: PathLike, model: 'Method') -> dict[str, Any]:
    """The state in `path`, unless it was adapted with something other than `model` has."""
    saved, ours = read_state(path), describe(model)
    theirs, own = saved['backbone'], ours.pop('backbone')
    if any(theirs[key] != own[key] for key in ('sha256', 'activation')):
        raise UserError(
            f'{path} was adapted with another backbone: {theirs["name"]} '
            f'({theirs["activation"]}, weights {theirs["sha256"][:12]}). Use that one.'
        )
    check_match(path, saved, ours)
    if saved['state']['parameters'].keys() != model.tuned_parameters().keys():
        raise UserError(f'{path} and this model tune different parameters. Use the same options.')
    return saved['state']


def check_match(path: PathLike, saved: dict[str, Any], ours: dict[str, Any]) -> None:
    """Refuses a state that differs in any key of `ours`."""
    for key in ours:
        if saved[key] == ours[key]:
            continue
        if key == 'method':
            advice = 'Give the config or --method that it was saved with.'
            raise UserError(f'{path} was adapted with another method, {saved[key]}. {advice}')
        raise UserError(f'{path} was adapted with other {key}: {saved[key]!r:.200}. Use those.')
