"""The wrapper around a method's own code, which checks its inputs and outputs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.devices import exact_float32
from ...utils.errors import NotFinite, UserError, memory_bounded_by, require_finite

if TYPE_CHECKING:
    from .base import Method


@contextmanager
def in_float32(model: 'Method', learn: bool = False) -> Iterator[None]:
    """Compute in float32, whichever modes of autograd and autocast are on outside."""
    device = model.backbone.device
    with (
        explain_memory(model),
        torch.inference_mode(False),
        torch.set_grad_enabled(learn),
        torch.autocast(device.type, enabled=False),
        exact_float32(device),
    ):
        yield


def guarded(
    model: 'Method', function: Callable[[Tensor], Tensor], inputs: Any, learn: bool
) -> Tensor:
    """Call `function` in float32 on a checked copy of `inputs`, and check its logits."""
    require_classes(model)
    with in_float32(model, learn):
        inputs = checked_inputs(model, inputs)
        if not len(inputs):
            return torch.empty(0, len(model.classes), device=model.backbone.device)
        try:
            logits = function(inputs).detach()
            require_finite(logits.amax(dim=-1) if logits.numel() else logits)
        except NotFinite as error:
            with torch.no_grad():  # The batch may be at fault, and not the method.
                require_finite(model.classify_untouched(inputs))
            advice = (
                'Lower model.optimizer.lr' if model.tuned_parameters.named else 'Check its options'
            )
            name = type(model).__name__
            raise NotFinite(f'{name} has diverged: its values are not finite. {advice}.') from error
        return logits


def checked_inputs(model: 'Method', inputs: Any) -> Tensor:
    """A checked copy of a batch, in the form that the method's own code expects."""
    inputs = torch.as_tensor(inputs).detach().to(model.backbone.device, copy=True)
    return (_checked_pixels if model.tunes_image_tower else _unit_features)(model, inputs)


def require_classes(model: 'Method') -> None:
    if not model.classes:
        raise UserError('The model has no classes: call set_classes(), or add AdaptationHook.')


def explain_memory(model: 'Method') -> AbstractContextManager[None]:
    if model.tunes_image_tower or not model.prompts.context.requires_grad:
        return memory_bounded_by('--batch-size, or name fewer classes')
    setting = f'model.prompts.max_tokens (now {model.prompts.max_tokens}) with --cfg-options'
    return memory_bounded_by(setting)


def _checked_pixels(model: 'Method', pixels: Tensor) -> Tensor:
    if pixels.is_floating_point():
        require_finite(pixels.float())
    if pixels.ndim != 4:
        raise UserError(
            f'{type(model).__name__} tunes the image tower, so it takes pixels '
            f'(batch, 3, height, width), not features {tuple(pixels.shape)}.'
        )
    return pixels


def _unit_features(model: 'Method', features: Tensor) -> Tensor:
    """(batch, dim), or (batch, views, dim) for a method that takes more than one view."""
    require_finite(features := features.float())
    shape, dim = tuple(features.shape), model.backbone.dim
    if features.ndim not in (2, 3) or shape[-1] != dim:
        raise UserError(f'Features are (batch, {dim}) or (batch, views, {dim}), not {shape}.')
    largest = features.abs().amax(dim=-1, keepdim=True).clamp(min=torch.finfo().tiny)
    features = F.normalize(features / largest, dim=-1)  # Scaling first avoids overflow.
    features = features if features.ndim == 3 else features[:, None]
    return features if model.views > 1 else features[:, 0]
