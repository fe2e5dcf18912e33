"""What a tower computes, as plain values, so that its stored features can go by a name."""

import enum
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..utils.files import digest

OURS = __name__.partition('.')[0]
LIBRARIES = {OURS, 'torch', 'torchvision', 'timm', 'open_clip', 'mmengine', 'mmcv', 'mmpretrain'}
PLAIN = (bool, int, float, str, type(None), enum.Enum, np.generic, torch.dtype)
# What a subclass does in these shows in its tower, or has no bearing on the features.
HARMLESS_OVERRIDES = {'__init__', 'split'}


class Indescribable(Exception):
    """A user's code takes part. It may read anything, such as its options, globals or files."""


def package_of(thing: Any) -> str:
    return str(getattr(thing, '__module__', '')).partition('.')[0]


def describe(tower: nn.Module, tensors: bool = True) -> str:
    """A digest of every layer's type, settings and tensors, as they are now."""
    layers = {}
    for path, layer in tower.named_modules(remove_duplicate=False):
        require_stock_code(layer)
        # Children have their own turn, and hooks on state dicts take no part in a forward pass.
        own = {k: v for k, v in vars(layer).items() if k != '_modules' and 'state_dict' not in k}
        layers[path] = [type(layer).__qualname__, _plain(own, tensors)]
    return digest(list(layers.items()))


def require_stock_code(module: nn.Module, but: str = '') -> None:
    """No subclass of a user's, nor the instance itself, may replace a library's method."""
    classes = type(module).__mro__[:-1]
    stock = [cls for cls in classes if package_of(cls) in LIBRARIES]
    for owner in (module, *(cls for cls in classes if cls not in stock)):
        for name, value in vars(owner).items():
            is_code = callable(value) or hasattr(value, '__get__')
            replaces = name not in ('__dict__', '__weakref__') and any(
                name in vars(c) for c in stock
            )
            if is_code and replaces and name not in (*HARMLESS_OVERRIDES, but):
                raise Indescribable(f'{type(module).__name__} has its own {name}')


def _plain(value: Any, tensors: bool) -> Any:
    if isinstance(value, PLAIN):
        return repr(value)
    if type(value) in (torch.Tensor, nn.Parameter):
        if not tensors:
            return None
        # Version counters would be quicker, but miss a change by way of `.data`.
        data = value.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy().data
        return [str(value.dtype), list(value.shape), zlib.crc32(data)]
    if isinstance(value, Mapping):
        return {str(key): _plain(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        items = sorted(value, key=repr) if isinstance(value, set) else value
        return [_plain(item, tensors) for item in items]
    if isinstance(value, partial):
        return _plain([value.func, value.args, value.keywords], tensors)
    name = getattr(value, '__qualname__', '<')
    if package_of(value) in LIBRARIES and '<' not in name:  # Closures and lambdas are '<...>'.
        return f'{value.__module__}.{name}'
    raise Indescribable(f'the image tower holds a {type(value).__name__}')
