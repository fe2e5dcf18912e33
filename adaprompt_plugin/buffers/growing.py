"""The paper's buffer, with more room as the stream goes on. See docs/methods/adaprompt.md."""

from typing import Any

from ..registry import BUFFERS
from ..utils.errors import require_number
from ..utils.log import warn
from .base import Sample
from .confidence import ConfidenceBuffer

MOST_GROWN = 16  # In multiples of `capacity`.


@BUFFERS.register_module()
class GrowingBuffer(ConfidenceBuffer):
    """Counts as full at `capacity`, so that tuning starts early, but goes on growing after that.

    A long stream takes many steps, which would overfit the prompts to so few samples.

    Args:
        growth: The chance that a confident sample gets a new slot, and displaces no other.
    """

    def __init__(
        self, capacity: int = 64, threshold: float = 0.7, growth: float = 0.25, **kwargs: Any
    ) -> None:
        require_number('growth', growth, most=1)
        self.growth, self._has_warned = growth, False
        super().__init__(capacity, threshold, **kwargs)

    def reset(self) -> None:
        super().reset()
        self._chance = self.growth

    def offer(self, sample: Sample) -> None:
        may_grow = self._chance and self.capacity <= len(self) < MOST_GROWN * self.capacity
        if may_grow and sample.confidence > self.threshold and self.random.random() < self._chance:
            self.samples.append(sample)
        else:
            super().offer(sample)

    def state_dict(self) -> dict[str, Any]:
        return dict(super().state_dict(), growth=self._chance)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state goes on as it began, so that of a `ConfidenceBuffer` does not grow."""
        super().load_state_dict(state)
        self._chance = state.get('growth', 0)
        if self._chance:
            self.samples = [Sample(*own) for own in state['samples'][-MOST_GROWN * self.capacity :]]
        if self._chance != self.growth and not self._has_warned:
            self._has_warned = True  # Every reset loads the state again.
            warn(f'The loaded state was adapted with buffer.growth={self._chance}, and keeps that.')
