"""Detects a domain shift from pixel statistics, which tuning does not affect."""

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW, MEMORY = 64, 512  # The sizes of the latest window and of its reference.
BANDS = 5
SHIFT = 1.0  # The threshold in standard deviations. Classes alone seldom differ this much.


class ShiftDetector:
    """Compares each window of images with those since the last change."""

    def __init__(self) -> None:
        self.earlier = self.latest = torch.empty(0, 1 + 2 * BANDS)

    def detects_shift(self, images: Tensor) -> bool:
        self.latest = torch.cat([self.latest, statistics(images).cpu()])
        if len(self.latest) < WINDOW:
            return False
        latest, self.latest = self.latest, self.latest[:0]
        changed = len(self.earlier) > 0 and differ(self.earlier, latest)
        # The window with the change mixes two domains, so it does not become the reference.
        self.earlier = self.latest if changed else torch.cat([self.earlier, latest])[:MEMORY]
        return changed

    def state_dict(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        vars(self).update(state)


def statistics(images: Tensor) -> Tensor:
    """Each image's brightness and its log contrast in each octave, in grey and in colour."""
    grey = images.mean(dim=1, keepdim=True)
    planes = torch.cat([grey, images[:, :1] - images[:, 2:]], dim=1)
    columns = [grey.mean(dim=(2, 3)) / 64]
    for _ in range(BANDS):
        coarser = F.avg_pool2d(planes, 2, ceil_mode=True)
        detail = planes - F.interpolate(coarser, planes.shape[2:], mode='bilinear')
        columns.append((detail.abs().mean(dim=(2, 3)) + 0.1).log())
        planes = coarser
    return torch.cat(columns, dim=-1)


def differ(earlier: Tensor, latest: Tensor) -> bool:
    spread = ((earlier.var(dim=0) + latest.var(dim=0)) / 2).sqrt() + 0.01
    return bool(((earlier.mean(dim=0) - latest.mean(dim=0)).abs() > SHIFT * spread).any())
