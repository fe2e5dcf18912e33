"""The parameters that a method tunes: their initial values, their optimizer and its steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...registry import OPTIMIZERS, build
from ...utils.errors import UserError, first_line, require_finite, require_number
from ...utils.remembering import capture


class TunedParameters:
    """The parameters of `model` that require a gradient when this object is made."""

    def __init__(self, model: nn.Module) -> None:
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.first_values = self.values()
        self.loaded_values: dict[str, Tensor] | None = None

    def values(self) -> dict[str, Tensor]:
        return capture(self.named)

    @torch.no_grad()
    def assign(self, values: dict[str, Tensor]) -> None:
        for name, parameter in self.named.items():
            parameter.copy_(values[name])

    def rewind(self) -> None:
        """Go back to the values of a loaded state, or else to the first ones."""
        self.assign(self.loaded_values or self.first_values)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        tuned = self.values()
        self.assign(self.first_values)
        try:
            yield
        finally:
            self.assign(tuned)

    def build_optimizer(self, cfg: dict[str, Any]) -> torch.optim.Optimizer:
        check_optimizer(cfg, next(iter(self.named.values()), torch.zeros(1)).shape)
        return build(OPTIMIZERS, cfg, params=list(self.named.values()))

    def descend(self, loss: Tensor | None, optimizer: torch.optim.Optimizer) -> bool:
        """Take a step unless the gradient is not finite. Return whether a step was taken."""
        if loss is not None:
            loss.backward()
        gradients = [p.grad for p in self.named.values() if p.grad is not None]
        if finite := bool(torch.nn.utils.get_total_norm(gradients).isfinite()):
            optimizer.step()
        optimizer.zero_grad()
        require_finite(torch.nn.utils.get_total_norm(list(self.named.values())))
        return finite


@torch.inference_mode(False)
def check_optimizer(cfg: dict[str, Any], shape: Sequence[int] = (1, 1)) -> None:
    """Try one step, to refuse optimizers that need sparse gradients, a closure or many ranks."""
    require_number('optimizer.lr', cfg.get('lr', 0))
    parameter = nn.Parameter(torch.zeros(*shape))
    parameter.grad = torch.ones(*shape)
    try:
        build(OPTIMIZERS, cfg, params=[parameter]).step()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f'Cannot use the optimizer {cfg["type"]}: {first_line(error).rstrip(".")}. '
            'Check its options, or choose another, such as AdamW.'
        ) from error
