"""Corruptions of a photograph at its own size, as strong as ImageNet-C's at severity 5.

Each takes floats from 0 to 1, with the shape (height, width, 3).
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import signal


def gaussian_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    return rng.normal(image, 0.38)


def defocus_blur(image: np.ndarray, _rng: Generator) -> np.ndarray:
    return convolve(image, np.hypot(*np.mgrid[-10:11, -10:11]) <= 10)


def motion_blur(image: np.ndarray, rng: Generator) -> np.ndarray:
    steps, angle, streak = np.arange(41), rng.uniform(-np.pi / 4, np.pi / 4), np.zeros((81, 81))
    rows, columns = (40 + steps * np.c_[[np.sin(angle), np.cos(angle)]]).round().astype(int)
    np.add.at(streak, (rows, columns), np.exp(-((steps / 15) ** 2) / 2))
    return convolve(image, streak)


def fog(image: np.ndarray, rng: Generator) -> np.ndarray:
    """The cloud is a sum of random grids, each twice as fine and half as strong as the last."""
    grids = (rng.random((2**octave + 1,) * 2, np.float32) / 2**octave for octave in range(1, 9))
    size = image.shape[1], image.shape[0]
    layers = (Image.fromarray(grid).resize(size, Image.Resampling.BILINEAR) for grid in grids)
    cloud = np.sum(list(map(np.asarray, layers)), axis=0)
    cloud = (cloud - cloud.min()) / np.ptp(cloud)
    return (image + 3 * cloud[..., None]) * image.max() / (image.max() + 3)


def jpeg_compression(image: np.ndarray, _rng: Generator) -> np.ndarray:
    _picture(image).save(file := io.BytesIO(), 'JPEG', quality=7)
    return np.asarray(Image.open(file)) / 255


Damage = Callable[[np.ndarray, Generator], np.ndarray]
DAMAGES = gaussian_noise, defocus_blur, motion_blur, fog, jpeg_compression


def damaged(picture: Image.Image, damage: Damage, rng: Generator) -> Image.Image:
    return _picture(damage(np.asarray(picture.convert('RGB')) / 255, rng))


def convolve(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    edge = len(kernel) // 2
    padded = np.pad(image, [(edge, edge), (edge, edge), (0, 0)], 'symmetric')
    return signal.fftconvolve(padded, kernel[..., None] / kernel.sum(), 'valid', axes=(0, 1))


def _picture(image: np.ndarray) -> Image.Image:
    return Image.fromarray((255 * image.clip(0, 1)).round().astype(np.uint8))
