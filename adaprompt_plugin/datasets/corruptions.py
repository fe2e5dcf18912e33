"""What the corruption benchmarks share (Hendrycks and Dietterich, ICLR 2019)."""

from collections.abc import Sequence
from typing import Any

from ..utils.errors import UserError, require_choice
from .base import Domain, DomainDataset

GROUPS = dict(
    noise=('gaussian_noise', 'shot_noise', 'impulse_noise'),
    blur=('defocus_blur', 'glass_blur', 'motion_blur', 'zoom_blur'),
    weather=('snow', 'frost', 'fog', 'brightness'),
    digital=('contrast', 'elastic_transform', 'pixelate', 'jpeg_compression'),
)
BENCHMARK = tuple(name for group in GROUPS.values() for name in group)
EXTRA = ('speckle_noise', 'gaussian_blur', 'spatter', 'saturate')
SEVERITIES = (1, 2, 3, 4, 5)


class CorruptionDataset(DomainDataset):
    """One domain for each corruption. A subclass writes `open` and `domain`.

    Args:
        data_root: The data set's folder, or its parent.
        corruptions: The corruptions, in stream order. The default is the benchmark's 15.
        severity: From 1 to 5.
        download: Whether to fetch what is missing. 'ask' asks first above 5 GB.
    """

    default_corruptions: tuple[str, ...] = BENCHMARK
    extra_corruptions: tuple[str, ...] = EXTRA

    def __init__(
        self,
        data_root: str = 'data',
        corruptions: Sequence[str] | str | None = None,
        severity: int = 5,
        download: bool | str = 'ask',
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.corruptions = self.choose(corruptions, severity)
        self.severity = severity
        self.open(data_root, download)
        self.domains = [self.domain(name, severity) for name in self.corruptions]

    @classmethod
    def choose(cls, corruptions: Sequence[str] | str | None, severity: int) -> list[str]:
        """Check the options and return the names of the domains, without opening any file."""
        if type(severity) is not int or severity not in SEVERITIES:
            raise UserError(f'The severity is a whole number from 1 to 5, not {severity!r}.')
        given = [corruptions] if isinstance(corruptions, str) else corruptions
        names = [str(name).lower() for name in given or cls.default_corruptions]
        for name in names:
            require_choice('corruption', name, cls.default_corruptions + cls.extra_corruptions)
            if names.count(name) > 1:
                raise UserError(f'The corruption {name} is given twice. Name each one once.')
        return names

    def open(self, data_root: str, download: bool | str) -> None:
        """Find the files of `self.corruptions`."""
        raise NotImplementedError

    def domain(self, corruption: str, severity: int) -> Domain:
        raise NotImplementedError
