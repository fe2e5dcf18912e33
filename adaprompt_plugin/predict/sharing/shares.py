"""A share is the run of images that one task fingerprints and encodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ...classes.phrases import Classes
from ...images.catalog import Catalog
from ...images.depth import Ranges
from ...images.sources import container_of
from ...methods import Method
from ...methods.core.state import read_state
from ...streams.driver import Progress, drive
from ...streams.loading import shuffled_rows
from ...utils.errors import UserError
from ...utils.files import cache_dir
from ...utils.privacy import Privacy
from ...utils.signals import StopRequest
from ..folder import Folder
from ..job import Checked, Job
from ..model_spec import ModelSpec, specify_model
from .notes import Notes

FIRST_IMAGES = 64  # `--fast` chooses its tower on the first of these that can be read.
SLACK = 0.05  # An end of a share may move by this part of its length, to keep a shard whole.
WAY_ON = 'The same command goes on from the features that are cached.'


@dataclass(frozen=True)
class Share:
    """Everything that a task is sent. It does not have to list the inputs again."""

    number: int
    paths: Sequence[str]
    firsts: Sequence[str]  # The images that a single process would read first.
    job: Job
    classes: Classes
    notes: Notes

    def specify(self) -> ModelSpec:
        """Each task does this itself, to find its own device and to import a user's modules."""
        job = self.job
        return specify_model(job.method, self.classes, state=job.load_state, **job.model_options)

    def survey(self, tell: Callable[[str], None]) -> Catalog:
        """Fingerprint the images for the fit, and tell the other tasks their value ranges."""
        self.notes.require_shared()
        catalog = Catalog(cached=True)
        with self._privacy().applied():
            catalog.survey(self.paths, tell)
        self.notes.note_surveyed(self.number, catalog.ranges)
        return catalog

    def encode(
        self, spec: ModelSpec, model: Method, catalog: Catalog, tell: Callable[[str], None]
    ) -> None:
        """Add the missing features to the cache. The fit will name the unreadable images."""
        own_kinds = list(catalog.ranges)
        of_state = read_state(spec.state)['state']['value_ranges'] if spec.state else {}
        catalog.ranges = self.notes.ranges().widened(catalog.ranges, of_state)
        with self._privacy().applied():
            choose_encoder(model, [*self.firsts, *self.paths], catalog, self.notes)
            size, workers = spec.description.batch_size, self.job.workers
            loader = Folder(model, self.paths, catalog, size, workers=workers).loader
            loader.on_unreadable, cache = lambda error: None, loader.reader.cache
            assert cache
            with StopRequest().listening() as stop:
                progress = Progress(len(self.paths), tell)
                drive(loader, lambda batch: None, progress, stop, lambda: not cache.writable)
        stop.raise_if_asked(f'. {WAY_ON}')
        if not cache.writable:
            raise UserError(f'The cache in {cache_dir()} cannot be written. Make room. {WAY_ON}')
        used = Ranges({kind: catalog.ranges[kind] for kind in own_kinds})
        self.notes.note_encoded(self.number, used)

    def _privacy(self) -> Privacy:
        return Privacy([*self.paths, self.job.load_state])


def share_out(job: Job, checked: Checked, count: int, notes: Notes) -> list[Share]:
    paths, spec = checked.inputs.paths, checked.spec
    order = range(len(paths)) if job.keep_order else shuffled_rows(len(paths), spec.seed)
    firsts, job = [paths[row] for row in order[:FIRST_IMAGES]], replace(job, images=())
    return [
        Share(number, paths[start:end], firsts, job, spec.worded_classes, notes)
        for number, (start, end) in enumerate(pairwise(_edges(paths, count)))
    ]


def _edges(paths: Sequence[str], count: int) -> list[int]:
    """Even cuts, each moved to the end of an archive or a clip if one is near."""

    def lies_between(row: int) -> bool:
        container = container_of(paths[row])
        return container is None or container != container_of(paths[row - 1])

    reach = int(SLACK * len(paths) / count)
    steps = sorted(range(-reach, reach + 1), key=abs)
    even = (number * len(paths) // count for number in range(1, count))
    cuts = (next(filter(lies_between, (row + step for step in steps)), row) for row in even)
    return [0, *cuts, len(paths)]


def choose_encoder(model: Method, paths: Sequence[str], catalog: Catalog, notes: Notes) -> None:
    """Have `--fast` choose its tower on `paths`, and check that all tasks use one cache key."""
    cache, backbone = (
        Folder(model, paths, catalog, FIRST_IMAGES).loader.reader.cache,
        model.backbone,
    )
    assert cache
    tower = backbone.speed_settings.get('fast', backbone.precision)
    notes.agree_on(cache.folder.name, f'{tower} on {backbone.device.type}')


def refuse_no_store(job: Job, launcher: str) -> None:
    if job.no_store:
        raise UserError(f'{launcher} needs the feature cache. Leave out --no-store.')


def require_cacheable(model: Method, launcher: str) -> None:
    if obstacle := model.obstacle_to_caching():
        raise UserError(
            f'The encoding cannot be shared out, since {obstacle}. '
            f'Choose a method such as auto, or run without {launcher}.'
        )
