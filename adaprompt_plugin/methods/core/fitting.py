"""How a method is fitted to a folder whose images are read one batch at a time."""

from collections.abc import Callable

from torch import Tensor

#: Reads the images in a shuffled order. It gives each batch to its first argument, and stops when
#: its second says that this is enough.
SampleReader = Callable[[Callable[[Tensor], None], Callable[[], bool]], None]


class FolderFit:
    """Collects every batch, and then calls `finish`. A subclass can keep less of each batch."""

    def __init__(self, finish: Callable[[Tensor], Tensor]) -> None:
        self.finish = finish  # From all that was kept to the logits.

    def prepare(self, read_sample: SampleReader) -> None:
        """Learn from some of the images before any is encoded."""

    def encode(self, inputs: Tensor) -> Tensor:
        """What is kept of a batch."""
        return inputs
