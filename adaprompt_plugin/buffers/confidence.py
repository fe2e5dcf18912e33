"""The confidence-aware buffer: Algorithm 1 of Zhang, Zhou and Li (AAAI 2024)."""

from collections import Counter

from ..registry import BUFFERS
from ..utils.errors import UserError, require_flags
from .base import Buffer, Sample


@BUFFERS.register_module()
class ConfidenceBuffer(Buffer):
    """Keeps the most confident samples, balanced over their pseudo-labels.

    Args:
        capacity: How many samples it holds.
        threshold: A sample must be more confident than this.
        replace_ties: Whether a sample of a majority class displaces one that is just as confident.
        seed: The seed of the draw among majority classes.
    """

    def __init__(
        self, capacity: int = 64, threshold: float = 0.7, replace_ties: bool = False, seed: int = 1
    ) -> None:
        super().__init__(capacity, seed)
        if not isinstance(threshold, int | float) or not 0 <= threshold < 1:
            raise UserError(f'threshold must be at least 0 and below 1, not {threshold!r}.')
        require_flags(replace_ties=replace_ties)
        self.threshold = threshold
        self.replace_ties = replace_ties

    def offer(self, sample: Sample) -> None:
        if not sample.confidence > self.threshold:
            return
        if self.full:
            counts = Counter(kept.label for kept in self.samples)
            most = max(counts.values())
            majority = sorted(label for label, count in counts.items() if count == most)
            if sample.label not in majority:
                weakest = self._weakest(self.random.choice(majority))
            else:
                weakest = self._weakest(sample.label)
                bar = self.samples[weakest].confidence
                if sample.confidence < bar or (sample.confidence == bar and not self.replace_ties):
                    return
            del self.samples[weakest]
        self.samples.append(sample)

    def _weakest(self, label: int) -> int:
        """The index of a class's least confident sample. A tie goes to the oldest."""
        members = (i for i, kept in enumerate(self.samples) if kept.label == label)
        return min(members, key=lambda i: self.samples[i].confidence)
