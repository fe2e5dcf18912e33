#!/usr/bin/env python
"""Draws the README's picture, from photographs that come with scikit-image.

Usage: readme_picture.py SKIMAGE_DATA_FOLDER OUT.jpg
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

PHOTOS = {
    'cat': 'chelsea.png',
    'coffee': 'coffee.png',
    'rocket': 'rocket.jpg',
    'astronaut': 'astronaut.png',
    'coins': 'coins.png',
    'bricks': 'brick.png',
    'grass': 'grass.png',
    'gravel': 'gravel.png',
}
CROPS = 16
FOLDERS = {'Clean': (224, 0), 'Small and noisy': (64, 30)}  # The side, and the noise's deviation.

Rows = dict[Path, dict[str, str]]


def write_crops(photos: Path, folder: Path, side: int, noise: float) -> None:
    crops, noises = np.random.default_rng(0), np.random.default_rng(1)
    for name, file in PHOTOS.items():
        photo = Image.open(photos / file).convert('RGB')
        (folder / name).mkdir(parents=True)
        for number in range(CROPS):
            size = int(min(photo.size) * crops.uniform(0.6, 1))
            left, top = (int(crops.integers(length - size + 1)) for length in photo.size)
            pixels = np.array(photo.crop((left, top, left + size, top + size)).resize((side, side)))
            pixels = (pixels + noises.normal(0, noise, pixels.shape)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f'{number}.png')


def predict(folder: Path) -> Rows:
    out = folder.with_suffix('.csv')
    flags = ['--backbone', 'ViT-B-32', '--zero-shot', '--out', str(out)]
    command = [sys.executable, '-m', 'adaprompt_cli', 'predict', str(folder)]
    subprocess.run([*command, '--classes', *PHOTOS, *flags], check=True)
    return {Path(row['path']): row for row in csv.DictReader(out.read_text().splitlines())}


def draw(axes: np.ndarray, title: str, folder: Path, rows: Rows) -> None:
    plain, adapted = (
        sum(row[column] == path.parent.name for path, row in rows.items())
        for column in ('zero_shot', 'label')
    )
    title += f': plain CLIP gets {plain} of {len(rows)} images right, and auto gets {adapted}'
    axes[0].set_title(title, loc='left', fontsize=12)
    for axis, name in zip(axes, PHOTOS, strict=True):
        path = folder / name / '0.png'
        axis.imshow(Image.open(path), interpolation='nearest')
        axis.axis('off')
        for height, who, column in (-0.14, 'CLIP', 'zero_shot'), (-0.29, 'auto', 'label'):
            label = rows[path][column]
            mark, colour = ('✓', '#1a7f37') if label == name else ('✗', '#cf222e')
            axis.text(0, height, f'{mark} {who}: {label}', color=colour, transform=axis.transAxes)


def main(photos: str, out: str) -> None:
    figure, grid = plt.subplots(len(FOLDERS), len(PHOTOS), figsize=(12, 4.5))
    figure.subplots_adjust(0.01, 0.1, 0.99, 0.93, wspace=0.06, hspace=0.6)
    with tempfile.TemporaryDirectory() as scratch:
        for axes, (title, (side, noise)) in zip(grid, FOLDERS.items(), strict=True):
            folder = Path(scratch, str(side))
            write_crops(Path(photos), folder, side, noise)
            draw(axes, title, folder, predict(folder))
    figure.savefig(out, dpi=100, pil_kwargs=dict(quality=70, optimize=True))


if __name__ == '__main__':
    main(*sys.argv[1:])
