"""Float32 linear layers through oneDNN, on the processors where torch's own choice is slow.

torch gives float32 products to MKL, which uses AVX-512 only on Intel's processors. On AMD's, from
Zen 4 on, oneDNN does the same arithmetic up to twice as fast.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .threads import is_observed

LEAST_WIDTH = 256  # For a narrower layer, preparing the kernel takes longer than it saves.


def mkl_is_slow() -> bool:
    # torch does not name the maker, but nearly all of Intel's with bfloat16 have AMX too.
    like_zen = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return like_zen and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the quicker library. oneDNN's has no gradient, and ignores autocast."""
    tensors = [tensor for tensor in (input, weight, bias) if tensor is not None]
    suited = (
        all(type(t) in (Tensor, torch.nn.Parameter) and t.dtype is torch.float32 for t in tensors)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        and not torch.is_autocast_enabled('cpu')
        and input.is_cpu
        and min(input.ndim, weight.ndim) > 1
        and input.shape[-1] >= LEAST_WIDTH
        and input.numel()
    )
    if suited and mkl_is_slow():
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, 'none', [], '')
    return F.linear(input, weight, bias)


def quick_linears() -> AbstractContextManager[Any]:
    """Inside this, any model's `F.linear` is `linear`."""
    return _Redirection() if mkl_is_slow() and not is_observed() else nullcontext()


class _Redirection(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (linear if func is F.linear else func)(*args, **kwargs or {})
