"""What `adaprompt predict` was asked for, and every check that needs no weights."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, repeat
from pathlib import Path
from typing import Any

from more_itertools import unique_justseen

from ..classes.phrases import Classes, described, phrases_of
from ..images.catalog import Catalog
from ..ops.familiarity import FEWEST_EXAMPLES
from ..utils.errors import UserError, require_count
from ..utils.files import refuse_overwriting, require_writable
from ..utils.image_names import is_url, local_file
from ..utils.privacy import Privacy
from .inputs.class_folders import classes_from_folders, labels_from_folders
from .inputs.classes import class_numbers, named_classes
from .inputs.label_rows import LabelRow
from .inputs.label_tables import read_label_rows
from .inputs.matching import Matcher, labels_nothing
from .inputs.paths import Inputs, require_local
from .inputs.taught import Taught, taught_by
from .inputs.true_labels import UNLABELLED, Labels, class_reader, labels_of, new_classes
from .model_spec import ModelSpec, require_teachable, specify_model
from .outliers import FEWEST_IMAGES
from .outputs.export import check_export, knows_too_few_images
from .outputs.irreplaceable import refuse_replacing
from .outputs.label_studio import check_tasks, interface_path
from .outputs.pictures import Gallery
from .outputs.table import check_output
from .outputs.tree import check_tree
from .review.page import check_page
from .review.table import ReviewTable, is_review_table
from .target import reviewed_table
from .terminal import tell

ROW_OVERHEAD = 12  # Bytes of a row for each class in it, beside the name.
MOST_LABELS = 100_000_000  # Images times --top-k. Each takes 8 bytes of memory.


@dataclass(frozen=True)
class Job:
    """The command's flags. `model_options` are keyword arguments of `specify_model`."""

    images: Sequence[str]
    out: str
    method: str | None
    classes: Sequence[str] | None
    classes_file: str | None
    class_folders: bool
    labels: str | None
    keep_order: bool
    second_pass: bool
    no_adapt: bool
    top_k: int
    workers: int | None
    show_dir: str | None
    report: str | None
    load_state: str | None
    save_state: str | None
    export: str | None
    int8: bool
    flag_unfamiliar: bool
    teach: str | None
    target: float | None
    review: str | None
    reject: bool
    zero_shot: bool
    sort_into: str | None
    copy: bool
    label_studio: str | None
    no_store: bool
    model_options: Mapping[str, Any]
    fps: float | None = None

    @property
    def outputs(self) -> dict[str, Any]:
        return {
            '--out': self.out,
            '--report': self.report,
            '--save-state': self.save_state,
            '--export': self.export,
            '--show-dir': self.show_dir,
            '--review': self.review,
            '--label-studio': self.label_studio,
            "Label Studio's interface": self.label_studio and interface_path(self.label_studio),
            '--sort-into': self.sort_into,
        }


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    catalog: Catalog
    labels: Labels | None
    taught: Taught
    reviewed: ReviewTable | None  # Only with --target.
    spec: ModelSpec
    gallery: Gallery | None
    privacy: Privacy


@dataclass(frozen=True)
class Checked:
    """What is known of a job before any image is read."""

    inputs: Inputs
    spec: ModelSpec
    classes: list[str]
    added: list[str]  # The classes that the table of --teach has added.
    numbers: Mapping[int, str]
    labels: Labels | None  # Only with --class-folders.
    rows: Mapping[str, Sequence[LabelRow]]  # Of each table.
    reviewed: ReviewTable | None


def check_job(job: Job, inputs: Inputs | None = None) -> Checked:
    """Make the checks that read no image. The images are listed unless `inputs` has them."""
    require_count('--top-k', job.top_k)
    if job.workers is not None:
        require_count('--workers', job.workers, least=0)
    if job.copy and not job.sort_into:
        raise UserError('--copy goes with --sort-into FOLDER. Give both, or neither.')
    if (job.int8 or job.flag_unfamiliar) and not job.export:
        flag = '--int8' if job.int8 else '--flag-unfamiliar'
        raise UserError(f'{flag} goes with --export FILE.onnx. Give both, or neither.')
    read = [('--classes-file', job.classes_file), ('--labels', job.labels), ('--teach', job.teach)]
    read += [('--method', job.method), ('--load-state', job.load_state)]
    require_local([*job.outputs.items(), *read])
    refuse_overwriting(
        job.outputs, [*read, *(('IMAGES', p) for p in job.images if os.path.isfile(p))]
    )
    inputs = inputs or Inputs(job.images, job.fps, tell)
    classes = list(given := _classes(job, inputs))
    numbers = class_numbers(job.classes_file) if job.classes_file else {}
    labels = labels_from_folders(inputs, classes, numbers) if job.class_folders else None
    rows = {table: read_label_rows(table) for table in (job.labels, job.teach) if table}
    reviewed = None if job.target is None else reviewed_table(job.teach, job.target)
    added = _added_classes(job.teach, rows[job.teach], reviewed, classes) if job.teach else []
    worded = described(classes := [*classes, *added], phrases_of(given))
    spec = specify_model(job.method, worded, state=job.load_state, **job.model_options)
    if len(inputs.paths) * min(job.top_k, len(classes)) > MOST_LABELS:
        raise UserError(
            f'A run writes up to {MOST_LABELS:,} labels. For {len(inputs.paths):,} images, lower '
            f'--top-k to {MOST_LABELS // len(inputs.paths):,}.'
        )
    _check_outputs(job, inputs, spec)
    return Checked(inputs, spec, classes, added, numbers, labels, rows, reviewed)


def make_plan(job: Job, tell: Callable[[str], None], checked: Checked | None = None) -> Plan:
    """Reading every file may take long, so it comes after the checks of `check_job`."""
    checked = checked or check_job(job)
    inputs, spec, classes, labels = checked.inputs, checked.spec, checked.classes, checked.labels
    privacy, catalog = Privacy([*inputs.paths, job.load_state]), Catalog(cached=not job.no_store)
    with privacy.applied():
        catalog.survey(inputs.paths, tell)
        matches = {
            table: Matcher(table, inputs.paths, catalog).match(rows)
            for table, rows in checked.rows.items()
        }
    class_of = class_reader(classes, checked.numbers)
    if job.labels:
        labels = labels_of(matches[job.labels], len(inputs.paths), class_of)
        if (labels.values == UNLABELLED).all():
            raise labels_nothing(job.labels, matches[job.labels], inputs.paths)
    taught = Taught.nothing(len(inputs.paths))
    if job.teach:
        fingerprints = list(map(catalog.fingerprint, inputs.paths))
        taught = taught_by(matches[job.teach], fingerprints, class_of)
        taught.new_classes = checked.added
        privacy.add(elsewhere := [row.path for row in taught.elsewhere])
        catalog.survey(elsewhere, tell)
    _check_method(job, spec, taught, len(inputs.paths))
    with privacy.applied():
        gallery = Gallery(job.show_dir, classes) if job.show_dir else None
    return Plan(inputs, catalog, labels, taught, checked.reviewed, spec, gallery, privacy)


def _classes(job: Job, inputs: Inputs) -> Classes:
    if classes := named_classes(job.classes, job.classes_file, job.load_state):
        return classes
    if job.class_folders:
        return classes_from_folders(inputs)
    raise UserError('Name the classes with --classes, --classes-file or --class-folders.')


def _added_classes(
    table: str, rows: Sequence[LabelRow], reviewed: ReviewTable | None, classes: Sequence[str]
) -> list[str]:
    """The classes that the user made while reviewing. Any other unknown label may be a typo."""
    from_review = is_review_table(table)
    names = [row.label for row in rows if row.new_class or from_review]
    return new_classes([*names, *(reviewed.guesses.values() if reviewed else ())], classes)


def _check_method(job: Job, spec: ModelSpec, taught: Taught, images: int) -> None:
    if taught.to_teach:
        require_teachable(spec)
    meets_enough = job.load_state or (images >= FEWEST_EXAMPLES and not job.no_adapt)
    if job.flag_unfamiliar and not (meets_enough and spec.description.method.get('stages')):
        raise knows_too_few_images()
    if job.reject and spec.method.tunes_image_tower:
        raise UserError('--reject needs a method that leaves the image tower alone, such as auto.')
    if job.reject and images < FEWEST_IMAGES:
        raise UserError(f'--reject compares images with each other. Give at least {FEWEST_IMAGES}.')


def _check_outputs(job: Job, inputs: Inputs, spec: ModelSpec) -> None:
    images = inputs.paths
    files = unique_justseen(map(local_file, images))
    refuse_overwriting(
        job.outputs, chain(spec.description.input_files(), zip(repeat('IMAGES'), files))
    )
    refuse_replacing(job.outputs)
    longest = max(map(len, spec.classes)) + ROW_OVERHEAD
    check_output(job.out, sum(map(len, images)) + len(images) * longest * min(job.top_k, 5))
    for path in filter(None, (job.report, job.save_state)):
        require_writable(path)
    if job.export:
        check_export(spec.method, job.export, job.int8)
    if job.review:
        check_page(job.review, len(images))
    if job.label_studio:
        check_tasks(job.label_studio, spec.classes)
    if job.sort_into:
        others = [path for flag, path in job.outputs.items() if flag != '--sort-into']
        check_tree(job.sort_into, [*inputs.given, *images], others)
    for folder in filterfalse(is_url, inputs.given) if job.show_dir else ():
        if Path(job.show_dir or '').resolve().is_relative_to(Path(folder).resolve()):
            raise UserError(
                f'--show-dir lies within {folder}, where the next run would take its pictures for '
                'input. Choose a folder outside.'
            )
