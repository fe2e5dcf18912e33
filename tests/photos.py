"""A user's folder of images, and reading back what `adaprompt predict` wrote."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from small import pictures

# With these names, the small model does not put every image into one class.
CLASSES = ['bear', 'fox', 'sea_lion']


def write_photos(folder, count=24, classes=CLASSES):
    """Images in class folders. Returns their paths, sorted."""
    labels = np.arange(count) % len(classes)
    for number, (label, array) in enumerate(zip(labels, pictures(labels), strict=True)):
        Path(folder, classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(Path(folder, classes[label], f'{number:03d}.png'))
    return sorted(map(str, Path(folder).glob('*/*.png')))


def read_rows(path):
    with open(path, encoding='utf-8', newline='') as file:
        return list(csv.DictReader(file))


def confidences(rows):
    return np.array([float(row['confidence']) for row in rows])
