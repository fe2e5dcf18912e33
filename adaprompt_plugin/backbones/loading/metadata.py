"""What open_clip's tags, and the config files beside a checkpoint, say about its weights."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import open_clip

from ...utils.errors import UserError, abridge
from .checkpoints import parts_of
from .transformers_folder import CONFIG as SAVED
from .transformers_folder import SavedModel

LOCAL, HUB = 'local-dir:', 'hf-hub:'
CONFIG = 'open_clip_config.json'
QUICK_GELU = '-quickgelu'
PREPROCESS_KEYS = ('mean', 'std', 'interpolation', 'resize_mode', 'fill_color')
USUAL_TAGS = ('openai', 'webli')  # The original weights of CLIP and of SigLIP.
USUAL_STEMS = ('open_clip_model', 'open_clip_pytorch_model', 'model', 'pytorch_model')


def is_transformers_folder(folder: Path) -> bool:
    return (folder / SAVED).is_file() and not (folder / CONFIG).is_file()


def check_folder(folder: Path) -> None:
    if is_transformers_folder(folder):
        parts_of(SavedModel.read(folder).weights())
        return
    if not (folder / CONFIG).is_file():
        raise UserError(f'{LOCAL}{folder} has no {CONFIG}, nor a {SAVED}. Check the path.')
    # open_clip takes a usual name, or else the first file, with safetensors before the others.
    safe = sorted(folder.glob('[!.]*.safetensors'))
    others = sorted([*folder.glob('[!.]*.bin'), *folder.glob('[!.]*.pth')])
    if len(files := safe or others) > 1 and not {f.stem for f in safe + others} & {*USUAL_STEMS}:
        usual = 'open_clip_model.safetensors' if safe else 'open_clip_pytorch_model.bin'
        raise UserError(
            f'{folder} holds several files of weights ({abridge(f.name for f in files)}). '
            f'Rename the one that you mean to {usual}, or link that name to it.'
        )


def config_beside(name: str, file: Path) -> dict[str, Any]:
    """The activation and preprocessing that are published with a file, if it is of this model."""
    with suppress(FileNotFoundError, KeyError, ValueError):
        theirs = json.loads(file.with_name(CONFIG).read_bytes())
        shapes = [
            (cfg['embed_dim'], *map(cfg['vision_cfg'].get, ('patch_size', 'timm_model_name')))
            for cfg in (theirs['model_cfg'], open_clip.get_model_config(name))
        ]
        if shapes[0] == shapes[1]:
            quick_gelu = theirs['model_cfg'].get('quick_gelu')
            return dict(theirs.get('preprocess_cfg', {}), quick_gelu=quick_gelu)
    return {}


def published_tag(name: str, tag: str) -> dict[str, Any]:
    return open_clip.get_pretrained_cfg(name, tag)


def published_tags(name: str) -> dict[str, dict[str, Any]]:
    """The architecture's published weights, whatever their activation."""
    plain = name.removesuffix(QUICK_GELU)
    return {
        tag: published_tag(plain, tag) for tag in open_clip.list_pretrained_tags_by_model(plain)
    }


def usual_tag(name: str) -> str:
    """The tag that a model's name stands for. If it has neither, loading it lists its own tags."""
    tags = published_tags(name.replace('/', '-'))
    return next((tag for tag in USUAL_TAGS if tag in tags), USUAL_TAGS[0])


def hub_repository(path: Path) -> str | None:
    """'org/name' for <cache>/models--org--name/snapshots/<revision>/<file>."""
    found = re.search(r'/models--([^/]+)/snapshots/', path.absolute().as_posix())
    return found[1].replace('--', '/') if found else None


def tag_of_file(name: str, path: Path) -> dict[str, Any]:
    repository = hub_repository(path)
    published = {
        tag.get('hf_hub', '').rpartition('/')[0]: tag for tag in published_tags(name).values()
    }
    return published.get(repository, {}) if repository else {}


def with_activation(name: str, tag: dict[str, Any]) -> str:
    """The model name with the tag's activation. open_clip only warns about a mismatch."""
    twin = name.removesuffix(QUICK_GELU) + (QUICK_GELU if tag.get('quick_gelu') else '')
    return twin if twin in open_clip.list_models() else name


def preprocessing_of(tag: dict[str, Any]) -> dict[str, Any]:
    return {key: tag[key] for key in PREPROCESS_KEYS if key in tag}
