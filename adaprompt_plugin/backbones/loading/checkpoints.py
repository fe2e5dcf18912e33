"""Converting a checkpoint to the form that open_clip loads. We go by content, not by suffix."""

import json
import pickle
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from ...utils.errors import UserError
from ...utils.files import digest
from .transformers_weights import are_transformers_names, converted

NESTED_UNDER = ('state_dict', 'model_state_dict', 'model', 'module')  # In a training checkpoint.
WRAPPERS = ('module', '_orig_mod')  # Added to names by DataParallel and by torch.compile.
INDEX = '.index.json'  # It lists the shards of a model that transformers saved in several files.
SHARD = re.compile(r'-\d+-of-\d+(?=\.\w+$)')
OPENAI_EXTRAS = ('input_resolution', 'context_length', 'vocab_size')  # In its original files.
OPENAI_SIGNATURES = {
    '3a74b78f4a1459c8',  # RN50
    '32e3d19aeb83c22f',  # ViT-B/32
    '76157419a1609dd8',  # ViT-B/16
    '1a889bcaa36b9355',  # ViT-L/14
}


class Contents(NamedTuple):
    shapes: Mapping[str, torch.Size]
    from_transformers: bool
    from_openai: bool


@contextmanager
def loadable(path: Path) -> Iterator[tuple[str, Contents]]:
    """A path to give to open_clip, and what the file's tensors tell of the model."""
    suffix = _true_suffix(path)
    with tempfile.TemporaryDirectory() as folder:
        stored = {} if suffix == '.npz' else _read(path, suffix)
        plain = _plain(stored)
        foreign = are_transformers_names(plain)
        plain = converted(plain) if foreign else plain
        shapes = {key: value.shape for key, value in plain.items() if torch.is_tensor(value)}
        contents = Contents(shapes, foreign, _are_openais(plain))
        plain = {key: value for key, value in plain.items() if key not in OPENAI_EXTRAS}
        native = [key.removeprefix('module.') for key in stored.get('state_dict', stored)]
        if native != list(plain) or suffix == INDEX:
            path = Path(folder, 'weights.pt')
            torch.save(plain, path)
        elif path.suffix != suffix:
            (link := Path(folder, f'weights{suffix}')).symlink_to(path)
            path = link
        del stored, plain  # open_clip reads its own copy.
        yield str(path), contents


def whole_of(path: Path) -> Path:
    """The index that a shard belongs to. Any other file is whole by itself."""
    index = path.with_name(SHARD.sub('', path.name) + INDEX)
    return index if SHARD.search(path.name) and index.is_file() else path


def parts_of(path: Path) -> list[Path]:
    """The shards that an index lists."""
    if not path.name.endswith(INDEX):
        return []
    try:
        names = set(json.loads(path.read_bytes())['weight_map'].values())
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f'{path} lists no files of weights. Save the model again.') from error
    parts = [path.with_name(Path(name).name) for name in sorted(names)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise UserError(f'{path.parent} lacks {missing[0]}. Copy all of the model there.')
    return parts


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    return _plain(_read(path, _true_suffix(path)))


def _plain(stored: dict) -> dict:
    weights = next((stored[key] for key in NESTED_UNDER if key in stored), stored)
    return {_unwrapped(key): tensor for key, tensor in weights.items()}


def _are_openais(weights: Mapping[str, torch.Tensor]) -> bool:
    return all(key in weights for key in OPENAI_EXTRAS) or signature(weights) in OPENAI_SIGNATURES


def signature(weights: Mapping[str, torch.Tensor]) -> str:
    """A digest of each matrix's first values, which is the same in float32 and in float16."""
    matrices = {key: t for key, t in weights.items() if torch.is_tensor(t) and t.ndim > 1}
    return digest({key: t.flatten()[:4].half().tolist() for key, t in matrices.items()})


def _true_suffix(path: Path) -> str:
    if path.name.endswith(INDEX):
        return INDEX
    with path.open('rb') as file:
        start = file.read(64)
    if start.startswith((b'version https://git-lfs', b'<')) and b'\0' not in start:
        raise UserError(f'{path} is a Git LFS pointer or a web page. Download the weights again.')
    if start[8:9] == b'{':
        return '.safetensors'
    if start.startswith(b'PK'):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if all(name.endswith('.npy') for name in names):
            return '.npz'
        if any(name.endswith('/constants.pkl') for name in names):
            raise UserError(
                f"{path} is a TorchScript program, which is not run. For OpenAI's weights, pass "
                '--pretrained openai. Else save its weights: '
                "torch.save(torch.jit.load(FILE, 'cpu').state_dict(), 'weights.pt')"
            )
    return path.suffix if path.suffix in ('.bin', '.pth') else '.pt'


def _read(path: Path, suffix: str) -> dict:
    if suffix == INDEX:
        return {key: value for part in parts_of(path) for key, value in read_weights(part).items()}
    if suffix == '.safetensors':
        return load_file(path)
    try:
        with path.open('rb') as file:  # Given a path, torch would choose a loader by its suffix.
            return torch.load(file, map_location='cpu', weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f'{path} is damaged, or holds Python objects, which are not unpickled. Save the '
            "weights alone: torch.save(model.state_dict(), 'weights.pt')"
        ) from error


def _unwrapped(key: str) -> str:
    while key.partition('.')[0] in WRAPPERS:
        key = key.partition('.')[2]
    return key.replace('._orig_mod.', '.')
