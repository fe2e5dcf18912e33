"""A user's folder of images, and reading back what `adaprompt predict` wrote."""

import csv
import hashlib
from pathlib import Path

import numpy as np
from PIL import Image
from small import pictures

# With these names, the small model does not put every image into one class.
CLASSES = ['bear', 'fox', 'sea_lion']


def write_photos(folder, count=24, classes=CLASSES, seed=0):
    """Images in class folders. Returns their paths, sorted."""
    labels = np.arange(count) % len(classes)
    for number, (label, array) in enumerate(zip(labels, pictures(labels, seed), strict=True)):
        Path(folder, classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(Path(folder, classes[label], f'{number:03d}.png'))
    return sorted(map(str, Path(folder).glob('*/*.png')))


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def contents(folder, links=True):
    """The fingerprints of the pictures below a folder."""
    paths = (path for path in Path(folder).rglob('[!.]*.*') if path.is_file())
    return {sha256(path) for path in paths if links or not path.is_symlink()}


def read_rows(path):
    with open(path, encoding='utf-8', newline='') as file:
        return list(csv.DictReader(file))


def confidences(rows):
    return np.array([float(row['confidence']) for row in rows])
