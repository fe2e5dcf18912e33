"""The features of some texts, as a function of the context that replaces some of their tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..blocks import Block, Encoder, attend, first_outputs, is_standard
from .cache import through_cache
from .packing import FIXED, Tree, pack, take
from .sampled_gradient import SAMPLE, SampledGradient

CPU_PIECE_TOKENS = 1024  # Larger activations do not fit the CPU cache.

Pieces = list[tuple[Encoder, int]]  # Encoders for parts of the texts, each with its token count.


class TextEncoder:
    """See `TextTower.encoder`."""

    def __init__(self, text: Any, tokens: Tensor, slots: Tensor, max_tokens: int) -> None:
        self.text, self.tokens, self.slots, self.max_tokens = text, tokens, slots, max_tokens
        self.device = text.clip.logit_scale.device
        self.size = min(max_tokens, CPU_PIECE_TOKENS) if self.device.type == 'cpu' else max_tokens
        if text.packable:
            trees, order = pack(tokens, slots, text.lengths(tokens), self.size)
            self.trees = [tree.to(self.device) for tree in trees]
            self.order = order.to(self.device)

    def __call__(self, context: Tensor) -> Tensor:
        """Under `--fast`, many texts go through quick layers, and their gradient is sampled."""
        if self.text.tuned:
            return self.encode(context)
        if self.text.unmasked and not (context.requires_grad and torch.is_grad_enabled()):
            return self._without_gradient(context)
        if not self.text.fast or len(self.tokens) <= 2 * SAMPLE:
            return self.encode(context)
        encode = partial(self.encode, blocks=self._quick_blocks())
        return SampledGradient.apply(context, encode, self._encoder_of)

    def encode(self, context: Tensor, blocks: list[Block] | None = None) -> Tensor:
        tower = self.text.tower
        if self.text.unmasked:
            return self._join(self._pieces(partial(_unmasked_pass, tower, blocks)), context)
        if not self._packed:
            return self._join(self._pieces(partial(_open_clip_pass, self.text)), context)
        pieces: Pieces = [(partial(_tree_pass, tower, blocks, t), t.weight) for t in self.trees]
        return self._join(pieces, context)[self.order]

    @property
    def _packed(self) -> bool:
        return self.text.packable and not self.text.watched  # A hook may be added at any time.

    def _quick_blocks(self) -> list[Block] | None:
        ours = self._packed or self.text.unmasked
        wanted = self.text.fast and self.device.type == 'cpu' and not self.text.bfloat16
        return self.text.low_precision_blocks if ours and wanted else None

    def _without_gradient(self, context: Tensor) -> Tensor:
        """An unmasked tower is so costly that a few texts repay quick layers and the disk cache."""
        text, tuned = self.text, self.slots != FIXED

        def embed(tokens: Tensor) -> Tensor:
            return text.embedding(tokens.to(self.device))

        fixed = torch.equal(embed(self.tokens[tuned]), context[self.slots[tuned]])
        if not (text.stores_features and fixed and (encoder := text.description())):
            return self.encode(context, self._quick_blocks())
        # The embeddings stand for a text, since a checksum of their whole table would be slow.
        inputs = (embed(tokens).cpu().numpy().tobytes() for tokens in self.tokens)
        return through_cache(
            encoder,
            text.dim,
            inputs,
            lambda rows: self._encoder_of(rows)(context, self._quick_blocks()),
        ).to(self.device)

    def _encoder_of(self, rows: Tensor | list[int]) -> Callable[..., Tensor]:
        return TextEncoder(self.text, self.tokens[rows], self.slots[rows], self.max_tokens).encode

    def _pieces(self, run: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Pieces:
        length = None if self.text.watched else self.text.needed_length(self.tokens)
        texts = torch.stack([self.tokens, self.slots])[..., :length].to(self.device)
        parts = texts.split(max(1, self.size // texts.shape[-1]), dim=1)
        return [(partial(run, *part), part[0].numel()) for part in parts]

    def _join(self, pieces: Pieces, context: Tensor) -> Tensor:
        features = []
        remaining = sum(size for _, size in pieces)
        with torch.autocast(context.device.type, torch.bfloat16, self.text.bfloat16, False):
            for piece, size in pieces:
                # The last pieces are held, since the backward pass frees those first.
                if remaining > max(self.max_tokens, size) and context.requires_grad:
                    features.append(checkpoint(piece, context, use_reentrant=False))
                else:
                    features.append(piece(context))
                remaining -= size
        return torch.cat(features).float()


def _open_clip_pass(text: Any, tokens: Tensor, slots: Tensor, context: Tensor) -> Tensor:
    """Run open_clip's own forward pass, with the context substituted by a hook."""
    if text.embedding is None:
        return text.clip.encode_text(tokens)
    with text.embedding.register_forward_hook(lambda _, __, out: _substitute(out, slots, context)):
        return text.clip.encode_text(tokens)


def _tree_pass(tower: Any, blocks: list[Block] | None, tree: Tree, context: Tensor) -> Tensor:
    x = _substitute(tower.token_embedding(tree.tokens), tree.slots, context)
    x = x + tower.positional_embedding[tree.positions]
    mask, modules = torch.where(tree.visible, 0.0, -torch.inf), tower.transformer.resblocks
    if all(map(is_standard, modules)):
        x = _through_blocks(blocks or list(map(Block.in_float, modules)), tree, x, mask[:, None])
    else:
        x, mask = tree.in_rows(x), mask.repeat_interleave(modules[0].attn.num_heads, dim=0)
        for module in modules:
            x = module(x, attn_mask=mask)
        x = take(tree.at_nodes(x), tree.ends)
    return _projected(tower, x)


def _unmasked_pass(
    tower: Any, blocks: list[Block] | None, tokens: Tensor, slots: Tensor, context: Tensor
) -> Tensor:
    x = _substitute(tower.token_embedding(tokens), slots, context)
    x = x + tower.positional_embedding[: tokens.shape[1]]
    # Without a mask, the order does not matter. We put the pooled token first, as in a ViT.
    x, modules = x.roll(1, dims=1), tower.transformer.resblocks
    for block in (blocks or list(map(Block.in_float, modules)))[:-1]:
        x = block(x)
    return _projected(tower, first_outputs(modules[-1:], x))


def _projected(tower: Any, x: Tensor) -> Tensor:
    x, projection = tower.ln_final(x), tower.text_projection
    if projection is None:
        return x
    return projection(x) if isinstance(projection, nn.Linear) else x @ projection


def _through_blocks(blocks: list[Block], tree: Tree, x: Tensor, mask: Tensor) -> Tensor:
    # On a CPU, the backward pass of attention is ten times slower in bfloat16.
    attention = _attend_in_float32 if x.is_cpu and x.requires_grad else attend
    for block in blocks:
        query, key, value = block.heads(tree.in_rows(block.project(x[None]).squeeze(0)))
        attended = tree.at_nodes(attention(query, key, value, mask.to(query.dtype)))
        if block is blocks[-1]:  # From here on, no token sees another.
            x, attended = take(x, tree.ends), take(attended, tree.ends)
        x = block.add_mlp(block.add_attended(x[None], attended[None])).squeeze(0)
    return x


def _attend_in_float32(*tensors: Tensor) -> Tensor:
    with torch.autocast('cpu', enabled=False):
        return attend(*(tensor.float() for tensor in tensors))


def _substitute(embeddings: Tensor, slots: Tensor, context: Tensor) -> Tensor:
    # We use a one-hot product, because the gradient of `context[slots]` is not deterministic.
    chosen = slots[..., None] == torch.arange(len(context), device=slots.device)
    with torch.autocast(slots.device.type, enabled=False):
        return torch.where(slots[..., None] == FIXED, embeddings, chosen.float() @ context)
