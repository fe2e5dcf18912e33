#!/usr/bin/env python
"""Measures what fitting in parts costs, for docs/measurements/speed.md."""

import argparse
import runpy
from pathlib import Path

import numpy as np
import torch
from more_itertools import chunked
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from adaprompt_plugin import AdaPromptInferencer, Method
from adaprompt_plugin.datasets.corruptions import BENCHMARK
from adaprompt_plugin.predict import parts
from adaprompt_plugin.utils.files import replacing

SEVERITY = 3
PER_CLASS = 100, 50, 34, 17  # A part has 17 images a class if there are 1,000 classes.


def encoded(model: Method, images: np.ndarray, reference: Path, cache: Path) -> Tensor:
    """Each image gets one of the corruptions."""
    if not cache.exists():
        maker = runpy.run_path(str(reference / 'make_cifar_c.py'))
        for number, corruption in enumerate(BENCHMARK):
            own = slice(number, None, len(BENCHMARK))
            images[own] = maker['corrupt'](images[own], maker[corruption], SEVERITY)
        pixels = (pil_to_tensor(model.backbone.fit(Image.fromarray(image))) for image in images)
        features = torch.cat([model.prepare(torch.stack(batch)) for batch in chunked(pixels, 64)])
        with replacing(cache) as file:
            np.save(file, features.numpy())
    return torch.from_numpy(np.load(cache))


def accuracy_in_parts(model: Method, features: Tensor, labels: np.ndarray, size: int) -> float:
    model.reset()
    parts.MOST_IMAGES = size
    divided = parts.Parts(model, np.arange(len(labels)), features.__getitem__, str)
    right = [logits.argmax(1).numpy() == labels[rows] for rows, logits in divided.fitted(model.fit)]
    return 100 * np.concatenate(right).mean()


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('reference', type=Path, metavar='REFERENCE')
    parser.add_argument('--cache', type=Path, default=Path('work_dirs/parts_figures.npy'))
    args = parser.parse_args()
    data = np.load(args.reference / 'cifar100_test.npz')
    classes, labels = data['classes'].tolist(), data['labels']
    model = AdaPromptInferencer(classes=classes, backbone='ViT-B-32', fast=True).model
    features = encoded(model, data['images'], args.reference, args.cache)
    zero_shot = model.predict_untouched(features).argmax(1).numpy() == labels
    print(f'Zero-shot: {100 * zero_shot.mean():.1f}')
    for count in PER_CLASS:
        accuracy = accuracy_in_parts(model, features, labels, count * len(classes))
        print(f'Parts of {count} images a class: {accuracy:.1f}')
