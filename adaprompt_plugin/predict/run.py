"""One run of `adaprompt predict`, from the checks to the closing summary."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..methods import Method
from ..methods.core.state import refuse_losing_labels
from ..streams.driver import Progress, drive
from ..streams.loader import Batch
from ..streams.loading import shuffled_rows
from ..utils.devices import device_notice
from ..utils.errors import UserError, abridge
from ..utils.files import write_json
from ..utils.signals import Stopped, StopRequest
from . import outliers
from .folder import Folder
from .inputs.true_labels import UNLABELLED
from .job import Job, Plan, make_plan
from .outputs.export import classifier_of, export_classifier
from .outputs.label_studio import write_tasks
from .outputs.report import Report, make_report
from .outputs.summary import summarise
from .outputs.table import write_predictions, write_unfinished
from .outputs.tree import write_tree
from .predictions import Predictions
from .remarks import doubts, omissions
from .review.page import suggestion_count, write_page
from .review.sample import random_sample
from .target import keep_reviewed_labels, review_figures
from .terminal import show, tell


def run_predict(job: Job) -> Report:
    plan = make_plan(job, tell)
    with plan.privacy.applied():
        encoder = plan.spec.build_encoder()
    return run_plan(job, plan, encoder)


def run_plan(job: Job, plan: Plan, encoder: Method) -> Report:
    """`encoder` comes from `build_encoder`, and keeps the tower that `--fast` may have chosen."""
    with plan.privacy.applied():
        return _run(job, plan, plan.spec.complete(encoder, store_features=not job.no_store))


def _run(job: Job, plan: Plan, model: Method) -> Report:
    if job.export:
        classifier_of(model, job.export, job.int8)  # This refuses a model that cannot be exported.
    show(device_notice(model.backbone.device))
    show(f'Images: {len(plan.inputs.paths):,}. Classes: {abridge(map(repr, model.classes))}.\n')

    fitted = model.stage_chain.features if model.stage_chain else None  # Those of loaded state.
    _teach(job, plan, model)
    if job.save_state:
        refuse_losing_labels(job.save_state, model)
    folder, predictions = _predict(job, plan, model)
    # Loaded state may have been taught images that the table does not name.
    known = (predictions.taught != UNLABELLED) & ~plan.taught.given
    plan.taught.labels[np.flatnonzero(known)] = predictions.taught[known]
    if job.reject:
        outliers.reject(folder, predictions, fitted, tell)
    report = make_report(predictions, plan.labels, model.updates, plan.taught) | model.findings()
    report |= model.backbone.speed_settings
    for row in np.flatnonzero(plan.taught.checked).tolist():  # The report has scored the sample.
        predictions.overrule(row, plan.taught.labels[row])
    if plan.reviewed and job.target:
        report['review'] = review_figures(plan.reviewed, job.target, predictions)
    kept = _write(job, plan, folder, predictions, report)

    saved = map(str, filter(None, job.outputs.values()))
    remarks = [
        *doubts(job, plan, model, predictions),
        *omissions(job, plan, model, report, predictions.done),
    ]
    if kept:
        remarks.append(f'Copies kept, since they may be the last: {abridge(kept, 3)}.')
    closing = [*remarks, f'Saved {", ".join(saved)}']
    show('\n\n'.join([summarise(report), '\n'.join(closing)]))
    return report


def _teach(job: Job, plan: Plan, model: Method) -> None:
    files = [*plan.inputs.paths, *(row.path for row in plan.taught.elsewhere)]
    if rows := plan.taught.to_teach:
        folder = _folder(job, plan, model, [files[row] for row in rows])
        folder.on_unreadable = lambda error: tell(f'Not taught: {error}')
        folder.teach(plan.taught.labels[rows].tolist())


def _folder(job: Job, plan: Plan, model: Method, paths: Sequence[str]) -> Folder:
    size = plan.spec.description.batch_size
    return Folder(model, paths, plan.catalog, size, plan.spec.seed, workers=job.workers)


def _predict(job: Job, plan: Plan, model: Method) -> tuple[Folder, Predictions]:
    def play(batches: Any, take: Callable[[Batch], None], **options: Any) -> None:
        with StopRequest().listening() as stop:
            drive(batches, take, Progress(len(paths), tell), stop, **options)
        stop.raise_if_asked()

    folder = _folder(job, plan, model, paths := plan.inputs.paths)
    folder.order = None if job.keep_order else shuffled_rows(len(paths), plan.spec.seed)
    tell_once = functools.cache(tell)  # A second pass meets the same files again.
    folder.on_unreadable = lambda error: tell_once(str(error))
    folder.play, folder.keeps_features = play, bool(job.review or job.reject)
    predictions = Predictions(paths, model.classes, job.top_k, plan.catalog)
    predictions.writes_zero_shot = job.zero_shot
    if plan.reviewed:
        keep_reviewed_labels(plan.reviewed, predictions)
    as_a_whole = not job.no_adapt and (job.second_pass or not job.keep_order)
    try:
        if as_a_whole and model.fits_at_once:
            folder.fit(predictions)
        else:
            folder.stream(predictions, not job.no_adapt, job.second_pass and model.cumulative)
    except (Exception, KeyboardInterrupt, Stopped):
        if done := int(predictions.done.sum()):
            place = write_unfinished(job.out, predictions)
            tell(f'The predictions so far, for {done:,} of {len(paths):,} images, are in {place}.')
        raise
    if not predictions.done.any():
        raise UserError('None of the images could be read, so nothing was written.')
    return folder, predictions


def _suggestions(plan: Plan, folder: Folder, predictions: Predictions) -> list[int]:
    """The unlabelled rows to ask about. Outliers and the random sample are left out."""
    model = folder.model
    free = predictions.done & ~plan.taught.given & ~predictions.rejected
    free[random_sample(predictions, plan.taught)] = False
    count = suggestion_count(len(model.classes))
    if model.tunes_image_tower:  # Such a model would have to encode every image again.
        doubtful = predictions.confidences[:, 0].argsort(kind='stable')
        return doubtful[free[doubtful]][:count].tolist()
    # The taught images are never suggested, but they show where the model needs no more labels.
    free[[row for row in plan.taught.to_teach if row < len(free)]] = True
    return folder.suggest(count, among=free)


def _write(
    job: Job, plan: Plan, folder: Folder, predictions: Predictions, report: Report
) -> list[str]:
    """Returns the copies in the sorted tree that may be the last of their pictures."""
    model = folder.model
    write_predictions(job.out, predictions)
    if job.save_state:
        model.save_state(job.save_state)
    if job.report:
        write_json(job.report, report)
    if job.label_studio:
        write_tasks(job.label_studio, predictions, type(model).__name__)
    if job.review:
        write_page(job.review, predictions, plan.taught, _suggestions(plan, folder, predictions))
    kept = write_tree(job.sort_into, predictions, job.copy) if job.sort_into else []
    if job.export:
        export_classifier(model, job.export, job.int8, job.flag_unfamiliar)
    if plan.gallery:
        for row in predictions.rows():
            plan.gallery.draw(
                row + 1, predictions.paths[row], plan.catalog, predictions.ranking(row)
            )
    return kept
