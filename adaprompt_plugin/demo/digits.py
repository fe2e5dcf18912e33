"""scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), and shifts of them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur, rotate

from ..datasets.corruptions import SEVERITIES
from ..utils.errors import UserError

CLASSES = ('zero', 'one', 'two', 'three', 'four', 'five', 'six', 'seven', 'eight', 'nine')
SIDE = 16
TRAINING_IMAGES = 600

# Each shift takes images in [0, 1], a severity, and standard normal noise.
SHIFTS: dict[str, Callable[[Tensor, int, Tensor], Tensor]] = dict(
    noise=lambda x, s, noise: x + 0.12 * s * noise,
    blur=lambda x, s, noise: gaussian_blur(x, [9, 9], [0.6 * s] * 2),
    contrast=lambda x, s, noise: (x - x.mean()) * (1 - 0.17 * s) + x.mean(),
    brightness=lambda x, s, noise: x + 0.1 * s,
    rotation=lambda x, s, noise: rotate(x, 6.0 * s),
)


def split_digits() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Grey images in [0, 1] with their labels: those to train on, and the rest."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise UserError('The demo needs scikit-learn: pip install scikit-learn') from error
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = torch.tensor(digits.images[order] / 16, dtype=torch.float32)[:, None]
    images = F.interpolate(images, SIDE, mode='bilinear')
    labels = torch.tensor(digits.target[order])
    cut = TRAINING_IMAGES
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def write_shifted_digits(folder: Path) -> None:
    """Write the shifted test digits in the layout of CIFAR-10-C."""
    _, (images, labels) = split_digits()
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    np.save(folder / 'labels.npy', labels.repeat(len(SEVERITIES)).numpy())
    for name, shift in SHIFTS.items():
        shifted = torch.cat([shift(images, severity, noise) for severity in SEVERITIES])
        pixels = (255 * shifted.clamp(0, 1)).round().byte().expand(-1, 3, -1, -1)
        np.save(folder / f'{name}.npy', pixels.permute(0, 2, 3, 1).contiguous().numpy())
