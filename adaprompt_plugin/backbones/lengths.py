"""Whether texts fit a backbone's text tower, told from its tokenizer before any weights load."""

from collections.abc import Sequence

import open_clip

from .text import TextTower
from .weights import Weights, _quiet


def too_long(weights: Weights, texts: Sequence[str]) -> list[bool]:
    try:
        with _quiet():
            tokenizer = open_clip.get_tokenizer(weights.name)
    except Exception:  # Loading the backbone fails in the same way, and says what to do.
        return [False] * len(texts)
    return TextTower(None, tokenizer).overflows(texts).tolist()
