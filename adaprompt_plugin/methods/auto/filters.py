"""Classic restoration filters. Each keeps the shape (batch, 3, height, width)."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

BLOCK = 4  # The side of a cosine transform, in pixels.
SPECK = 40  # A value this far from its neighbours' median is an outlier.
COARSE, COARSE_BLOCK = 112, 8  # A photograph is cleaned at this height, where its noise is weaker.
WAVES, MOST_GAIN = 80, 10  # How many cosines along each side are amplified, and by how much.
LEAST_RANGE = 16  # A flatter image is not stretched any further.
# Brightness and two colour differences. Noise is equal in all three, but the signal is not.
OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))


def denoise(images: Tensor, noise: float | None = None) -> Tensor:
    """Shrink each block's weak DCT coefficients. By default the finest estimates the noise."""
    basis, colours, edge = _block_basis(BLOCK).to(images), OPPONENT.to(images), BLOCK - 1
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
    return images + 1.5 * (images - blur(images, 1))


def stretch(images: Tensor) -> Tensor:
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return 255 * (images - low) / (high - low).clamp(min=LEAST_RANGE)


def dehaze(images: Tensor) -> Tensor:
    """Takes out most of the slow changes in brightness, as from fog or uneven light."""
    return stretch(images - 0.7 * blur(images.mean(dim=1, keepdim=True), min(images.shape[2:]) / 8))


def scrub(images: Tensor, noise: float | None = None) -> Tensor:
    """Shrink a photograph, keep only its strong DCT coefficients, and blur its colours."""
    tall, wide = images.shape[2:]
    small = _resized(images, (COARSE, 2 * round(COARSE / 2 * wide / tall)))
    grey, block, edge = small.mean(dim=1, keepdim=True), COARSE_BLOCK, COARSE_BLOCK - 2
    basis = _block_basis(block).to(images)
    cosines = F.conv2d(F.pad(grey, [edge] * 4, 'reflect'), basis, stride=2)
    # Resizing has damped the finest coefficients, so middle ones estimate the noise.
    middle = cosines.unflatten(1, (block, block))[:, 3:5, 4].flatten(1)
    level = noise or middle.abs().quantile(0.5, dim=-1).view(-1, 1, 1, 1) / 0.6745
    power = cosines[:, 1:].square().square()
    cosines[:, 1:] *= power / (power + (2.4 * level) ** 4 + 1e-6)
    clean = F.conv_transpose2d(cosines, basis, stride=2, padding=edge) / (block / 2) ** 2
    return _resized(clean + blur(small - grey, 2), (tall, wide))


def equalise(images: Tensor) -> Tensor:
    """Amplify the frequencies that are weaker than in a sharp photograph, in any direction."""
    down, across = (_waves(side)[:WAVES].to(images) for side in images.shape[2:])
    cosines = down @ images @ across.T
    rows, columns = (torch.arange(len(waves)).to(images) for waves in (down, across))
    frequency = torch.hypot(rows[:, None], columns)
    # A sharp photograph's amplitudes fall about as 1 / frequency, so this would be level.
    level = blur((cosines.mean(dim=1, keepdim=True) * frequency**1.1).square(), 3).sqrt()
    gain = (level[..., 2:6, 2:6].mean(dim=(2, 3), keepdim=True) / (level + 1e-3)).clamp(
        1, MOST_GAIN
    )
    taper = (1 - frequency / WAVES).clamp(min=0).sqrt() * (frequency > 0)
    return images + down.T @ (cosines * (gain - 1) * taper) @ across


def defog(images: Tensor) -> Tensor:
    """A stronger `dehaze`, for photographs. A few extreme values do not limit the stretching."""
    small = _resized(images, (56, 56))
    veil = 0.85 * blur(small.mean(dim=1, keepdim=True), 3.5)
    values = (small - veil).flatten(1)
    low, high = (values.quantile(share, dim=-1).view(-1, 1, 1, 1) for share in (0.01, 0.99))
    clear = images - _resized(veil, images.shape[2:])
    return 255 * (clear - low) / (high - low).clamp(min=LEAST_RANGE)


def _waves(length: int) -> Tensor:
    """The rows of an orthonormal DCT."""
    steps = torch.arange(length)
    return F.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / length))


def _block_basis(side: int) -> Tensor:
    return torch.kron(_waves(side), _waves(side)).view(-1, 1, side, side)


def _resized(images: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(images, size, mode='bicubic', antialias=True)


def blur(images: Tensor, sigma: float) -> Tensor:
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
    scrub=scrub,
    deblock=partial(scrub, noise=5),
    equalise=equalise,
    defog=defog,
)
AMPLIFYING = ('sharpen', 'stretch', 'dehaze', 'equalise', 'defog')
