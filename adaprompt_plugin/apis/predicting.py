"""One run of `adaprompt predict`, from the checks to the closing summary."""

import functools
import sys
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F

from ..devices import device_notice
from ..engine.loading import load_images
from ..errors import UserError, abridge
from ..files import write_json
from ..methods import AutoTower, Method, strangers
from ..methods.state import refuse_losing_labels
from ..predict.export import classifier_of, export_classifier
from ..predict.job import Job, Plan, make_plan
from ..predict.label_studio import write_tasks
from ..predict.passes import Passes
from ..predict.predictions import Predictions
from ..predict.report import Report, make_report
from ..predict.review.page import suggestion_count, write_page
from ..predict.review.sample import random_sample
from ..predict.summary import summarise
from ..predict.taught import Taught
from ..predict.tree import write_tree
from ..predict.true_labels import UNLABELLED
from ..predict.writing import write_predictions, write_unfinished
from ..stopping import Stopped


def run_predict(job: Job) -> Report:
    plan = make_plan(job, _tell)
    model = plan.spec.build()
    with plan.privacy.applied():
        return _run(job, plan, model)


def _run(job: Job, plan: Plan, model: Method) -> Report:
    if job.export:
        classifier_of(model, job.export)  # It may depend on the method's options.
    _show(device_notice(model.backbone.device))
    _show(f'Images: {len(plan.inputs.paths):,}. Classes: {abridge(map(repr, model.classes))}.\n')

    model.value_ranges = dict(ranges := plan.catalog.ranges.widened(model.value_ranges))
    plan.catalog.ranges = ranges
    _teach(job, plan, model)
    if job.save_state:
        refuse_losing_labels(job.save_state, model)
    predictions = (passes := _predict(job, plan, model)).predictions
    if _is_taught(model):
        _mark_as_taught(plan, passes)
    if job.reject:
        _reject(passes)
    _overrule(predictions, plan.taught, plan.taught.lessons)
    report = make_report(predictions, plan.labels, model.updates, plan.taught) | model.findings()
    report |= model.backbone.speed_settings
    _overrule(predictions, plan.taught, plan.taught.places)  # The report has scored the sample.
    kept = _write(job, plan, passes, report)

    saved = map(str, filter(None, job.outputs.values()))
    remarks = _doubts(job, plan, model, predictions) + _remarks(job, plan, model, report)
    if kept:
        remarks.append(f'Copies kept, since they may be the last: {abridge(kept, 3)}.')
    closing = [*remarks, f'Saved {", ".join(saved)}']
    _show('\n\n'.join([summarise(report), '\n'.join(closing)]))
    return report


def _teach(job: Job, plan: Plan, model: Method) -> None:
    files = [*plan.inputs.paths, *(row.path for row in plan.taught.elsewhere)]
    rows, size = plan.taught.lessons, plan.spec.description.batch_size
    paths, stored = [files[row] for row in rows], not job.no_store
    loader = load_images(model, paths, size, plan.spec.seed, plan.catalog, stored=stored)
    loader.on_unreadable = lambda error: _tell(f'Not taught: {error}')
    if batches := [(batch['samples'][:, 1], batch['features']) for batch in loader]:
        places, features = zip(*batches, strict=True)
        read = [rows[place] for place in np.concatenate(places)]
        fingerprints = [plan.catalog.fingerprint(files[row]) for row in read]
        model.teach(torch.cat(features), plan.taught.labels[read].tolist(), fingerprints)


def _is_taught(model: Method) -> bool:
    return bool(model.stage_chain and len(model.stage_chain.taught_features))


def _mark_as_taught(plan: Plan, passes: Passes) -> None:
    """The images that loaded state was taught keep their labels too."""
    rows, features = passes.features()
    fingerprints = [passes.predictions.fingerprints[row] for row in rows]
    labels = passes.model.taught_labels(features, fingerprints).numpy()
    found = (labels >= 0) & ~plan.taught.given[rows]
    plan.taught.labels[rows[found]] = labels[found]


def _overrule(predictions: Predictions, taught: Taught, rows: Iterable[int]) -> None:
    for row in (row for row in rows if row < len(predictions.paths)):
        predictions.overrule(row, taught.labels[row])


def _predict(job: Job, plan: Plan, model: Method) -> Passes:
    paths, size, seed = plan.inputs.paths, plan.spec.description.batch_size, plan.spec.seed
    loader = load_images(
        model, paths, size, seed, plan.catalog, not job.keep_order, not job.no_store
    )
    if job.workers is not None:
        loader.options['num_workers'] = job.workers
    loader.on_unreadable = functools.cache(_tell)  # Once, also with a second pass.
    predictions = Predictions(paths, model.classes, job.top_k, plan.catalog)
    predictions.writes_zero_shot = job.zero_shot
    passes = Passes(
        model, loader, predictions, _tell, bool(job.review or job.reject or _is_taught(model))
    )
    whole = not job.no_adapt and (job.second_pass or not job.keep_order)
    try:
        if whole and isinstance(model, AutoTower):
            passes.settle_and_fit(model)
        elif whole and model.fits_at_once:
            passes.at_once()
        else:
            passes.stream(not job.no_adapt, twice=job.second_pass and model.cumulative)
    except (Exception, KeyboardInterrupt, Stopped):
        if done := int(predictions.done.sum()):
            place = write_unfinished(job.out, predictions)
            _tell(f'The predictions so far, for {done:,} of {len(paths):,} images, are in {place}.')
        raise
    if not predictions.done.any():
        raise UserError('None of the images could be read, so nothing was written.')
    return passes


@torch.no_grad()
def _reject(passes: Passes) -> None:
    (rows, features), predictions = passes.features(), passes.predictions
    if len(rows) < strangers.FEWEST_IMAGES:
        _tell('Too few of the images could be read for --reject.')
        return
    features = F.normalize(features)
    scores = strangers.belonging(features, passes.model.text_logits(features)).cpu().numpy()
    predictions.belonging = np.zeros(len(predictions.paths))
    predictions.belonging[rows], predictions.rejected[rows] = scores, scores < strangers.THRESHOLD


def _suggestions(plan: Plan, passes: Passes) -> list[int]:
    """Among the images that have no label yet, and that are neither strangers nor the sample."""
    model, predictions = passes.model, passes.predictions
    free = predictions.done & ~plan.taught.given & ~predictions.rejected
    free[random_sample(predictions, plan.taught)] = False
    count = suggestion_count(len(model.classes))
    if model.tunes_image_tower:  # Asking it would encode everything again.
        doubtful = predictions.confidences[:, 0].argsort(kind='stable')
        return doubtful[free[doubtful]][:count].tolist()
    rows, features = passes.features()
    asked = free[rows] | np.isin(rows, plan.taught.lessons)  # It knows those that it was taught.
    fingerprints = [predictions.fingerprints[row] for row in rows[asked]]
    best = model.suggest(features[torch.from_numpy(asked)], count, fingerprints)
    return rows[asked][best.numpy()].tolist()


def _write(job: Job, plan: Plan, passes: Passes, report: Report) -> list[str]:
    """Returns the copies in the sorted tree that may be the last of their pictures."""
    model, predictions = passes.model, passes.predictions
    write_predictions(job.out, predictions)
    if job.save_state:
        model.save_state(job.save_state)
    if job.report:
        write_json(job.report, report)
    if job.label_studio:
        write_tasks(job.label_studio, predictions, type(model).__name__)
    if job.review:
        write_page(job.review, predictions, plan.taught, _suggestions(plan, passes))
    kept = write_tree(job.sort_into, predictions, job.copy) if job.sort_into else []
    if job.export:
        export_classifier(model, job.export)
    if plan.gallery:
        for row in predictions.rows():
            plan.gallery.draw(
                row + 1, predictions.paths[row], plan.catalog, predictions.ranking(row)
            )
    return kept


def _doubts(job: Job, plan: Plan, model: Method, predictions: Predictions) -> list[str]:
    doubts, labels = [], predictions.zero_shot[predictions.done]
    if not job.keep_order:  # The method saw them shuffled.
        labels = np.random.default_rng(0).permutation(labels)
    if model.backbone.random_weights:
        doubts.append('THESE PREDICTIONS COME FROM RANDOM WEIGHTS. Set --pretrained.')
    if not job.no_adapt and not model.updates and (advice := model.idle_advice()):
        doubts.append(f'This run never adapted: {advice}')
    if not job.no_adapt and model.updates and (advice := model.harm_advice(labels)):
        doubts.append(f'Warning: {advice}')
    if (checked := plan.taught.sample) and checked != random_sample(predictions, plan.taught)[
        : len(checked)
    ]:
        doubts.append(
            'The checked sample was drawn from other files, and says nothing of new ones.'
        )
    return doubts


def _remarks(job: Job, plan: Plan, model: Method, report: Report) -> list[str]:
    remarks = []
    if job.second_pass and not (model.cumulative or model.fits_at_once):
        remarks.append(
            f'The second pass was skipped: {type(model).__name__} carries nothing from one image '
            'to the next.'
        )
    if others := plan.inputs.passed_over:
        remarks.append(f'Passed over as not images: {others.total():,} ({abridge(others)}).')
    if plan.labels and (unlabelled := int((plan.labels.values == UNLABELLED).sum())):
        remarks.append(f'Images without a label, left out of the accuracy: {unlabelled:,}.')
    if plan.labels and (unused := plan.labels.unused):
        remarks.append(f'Rows of {job.labels} that name none of the images: {abridge(unused, 3)}.')
    if absent := [row.path for row in plan.taught.absent]:
        remarks.append(f'Rows of {job.teach} that name no image: {abridge(absent, 3)}.')
    if replaced := plan.taught.replaced:
        remarks.append(f'Not the pictures that {job.teach} labelled: {abridge(replaced, 3)}.')
    if unreadable := report['unreadable']:
        remarks.append(f'Unreadable, and missing from {job.out}: {abridge(unreadable, 3)}.')
    return remarks


def _show(text: str) -> None:
    """The terminal's encoding may lack a letter of a name, or a file's name may not be text."""
    encoding = sys.stdout.encoding or 'utf-8'
    print(text.encode(encoding, 'backslashreplace').decode(encoding), flush=True)


def _tell(message: str) -> None:
    print(message, file=sys.stderr)
