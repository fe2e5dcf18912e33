"""How long a user waits in the review of a large folder."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ...config.loading import read_config
from ...predict.review.loop import ReviewLoop
from ...registry import MODELS
from .encoded import label_of, opened, write_encoded_images
from .workload import names_of

CLASSES, TARGET, FITS = 100, 95, 5
PAUSE = 0.2  # Seconds that the user takes over a question.


class ReviewTimes(NamedTuple):
    """In seconds. A turn is saving an answer, and getting the progress and the next question."""

    opening: float
    turns: list[float]
    fits: list[float]


def time_review(backbone: Mapping[str, Any], count: int) -> ReviewTimes:
    """It changes the environment, so it needs a process of its own."""
    model = MODELS.build(dict(read_config('auto', '_base_/methods').model, backbone=dict(backbone)))
    model.set_classes(names_of(CLASSES))
    with tempfile.TemporaryDirectory() as root:
        os.environ['ADAPROMPT_CACHE'] = os.path.join(root, 'cache')
        write_encoded_images(model, photos := Path(root, 'photos'), count)
        start = time.perf_counter()
        folder, project = opened(model, photos), Path(root, 'project')
        review = ReviewLoop.of_folder(folder, TARGET, project=project, background=True)
        (path,) = review.ask()
        times = ReviewTimes(time.perf_counter() - start, [], [])
        assert not folder.loader.seconds['encode'], 'The features did not come from the cache.'
        with review, ThreadPoolExecutor(1) as pool:
            fitting = None
            while len(times.fits) < FITS and not review.done:
                if fitting and fitting.done():
                    times.fits.append(fitting.result())
                    fitting = None
                if not fitting and review.refit_due:
                    fitting = pool.submit(_seconds, review.refit)
                time.sleep(PAUSE)
                start = time.perf_counter()
                review.answer({path: label_of(model, path)})
                review.progress()
                path = next(iter(review.ask()), path)
                times.turns.append(time.perf_counter() - start)
    return times


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
