"""TPT's random views of an image: crops and flips, with AugMix or without."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps
from torchvision import transforms

BILINEAR = Image.Resampling.BILINEAR


def _affine(image: Image.Image, *coefficients: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, coefficients, BILINEAR)


# Each operation takes a level u, from 0.1 to 1 with a random sign.
OPERATIONS: tuple[Callable[[Image.Image, float], Image.Image], ...] = (
    lambda image, u: ImageOps.autocontrast(image),
    lambda image, u: ImageOps.equalize(image),
    lambda image, u: ImageOps.posterize(image, 4),
    lambda image, u: image.rotate(int(3 * u), BILINEAR),
    lambda image, u: ImageOps.solarize(image, 256 - int(25.6 * abs(u))),
    lambda image, u: _affine(image, 1, 0.03 * u, 0, 0, 1, 0),
    lambda image, u: _affine(image, 1, 0, 0, 0.03 * u, 1, 0),
    lambda image, u: _affine(image, 1, 0, int(image.width * u / 30), 0, 1, 0),
    lambda image, u: _affine(image, 1, 0, 0, 0, 1, int(image.height * u / 30)),
)


def random_views(
    image: Image.Image, size: tuple[int, int], count: int, augmix: bool
) -> list[np.ndarray]:
    """Arrays of `size` (height, width), drawn from torch's and numpy's global generators."""
    crop = transforms.Compose(
        [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    )
    return [_augmix(crop(image)) if augmix else np.asarray(crop(image)) for _ in range(count)]


def _augmix(image: Image.Image) -> np.ndarray:
    own_share = np.random.uniform()
    mixed = np.float32(own_share) * np.asarray(image)
    for weight in np.random.dirichlet([1, 1, 1]):
        chain = image
        for choice in np.random.randint(len(OPERATIONS), size=np.random.randint(1, 4)):
            level = np.random.uniform(0.1, 1) * np.random.choice([-1, 1])
            chain = OPERATIONS[choice](chain, level)
        mixed += np.float32((1 - own_share) * weight) * np.asarray(chain)
    return mixed.round().astype(np.uint8)
