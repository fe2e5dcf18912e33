"""How a method is fitted to a folder whose images are read one batch at a time."""

from collections.abc import Callable

from torch import Tensor

#: A function (take, enough) that reads the images in a shuffled order. It calls `take` on each
#: batch, until `enough()` returns True.
SampleReader = Callable[[Callable[[Tensor], None], Callable[[], bool]], None]


class FolderFit:
    """Collects every batch, and then calls `finish`. A subclass can keep less of each batch."""

    def __init__(self, finish: Callable[[Tensor], Tensor]) -> None:
        self.finish = finish  # It maps the concatenated batches to the logits.

    def prepare(self, read_sample: SampleReader) -> None:
        """Learn from some of the images before any is encoded."""

    def encode(self, inputs: Tensor) -> Tensor:
        """Reduce a batch to the part that `finish` needs."""
        return inputs
