"""Saving and restoring the attributes that a method or a stage lists in `remembered`."""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def remember(owner: Any) -> dict[str, Any]:
    return {name: capture(getattr(owner, name)) for name in owner.remembered}


def recall(owner: Any, saved: dict[str, Any]) -> None:
    for name in saved.keys() & set(owner.remembered):
        setattr(owner, name, _restore(getattr(owner, name), saved[name]))


def capture(value: Any) -> Any:
    """A copy of a value's state, on the CPU."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    state = value.state_dict() if hasattr(value, 'state_dict') else value
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to('cpu', copy=True), state)


def _restore(fresh: Any, saved: Any) -> Any:
    if isinstance(fresh, torch.Generator):
        return fresh.set_state(saved)
    if isinstance(fresh, torch.Tensor):
        return saved.to(fresh.device, copy=True)
    if isinstance(fresh, torch.optim.Optimizer):
        # The moments are state. The learning rate is a setting, which the config decides.
        saved = {**fresh.state_dict(), 'state': saved['state']}
    if not hasattr(fresh, 'load_state_dict'):
        return copy.deepcopy(saved)
    fresh.load_state_dict(copy.deepcopy(saved))
    return fresh
