"""open_clip's transformer blocks, without the computations that no feature depends on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import open_clip
import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..utils.errors import require_finite

QUICK_GELU_SLOPE = 1.702
# open_clip 3 has the first of each pair.
ATTENTIONS = nn.MultiheadAttention, open_clip.transformer.Attention
LINEARS = NonDynamicallyQuantizableLinear, nn.Linear
ATTENTION_PARAMETERS = {'in_proj_weight', 'in_proj_bias', 'out_proj.weight', 'out_proj.bias'}

Layer = Callable[[Tensor], Tensor]

Encoder = Callable[[Tensor], Tensor]


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether any module has a hook. Hooks expect open_clip's tensors, so they bar shortcuts."""
    return any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


def norm_parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    kinds = (nn.LayerNorm, nn.BatchNorm2d, nn.GroupNorm, nn.RMSNorm)
    layers = [layer for layer in modules if isinstance(layer, kinds)]
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


def is_standard(block: Any) -> bool:
    """Whether the block is unmodified, so that we can compute its output from its weights."""
    if type(block) is not ResidualAttentionBlock or type(attn := block.attn) not in ATTENTIONS:
        return False
    linears = attn.out_proj, block.mlp.c_fc, block.mlp.c_proj
    parameters = {name for name, _ in attn.named_parameters()}
    return (
        parameters == ATTENTION_PARAMETERS
        and all(type(layer) in LINEARS and layer.bias is not None for layer in linears)
        and not any('forward' in vars(module) for module in block.modules())
    )


@dataclass(eq=False)
class Block:
    """A standard block as separate steps, between which tokens may be merged or dropped."""

    module: Any
    qkv: Layer
    out: Layer
    mlp: Layer

    @classmethod
    def in_float(cls, module: Any) -> Self:
        qkv = partial(F.linear, weight=module.attn.in_proj_weight, bias=module.attn.in_proj_bias)
        return cls(module, qkv, module.attn.out_proj, partial(_feed_forward, module.mlp))

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_mlp(self.add_attended(x, attend(*self.heads(self.project(x)))))

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(self.module.ln_1(x))

    def heads(self, projected: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (rows, heads, tokens, width of a head)."""
        parts = projected.unflatten(-1, (3, self.module.attn.num_heads, -1)).unbind(dim=2)
        return [part.transpose(1, 2) for part in parts]

    def add_attended(self, x: Tensor, attended: Tensor) -> Tensor:
        return x + self.module.ls_1(self.out(attended))

    def add_mlp(self, x: Tensor) -> Tensor:
        return x + self.module.ls_2(self.mlp(self.module.ln_2(x)))


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


def outputs(blocks: Any, x: Tensor) -> Tensor:
    for block in blocks:
        x = Block.in_float(block)(x) if is_standard(block) else block(x)
    return x


def first_outputs(blocks: Any, x: Tensor, bias: Tensor | float = 0) -> Tensor:
    """The output of `blocks` at each row's first token, the only query of the last attention.

    The last block never computes keys or values. We apply their weights to the single query and to
    the attention's output instead. `bias` is added to that block's attention scores.
    """
    if not len(blocks) or not is_standard(last := blocks[-1]):
        return outputs(blocks, x)[:, 0]
    x = outputs(blocks[:-1], x)
    normed, by_head = last.ln_1(x), (3, last.attn.num_heads, -1)
    to_query, to_key, to_value = last.attn.in_proj_weight.unflatten(0, by_head)
    query_bias, _, value_bias = last.attn.in_proj_bias.unflatten(0, by_head)  # Keys need no bias.
    query = torch.einsum('nw,hdw->nhd', normed[:, 0], to_query) + query_bias
    scores = torch.einsum('nhd,hdw->nhw', query * query.shape[-1] ** -0.5, to_key) @ normed.mT
    answer = torch.einsum('nhw,hdw->nhd', (scores + bias).softmax(dim=-1) @ normed, to_value)
    block = Block.in_float(last)
    return block.add_mlp(block.add_attended(x[:, 0], (answer + value_bias).flatten(1)))


def _feed_forward(mlp: Any, x: Tensor) -> Tensor:
    if type(mlp.gelu) is not QuickGELU:
        return mlp(x)
    # x sigmoid(ax) is silu(ax) / a. Both factors are applied where the activations are narrow.
    hidden = F.linear(QUICK_GELU_SLOPE * x, mlp.c_fc.weight, QUICK_GELU_SLOPE * mlp.c_fc.bias)
    narrow = F.linear(F.silu(hidden, inplace=not hidden.requires_grad), mlp.c_proj.weight)
    return mlp.c_proj.bias.to(narrow.dtype).add(narrow, alpha=1 / QUICK_GELU_SLOPE)


def projected(vit: Any, pooled: Tensor) -> Tensor:
    return pooled if vit.proj is None else pooled @ vit.proj


def unit_features(features: Tensor) -> Tensor:
    features = F.normalize(features, dim=-1)
    require_finite(features)  # Finite pixels may overflow on the way.
    return features
