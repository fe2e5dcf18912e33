"""Tells from an image's pixels what may be wrong with it, and which filters are worth a trial."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .filters import COARSE, blur


class Candidates(NamedTuple):
    small: tuple[str, ...]  # For images that are at most `COARSE` pixels high.
    large: tuple[str, ...]


# An image has the first of these that applies.
SYMPTOMS = dict(
    specks=Candidates(('despeckle', 'denoise'), ('despeckle', 'scrub')),
    noise=Candidates(('denoise', 'despeckle'), ('scrub',)),
    faint=Candidates(('stretch', 'dehaze'), ('stretch', 'defog')),
    haze=Candidates(('dehaze', 'stretch', 'sharpen'), ('defog', 'deblock')),
    blur=Candidates(('sharpen', 'dehaze', 'despeckle'), ('equalise', 'deblock')),
    none=Candidates(('despeckle', 'smooth', 'denoise', 'sharpen'), ('deblock',)),
)


def candidates(symptom: str, height: int) -> tuple[str, ...]:
    return SYMPTOMS[symptom][height > COARSE]


def symptoms(images: Tensor) -> list[str]:
    """One symptom for each image. The images have their own size, and values up to 255."""
    # Differences along both axes cancel most of a scene, and leave the noise.
    grain = images.diff(dim=2).diff(dim=3) / 2
    noise = grain.abs().flatten(1).median(dim=-1).values
    coloured = (grain - grain.mean(dim=1, keepdim=True)).abs() > 20
    outliers = 100 * coloured.float().mean(dim=(1, 2, 3))

    grey = images.mean(dim=1, keepdim=True)
    patches = F.adaptive_avg_pool2d(grey, 16).flatten(1)
    grey = F.adaptive_avg_pool2d(grey, (min(grey.shape[2], COARSE), min(grey.shape[3], COARSE)))
    soft, softer = blur(grey, 1), blur(grey, 2)
    fine, middle = (
        (a - b).square().mean(dim=(1, 2, 3)).sqrt() for a, b in [(grey, soft), (soft, softer)]
    )

    signs = dict(
        specks=outliers > (2.5 * noise).clamp(min=2),
        noise=(outliers > 2) | (noise > 7),
        faint=patches.amax(dim=-1) - patches.amin(dim=-1) < 80,
        haze=(middle < 6.5) & (fine > 0.95 * middle),  # Haze weakens all bands alike.
        blur=fine < 1.08 * middle,
        none=torch.ones_like(noise, dtype=torch.bool),
    )
    firsts = torch.stack(list(signs.values())).byte().argmax(dim=0)
    return [list(signs)[first] for first in firsts.tolist()]
