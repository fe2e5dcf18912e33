"""One interface to every kind of open_clip text tower and its tokenizer."""

import os
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import open_clip
import torch
from open_clip.hf_model import ClsPooler, HFTextEncoder, MeanPooler
from open_clip.model import CLIP, CustomTextCLIP
from open_clip.transformer import TextTransformer
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.log import warn
from ..blocks import Block, Encoder, has_hooks, is_standard, norm_parameters
from ..description import Indescribable, describe
from ..fast.quick_blocks import in_bfloat16, in_int8, mismatch, quick_types
from ..fast.towers import REVISION
from .encoding import TextEncoder
from .packing import FIXED

CHECKED_TEXTS = 'a photo of a dog.', 'a blurry sketch of a fire truck.', 'an image of a forest.'
LEAST_TEXT_COSINE = 0.995
SPECIAL_TOKENS = 4  # The most that a tokenizer adds: a start, an end, a language and a space.
MASKED_ENCODERS = ('bert', 'roberta', 'xlm-roberta')
# Backbones may share a tokenizer, and that of transformers keeps a call's length as its state.
_TOKENIZING = threading.Lock()


class TextTower:
    """Runs an open_clip model's text side with some token embeddings replaced by a context."""

    def __init__(self, clip: Any, tokenizer: Any) -> None:
        self.clip = clip
        self.tokenizer = tokenizer
        self.tower = getattr(clip, 'text', clip)
        self.bfloat16 = False
        self.fast = False
        self.stores_features = False  # Whether an unmasked tower keeps fixed texts on disk.

    @property
    def embedding(self) -> nn.Module | None:
        if isinstance(self.tower, HFTextEncoder):
            return self.tower.transformer.get_input_embeddings()
        return getattr(self.tower, 'token_embedding', None)

    @property
    def watched(self) -> bool:
        """Whether any module of the text side has a hook."""
        return has_hooks(self._modules())

    @property
    def tuned(self) -> bool:
        return any(p.requires_grad for m in self._modules() for p in m.parameters(recurse=False))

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
    def packable(self) -> bool:
        """Whether a text's feature is read at its end token, which sees only what came before."""
        standard = type(self.tower) in (CLIP, TextTransformer)
        appends_token = getattr(self.tower, 'cls_emb', None) is not None
        at_end = self._pool_type in ('argmax', 'eos')
        return standard and self._causal and at_end and not appends_token

    @property
    def unmasked(self) -> bool:
        """Whether it is a plain tower like SigLIP's, whose last token reads all, padding too."""
        tower = self.tower
        return (
            (type(self.clip), type(tower)) == (CustomTextCLIP, TextTransformer)
            and self._pool_type == 'last'
            and not (self._causal or tower.use_pad_mask or tower.cls_emb is not None)
            and all(map(is_standard, tower.transformer.resblocks))
            and not self.watched
        )

    @property
    def dim(self) -> int:
        return self.tower.output_dim

    def description(self) -> list[Any] | None:
        """What an unmasked tower's features depend on, besides the embeddings of the tokens."""
        quick = self.fast and [REVISION, str(quick_types(self.tower.transformer.resblocks))]
        numerics = [self.clip.logit_scale.device.type, self.bfloat16, quick, open_clip.__version__]
        try:
            return [describe(self.tower, but='token_embedding'), numerics]
        except Indescribable:
            return None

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

    def tokenize(self, texts: Sequence[str], **options: int) -> Tensor:
        with _TOKENIZING:
            return self.tokenizer(list(texts), **options)

    def overflows(self, texts: Sequence[str]) -> Tensor:
        """Which texts the tokenizer would cut."""
        # No token is shorter than a byte, so most texts need no tokenizing.
        room = self.tokenizer.context_length - SPECIAL_TOKENS
        rows = [row for row, text in enumerate(texts) if len(os.fsencode(text)) > room]
        cut = torch.zeros(len(texts), dtype=torch.bool)
        if rows:
            # With room for one more token, an appended word changes only the texts that fit.
            roomier = partial(self.tokenize, context_length=self.tokenizer.context_length + 1)
            alone, followed = (roomier([texts[row] + end for row in rows]) for end in ('', ' x'))
            cut[rows] = (alone == followed).all(dim=1)
        return cut

    def locate(self, words: str) -> tuple[slice, Tensor]:
        """The token span of `words` at the start of a text, and the embeddings of those tokens."""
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
        return TextEncoder(self, tokens, slots, max_tokens)

    @cached_property
    def low_precision_blocks(self) -> list[Block] | None:
        """The blocks in int8 or bfloat16, or None if they fail our check on a few plain texts."""
        modules = self.tower.transformer.resblocks
        if not all(map(is_standard, modules)) or not (types := quick_types(modules)):
            return None
        make: Any = in_int8 if types[0] is torch.int8 else in_bfloat16
        blocks = list(map(make, modules))
        tokens = self.tokenize(CHECKED_TEXTS)
        encoder = TextEncoder(self, tokens, torch.full_like(tokens, FIXED), tokens.numel())
        encode = partial(encoder.encode, self.locate('')[1])
        if problem := mismatch(partial(encode, blocks), encode(), LEAST_TEXT_COSINE):
            warn(f'--fast keeps the text tower in float, since on quicker layers {problem}.')
        return None if problem else blocks

    def lengths(self, tokens: Tensor) -> Tensor:
        if self._pool_type == 'eos':
            end: Any = getattr(self.tower, 'text_eos_id', getattr(self.tower, 'eos_id', None))
            return (tokens == end).int().argmax(dim=1) + 1
        return tokens.argmax(dim=1) + 1

    def needed_length(self, tokens: Tensor) -> int:
        """The full length, unless both attention and pooling mask the padding."""
        tower = self.tower
        if (
            isinstance(tower, HFTextEncoder)
            and tower.config.model_type in MASKED_ENCODERS
            and isinstance(tower.pooler, MeanPooler | ClsPooler)
        ):
            return int((tokens != tower.config.pad_token_id).any(dim=0).nonzero()[-1]) + 1
        return tokens.shape[1]
