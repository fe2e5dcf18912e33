"""How long a user waits in the review of a large folder."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...config.loading import read_config
from ...images.catalog import Catalog
from ...methods import Method
from ...predict.folder import Folder
from ...predict.inputs.paths import Inputs
from ...predict.review.loop import ReviewLoop
from ...registry import MODELS
from .workload import BATCH, names_of

CLASSES, TARGET, FITS = 100, 95, 3
SCATTER = 3  # The length of the noise around a class's unit text feature.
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
        _write_encoded_images(model, photos := Path(root, 'photos'), count)
        start = time.perf_counter()
        folder, project = _folder(model, photos), Path(root, 'project')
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
                review.answer({path: model.classes[int(Path(path).stem) % CLASSES]})
                review.progress()
                path = next(iter(review.ask()), path)
                times.turns.append(time.perf_counter() - start)
    return times


def _write_encoded_images(model: Method, photos: Path, count: int) -> None:
    """Encoding would take hours on a CPU, so we cache made-up features for images of one pixel."""
    photos.mkdir()
    for number in range(count):
        Image.new('RGB', (1, 1), number).save(photos / f'{number:08}.png')
    texts, numbers = model.prompts.untouched.mean(dim=0), itertools.count()

    def made_up(pixels: Tensor) -> Tensor:
        own = texts[[next(numbers) % CLASSES for _ in pixels]]
        return F.normalize(own + SCATTER * F.normalize(torch.randn_like(own)))

    # A model with changed methods would not use the cache, so we change only its loader.
    loader = (folder := _folder(model, photos)).loader
    loader.prepare, loader.reader = made_up, replace(loader.reader, fit=lambda image: image)
    folder.features()


def _folder(model: Method, photos: Path) -> Folder:
    paths, catalog = Inputs([photos]).paths, Catalog(cached=True)
    catalog.survey(paths)
    return Folder(model, paths, catalog, BATCH, workers=0)


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
