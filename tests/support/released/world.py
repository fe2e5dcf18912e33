"""A model and data that are the same, bit for bit, on every machine.

Stored files name the checksums of both. So everything here is either committed or drawn as
integers from `RandomState`, whose stream NumPy has frozen.
"""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import open_clip
import pytest
from mmpretrain.registry import DATASETS, HOOKS, MODELS, TRANSFORMS
from PIL import Image
from safetensors.numpy import save_file

from adaprompt_plugin import BUFFERS

HERE = Path(__file__).parent
BACKBONE = 'ViT-B-16-quickgelu'
WEIGHTS = f'weights/{BACKBONE}-openai.safetensors'  # In the cache, as if fetched by hand.
ARCHITECTURE = dict(
    embed_dim=32,
    quick_gelu=True,
    vision_cfg=dict(image_size=32, patch_size=8, width=32, head_width=16, layers=2),
    text_cfg=dict(context_length=77, vocab_size=49408, width=32, heads=2, layers=2),
)
ROWS = 120
USER_MODULES = ('my_methods', 'released.user_code')


def token_table():
    """Too large to commit."""
    return (np.random.RandomState(0).randint(-32, 33, (49408, 32)) / 1024).astype(np.float32)


def pictures(labels, seed, haze=0):
    """A colour for each class, off by a tint for each image, under noise."""
    random = np.random.RandomState(seed)
    colours = np.random.RandomState(1).randint(0, 256, (10, 1, 1, 3))[labels]
    tints = random.randint(-20, 21, (len(labels), 1, 1, 3))
    noise = random.randint(-60, 61, (len(labels), 32, 32, 3))
    return (colours + tints + noise + haze).clip(0, 255).astype(np.uint8)


def write_inputs(folder):
    """The weights, CIFAR-10-C with fog and snow, and two copies of a folder of cats and dogs."""
    (folder / WEIGHTS).parent.mkdir(parents=True)
    weights = {k: v.astype(np.float32) for k, v in np.load(HERE / 'weights.npz').items()}
    save_file({**weights, 'token_embedding.weight': token_table()}, folder / WEIGHTS)

    cifar = folder / 'data/CIFAR-10-C'
    cifar.mkdir(parents=True)
    labels = np.tile(np.arange(ROWS) * 7 % 10, 5).astype(np.uint8)
    np.save(cifar / 'labels.npy', labels)
    np.save(cifar / 'fog.npy', pictures(labels, 2, haze=15))
    np.save(cifar / 'snow.npy', pictures(labels, 3, haze=-15))

    arrays = pictures(np.tile([3, 5], 12), 4).astype(int)
    for number in range(24):
        # Some lie between the two classes, so that the model is in doubt.
        share = number // 2 % 6
        array = ((10 - share) * arrays[number] + share * arrays[number ^ 1]) // 10
        for root in ('photos', 'data/mine'):
            path = folder / root / ('cat', 'dog')[number % 2] / f'{number:02d}.png'
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(path)


def shrink_backbone(patch):
    """Under this name the shipped configs and the docs' examples run just as they were written."""
    patch.setitem(open_clip.factory._MODEL_CONFIGS, BACKBONE, ARCHITECTURE)


@contextmanager
def working_in(folder, inputs):
    """Makes `folder` a user's current one, with `inputs`, a cache and `user_code` at hand."""
    (folder / 'cache').mkdir()
    (folder / 'cache/weights').symlink_to(inputs / 'weights')
    for name in ('data', 'photos'):
        (folder / name).symlink_to(inputs / name)
    with pytest.MonkeyPatch.context() as patch:
        shrink_backbone(patch)
        patch.setattr(open_clip.factory, 'download_pretrained', lambda *_, **__: _weights(inputs))
        patch.setenv('ADAPROMPT_CACHE', str(folder / 'cache'))
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        importlib.import_module('released.user_code')
        try:
            yield
        finally:
            _forget_user_code()


def _weights(inputs):
    return str(inputs / WEIGHTS)


def _forget_user_code():
    """Today's docs register classes of the same names."""
    for registry in (BUFFERS, DATASETS, HOOKS, MODELS, TRANSFORMS):
        for name, cls in list(registry.module_dict.items()):
            if cls.__module__ in USER_MODULES:
                del registry.module_dict[name]
    for name in USER_MODULES:
        sys.modules.pop(name, None)
