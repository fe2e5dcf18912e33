"""Text features from token embeddings, for every kind of open_clip text tower."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from open_clip.hf_model import ClsPooler, HFTextEncoder, MeanPooler
from open_clip.model import CLIP
from open_clip.transformer import TextTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import UserError
from ..log import warn
from .blocks import has_hooks, norm_parameters, outputs_at
from .packing import FIXED, Packs, pack
from .quick_blocks import QuickBlock, fault_of, quick_types
from .sampled_gradient import SAMPLE, SampledGradient

CPU_PIECE_TOKENS = 1024  # Larger activations fall out of the cache.
CHECKED_TEXTS = 'a photo of a dog.', 'a blurry sketch of a fire truck.', 'an image of a forest.'
LEAST_TEXT_COSINE = 0.995
MASKED_ENCODERS = ('bert', 'roberta', 'xlm-roberta')

Encoder = Callable[[Tensor], Tensor]
# Each encodes some of the texts, in so many tokens.
Pieces = list[tuple[Callable[..., Tensor], int]]


class TextTower:
    """Runs an open_clip model's text side with some token embeddings replaced by a context."""

    def __init__(self, clip: Any, tokenizer: Any) -> None:
        self.clip = clip
        self.tokenizer = tokenizer
        self.tower = getattr(clip, 'text', clip)
        self.bfloat16 = False
        self.fast = False

    @property
    def embedding(self) -> nn.Module | None:
        if isinstance(self.tower, HFTextEncoder):
            return self.tower.transformer.get_input_embeddings()
        return getattr(self.tower, 'token_embedding', None)

    @property
    def watched(self) -> bool:
        """Whether any module of the text side has a hook."""
        return has_hooks(self._modules())

    def norm_parameters(self) -> list[nn.Parameter]:
        return norm_parameters(self._modules())

    def _modules(self) -> list[nn.Module]:
        parts = (part for name, part in self.clip.named_children() if name != 'visual')
        return [module for part in parts for module in part.modules()]

    @property
    def _pool_type(self) -> str | None:
        return getattr(self.tower, 'text_pool_type', getattr(self.tower, 'pool_type', None))

    @property
    def _causal(self) -> bool:
        return getattr(self.tower, 'attn_mask', None) is not None

    @property
    def _packable(self) -> bool:
        """Whether a text's feature is read at its end token, which sees only what came before."""
        standard = type(self.tower) in (CLIP, TextTransformer)
        appends_token = getattr(self.tower, 'cls_emb', None) is not None
        at_end = self._pool_type in ('argmax', 'eos')
        return standard and self._causal and at_end and not appends_token

    def require_tunable(self) -> None:
        if self.embedding is None:
            reason = 'it has no token embeddings'
        elif self._causal and self._pool_type == 'first':
            reason = 'it pools at a first token that never sees the prompt'
        else:
            return
        raise UserError(
            f'The text tower of {type(self.clip).__name__} ({type(self.tower).__name__}) cannot '
            f'be tuned: {reason}. Choose another backbone, or a method with fixed prompts.'
        )

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        return self.tokenizer(list(texts))

    def overflows(self, texts: Sequence[str]) -> Tensor:
        """Which texts the tokenizer would cut."""
        # Given one more place, a text that fits shows an added word. One that is cut does not.
        roomier = partial(self.tokenizer, context_length=self.tokenizer.context_length + 1)
        return (roomier(list(texts)) == roomier([f'{text} x' for text in texts])).all(dim=1)

    def locate(self, words: str) -> tuple[slice, Tensor]:
        """Where `words` stand in a text that starts with them, and their token embeddings."""
        # A text ends where its tokens first differ from those of the same text with a word added.
        # Comparing two different words would not do: SentencePiece may begin both with a space.
        empty, one_word, alone, followed = self.tokenize(['', 'x', words, f'{words} x'])
        differences = (alone != followed).nonzero()
        if not len(differences):
            raise UserError(f'The template starting {words[:40]!r} is too long. Shorten it.')
        span = slice(int((empty != one_word).nonzero()[0]), int(differences[0]))
        if self.embedding is None:
            return slice(0, 0), torch.empty(0, 0)
        return span, self.embedding(alone[span].to(self.clip.logit_scale.device)).detach()

    def encoder(self, tokens: Tensor, slots: Tensor, max_tokens: int) -> Encoder:
        """A function from a context to the features of `tokens` (texts, length).

        A token takes the embedding `context[slot]` unless its slot is FIXED. Activations are held
        for at most `max_tokens` tokens; the backward pass computes the others again.
        """
        exact = self._exact_encoder(tokens, slots, max_tokens)
        return partial(self._exact_or_fast, exact, tokens, slots, max_tokens)

    def _exact_or_fast(
        self, exact: Any, tokens: Tensor, slots: Tensor, max_tokens: int, context: Tensor
    ) -> Tensor:
        """Under `--fast`, many texts go through quick layers, and their gradient is sampled."""
        many = self.fast and len(tokens) > 2 * SAMPLE
        if not many or any(p.requires_grad for m in self._modules() for p in m.parameters(False)):
            return exact(context)
        return SampledGradient.apply(
            context,
            partial(exact, rough=context.device.type == 'cpu'),
            lambda rows: self._exact_encoder(tokens[rows], slots[rows], max_tokens),
        )

    @cached_property
    def _rough_blocks(self) -> Any:
        """On quick layers if those suit the tower, and keep the features of some plain texts."""
        plain = self.tower.transformer.resblocks
        if not (types := quick_types(self.tower.transformer)):
            return plain
        make = QuickBlock.in_int8 if types[0] is torch.int8 else QuickBlock.in_bfloat16
        blocks = [make(block) for block in plain]
        tokens = self.tokenize(CHECKED_TEXTS)
        (packs,) = pack(tokens, torch.full_like(tokens, FIXED), self._lengths(tokens), 1024)
        encode = partial(self._packed, packs, self.locate('')[1])
        if problem := fault_of(partial(encode, blocks), encode(), LEAST_TEXT_COSINE):
            warn(f'--fast keeps the text tower in float, since on quicker layers {problem}.')
        return plain if problem else blocks

    def _exact_encoder(self, tokens: Tensor, slots: Tensor, max_tokens: int) -> Encoder:
        device = self.clip.logit_scale.device
        size = min(max_tokens, CPU_PIECE_TOKENS) if device.type == 'cpu' else max_tokens
        packed: Pieces = []
        if self._packable:
            for packs in pack(tokens, slots, self._lengths(tokens), size):
                packed.append((partial(self._packed, packs.to(device)), packs.tokens.numel()))
        return partial(self._encode, packed, partial(self._pieces, tokens, slots, size), max_tokens)

    def _pieces(self, tokens: Tensor, slots: Tensor, size: int) -> Pieces:
        """The texts for open_clip's own pass, about `size` tokens at a time."""
        length = tokens.shape[1] if self.watched else self._needed_length(tokens)
        texts = torch.stack([tokens, slots])[..., :length].to(self.clip.logit_scale.device)
        parts = texts.split(max(1, size // length), dim=1)
        return [(partial(self._plain, *part), part[0].numel()) for part in parts]

    def _encode(
        self,
        packed: Pieces,
        plain: Callable[[], Pieces],
        held: int,
        context: Tensor,
        rough: bool = False,
    ) -> Tensor:
        # Chosen at each call, since a hook may be added at any time.
        pieces = packed if packed and not self.watched else plain()
        if rough and pieces is packed and not self.bfloat16:
            pieces = [(partial(piece, blocks=self._rough_blocks), size) for piece, size in pieces]
        features = []
        remaining = sum(size for _, size in pieces)
        with torch.autocast(context.device.type, torch.bfloat16, self.bfloat16, False):
            for piece, size in pieces:
                # The last pieces are held, since the backward pass frees those first.
                if remaining > max(held, size) and context.requires_grad:
                    features.append(checkpoint(piece, context, use_reentrant=False))
                else:
                    features.append(piece(context))
                remaining -= size
        return torch.cat(features).float()

    def _lengths(self, tokens: Tensor) -> Tensor:
        if self._pool_type == 'eos':
            end: Any = getattr(self.tower, 'text_eos_id', getattr(self.tower, 'eos_id', None))
            return (tokens == end).int().argmax(dim=1) + 1
        return tokens.argmax(dim=1) + 1

    def _needed_length(self, tokens: Tensor) -> int:
        """The full length, unless both attention and pooling mask the padding."""
        tower = self.tower
        if (
            isinstance(tower, HFTextEncoder)
            and tower.config.model_type in MASKED_ENCODERS
            and isinstance(tower.pooler, MeanPooler | ClsPooler)
        ):
            return int((tokens != tower.config.pad_token_id).any(dim=0).nonzero()[-1]) + 1
        return tokens.shape[1]

    def _plain(self, tokens: Tensor, slots: Tensor, context: Tensor) -> Tensor:
        """open_clip's own pass."""
        if self.embedding is None:
            return self.clip.encode_text(tokens)
        with self.embedding.register_forward_hook(
            lambda _, __, out: _substitute(out, slots, context)
        ):
            return self.clip.encode_text(tokens)

    def _packed(self, packs: Packs, context: Tensor, blocks: Any = None) -> Tensor:
        """open_clip's own layers over many texts a row, which the mask keeps apart."""
        tower = self.tower
        x = _substitute(tower.token_embedding(packs.tokens), packs.slots, context)
        x = x + tower.positional_embedding[packs.positions]
        heads = tower.transformer.resblocks[0].attn.num_heads
        mask = torch.where(packs.visible, 0.0, -torch.inf).repeat_interleave(heads, dim=0)
        x = tower.ln_final(outputs_at(packs.ends, blocks or tower.transformer.resblocks, x, mask))
        projection = tower.text_projection
        if projection is None:
            return x
        return projection(x) if isinstance(projection, nn.Linear) else x @ projection


def _substitute(embeddings: Tensor, slots: Tensor, context: Tensor) -> Tensor:
    # A one-hot product, not `context[slots]`, whose gradient is summed in no fixed order.
    chosen = slots[..., None] == torch.arange(len(context), device=slots.device)
    with torch.autocast(slots.device.type, enabled=False):
        return torch.where(slots[..., None] == FIXED, embeddings, chosen.float() @ context)
