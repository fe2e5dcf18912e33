"""A tokenizer from the Hugging Face hub, read from the folder that its files are cached in.

Given a repository's name, transformers first asks for its config.json, which the repositories of
open_clip lack. Offline or behind a mirror, it cannot tell that from a lost connection, and fails.
"""

import gc
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import open_clip
from huggingface_hub import snapshot_download
from tqdm import tqdm

FILES = [
    *('config.json', 'tokenizer*', 'special_tokens_map.json', 'added_tokens.json'),
    *('vocab.*', 'merges.txt', 'bpe.codes', '*.model', '*.spm'),
]


class _NoBar(tqdm):
    """The hub would show a progress bar even when every file is cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **dict(options, disable=True))


def hub_tokenizer(text_cfg: dict[str, Any], context_length: int | None = None) -> Any:
    """The tokenizer that `open_clip.get_tokenizer` makes for a text tower with this config."""
    usual_length = text_cfg.get('context_length', open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH)
    options = dict(
        text_cfg.get('tokenizer_kwargs') or {},
        context_length=context_length or usual_length,
        tokenizer_mode=text_cfg.get('tokenizer_mode'),
        trust_remote_code=False,
    )
    if Path(source := text_cfg['hf_tokenizer_name']).is_dir():
        return open_clip.tokenizer.HFTokenizer(source, **options)
    folder = snapshot_download(source, allow_patterns=FILES, tqdm_class=_NoBar)
    return _of_snapshot(folder, json.dumps(options))


@lru_cache(maxsize=1)
def _of_snapshot(folder: str, options: str) -> Any:
    """A run needs the tokenizer twice, since it checks the class names before the weights load."""
    collecting = gc.isenabled()
    gc.disable()  # SigLIP 2's file holds half a million lists, which set off many collections.
    try:
        return open_clip.tokenizer.HFTokenizer(folder, **json.loads(options))
    finally:
        if collecting:
            gc.enable()
