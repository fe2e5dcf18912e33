"""The review of a folder, driven from a program."""

from collections.abc import Sequence

from ..predict.review.loop import ReviewLoop, encoded
from ..utils.files import PathLike
from ..utils.log import warn
from .inferencer import AdaPromptInferencer


class Review(ReviewLoop):
    """Asks for labels, learns from them, and says how right the folder's labels are.

    Args:
        inferencer: It supplies the model and the classes, and is left as it is.
        images: A folder, an archive, a video, a URL, or a list of paths. Unreadable files are left
            out, with a warning.
        target: The percentage of the labels that must be right, with 95% confidence. Without a
            target, the review asks only what teaches the model most.
        seed: It decides which images are drawn to measure with.
        project: A folder that gets every answer at once. A review resumes from it.
        background: If set, the model is fitted only when you call `refit`, as from another thread.
    """

    def __init__(
        self,
        inferencer: AdaPromptInferencer,
        images: PathLike | Sequence[PathLike],
        target: float | None = None,
        seed: int = 0,
        *,
        project: PathLike | None = None,
        background: bool = False,
    ) -> None:
        with inferencer._lock:
            folder = inferencer._folder(inferencer._images(images, 'rgb'))
            folder.on_unreadable = lambda error: warn(f'Left out of the review: {error}')
            super().__init__(**encoded(folder, target, seed, project), background=background)
