"""Classic restoration filters. Each keeps the shape (batch, 3, height, width)."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

BLOCK = 4  # The side of a cosine transform, in pixels.
SPECK = 40  # A value this far from its neighbours' median is an outlier.
LEAST_RANGE = 16  # A flatter image is not stretched any further.
# Brightness and two colour differences. Noise is equal in all three, but the signal is not.
OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))


def denoise(images: Tensor, noise: float | None = None) -> Tensor:
    """Shrink each block's weak DCT coefficients. By default the finest estimates the noise."""
    steps = torch.arange(BLOCK)
    waves = F.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / BLOCK))
    basis = torch.kron(waves, waves).view(-1, 1, BLOCK, BLOCK).to(images)
    colours, edge = OPPONENT.to(images), BLOCK - 1
    planes = torch.einsum('ij,njhw->nihw', colours, images).flatten(0, 1)[:, None]
    cosines = F.conv2d(F.pad(planes, [edge] * 4, 'replicate'), basis)
    finest = cosines[:, -1].flatten(1).abs().quantile(0.5, dim=-1).view(-1, 1, 1, 1)
    floor = (2 * (noise or finest / 0.6745)) ** 2 + 1e-6
    power = cosines[:, 1:].square()
    cosines[:, 1:] *= power / (power + floor)
    planes = F.conv_transpose2d(cosines, basis, padding=edge) / BLOCK**2
    return torch.einsum('ji,njhw->nihw', colours, planes.view(images.shape))


def despeckle(images: Tensor) -> Tensor:
    around = F.pad(images, [1] * 4, 'replicate').unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)
    median = around.sort(dim=-1).values[..., 4]
    return torch.where((images - median).abs() > SPECK, median, images)


def sharpen(images: Tensor) -> Tensor:
    return images + 1.5 * (images - _blur(images, 1))


def stretch(images: Tensor) -> Tensor:
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return 255 * (images - low) / (high - low).clamp(min=LEAST_RANGE)


def dehaze(images: Tensor) -> Tensor:
    """Takes out most of the slow changes in brightness, as from fog or uneven light."""
    return stretch(
        images - 0.7 * _blur(images.mean(dim=1, keepdim=True), min(images.shape[2:]) / 8)
    )


def _blur(images: Tensor, sigma: float) -> Tensor:
    width = 2 * math.ceil(2.5 * sigma) + 1
    across = gaussian_blur(images, [width, 1], [sigma, sigma])
    return gaussian_blur(across, [1, width], [sigma, sigma])


FILTERS: dict[str, Callable[[Tensor], Tensor]] = dict(
    denoise=denoise,
    smooth=partial(denoise, noise=10),  # For block artefacts, which the estimate misses.
    despeckle=despeckle,
    sharpen=sharpen,
    stretch=stretch,
    dehaze=dehaze,
)
AMPLIFYING = ('sharpen', 'stretch', 'dehaze')
