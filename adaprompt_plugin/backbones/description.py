"""Hashes of what a tower computes, which go into the key of its cached features."""

import enum
import hashlib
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
# Overriding these is safe: the effect shows in the tower, or does not reach the features.
HARMLESS_OVERRIDES = {'__init__', 'split'}


class Indescribable(Exception):
    """The tower runs a user's code, whose result may depend on things that we cannot hash."""


def package_of(thing: Any) -> str:
    return str(getattr(thing, '__module__', '')).partition('.')[0]


def describe(tower: nn.Module, tensors: bool = True, but: str | None = None) -> str:
    """A digest of every layer's type, settings and tensors, as they are now.

    The tensors of the layer whose path is `but` are left out.
    """
    layers = {}
    for path, layer in tower.named_modules(remove_duplicate=False):
        require_stock_code(layer)
        # Children are visited separately, and state dict hooks do not affect a forward pass.
        own = {k: v for k, v in vars(layer).items() if k != '_modules' and 'state_dict' not in k}
        layers[path] = [type(layer).__qualname__, _plain(own, tensors and path != but)]
    return digest(list(layers.items()))


def require_stock_code(module: nn.Module, but: str = '') -> None:
    """Raise Indescribable if a user's subclass, or the instance, replaces a library method."""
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


def weights_fingerprint(clip: nn.Module) -> dict[str, Any]:
    """A checksum of the weights and their activation, independent of the file's location."""
    checksum = hashlib.sha256()
    for key, tensor in sorted(clip.state_dict().items()):
        checksum.update(key.encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
    quick_gelu = any(type(layer).__name__ == 'QuickGELU' for layer in clip.modules())
    return dict(sha256=checksum.hexdigest(), activation='QuickGELU' if quick_gelu else 'GELU')
