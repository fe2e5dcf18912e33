"""Watching a tower's modules, with hooks and without."""

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

HOOKS = ['forward_hook', 'forward_pre_hook', 'full_backward_hook', 'full_backward_pre_hook']


def seen_by_hooks(module, kind, run):
    """The tensors that a hook of this kind on `module` gets during `run()`."""
    seen = []

    def note(_module, *values):
        seen.extend(v.detach().clone() for v in tree_leaves(values) if torch.is_tensor(v))

    with getattr(module, f'register_{kind}')(note):
        run()
    return seen


def input_shapes(modules, run):
    """What `modules` get during `run()`. A hook of their own would turn the shortcuts off."""
    shapes = []
    with register_module_forward_pre_hook(
        lambda module, inputs: shapes.append(inputs[0].shape) if module in modules else None
    ):
        run()
    return shapes
