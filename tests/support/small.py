"""Stand-ins for weights and data, in the published layouts."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES
from PIL import Image
from safetensors.torch import load_file, save_file

from adaprompt_plugin.config.loading import read_config, shipped
from adaprompt_plugin.experiments.benchmark.gpu.made_up import (  # noqa: F401
    DIM,
    EAGER,
    TEXT,
    VISION,
    pictures,
    write_cifar_c,
    write_clip,
)
from adaprompt_plugin.registry import MODELS

REPOSITORY = Path(__file__).parents[2]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def refusal(self):
        """The one line that a user's mistake gets."""
        assert self.status == 1, self.out + self.err
        (line,) = self.err.strip().splitlines()
        return line


def write_fitted_clip(folder):
    """As `write_clip`, with both projections fitted to tell CIFAR-10's classes in `pictures`."""
    name = write_clip(folder)
    clip, _, preprocess = open_clip.create_model_and_transforms(name)
    labels = np.arange(200) % 10
    images = torch.stack([preprocess(Image.fromarray(p)) for p in pictures(labels, seed=99)])
    starts = ['a photo of a', 'an image of a', 'a colorful image of a', 'a noisy picture of a']
    texts = [f'{start} {word}.' for start in starts for word in CIFAR10_CATEGORIES]
    tokens = open_clip.tokenize(texts + [text.removesuffix('.') for text in texts[:10]])
    clip.visual.proj.data, clip.text_projection.data = torch.eye(DIM), torch.eye(DIM)

    def ridge(x, penalty):
        targets = F.one_hot(torch.arange(len(x)) % 10, DIM).float()
        return torch.linalg.solve(x.T @ x + penalty * torch.eye(DIM), x.T @ targets)

    weights = load_file(folder / 'open_clip_model.safetensors')
    with torch.no_grad():
        weights['visual.proj'] = ridge(clip.encode_image(images), 10).contiguous()
        weights['text_projection'] = ridge(clip.encode_text(tokens), 0.1).contiguous()
    save_file(weights, folder / 'open_clip_model.safetensors')
    return name


def build_method(config, backbone, classes=None, **options):
    """The model of a shipped method config. Options are dotted keys, as in `--cfg-options`."""
    cfg = read_config(config, '_base_/methods')
    cfg.merge_from_dict({f'model.{key}': value for key, value in options.items()})
    if isinstance(backbone, str):
        backbone = dict(type='OpenCLIP', name=backbone)
    model = MODELS.build(dict(cfg.model, backbone=backbone))
    if classes is not None:
        model.set_classes(classes)
    return model


def shipped_methods():
    return sorted(shipped('_base_/methods'))


def read_results(work_dir):
    """`results.json`, with the columns of `predictions.npz` under 'predictions'."""
    record = json.loads(Path(work_dir, 'results.json').read_text())
    return dict(record, predictions=dict(np.load(Path(work_dir, 'predictions.npz'))))
