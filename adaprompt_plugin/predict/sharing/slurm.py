"""`adaprompt predict --slurm`: an array encodes, and a job that waits for it fits.

The fit gets the same resources as a task. It would not find the tasks' features on a node with
other hardware, and a login node is no place for it.
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...cluster import slurm
from ...images.decoding import needed_range
from ...utils.devices import device_notice
from ...utils.errors import UserError
from ..inputs.paths import Inputs
from ..job import Job, check_job, make_plan
from ..run import run_plan
from ..terminal import show, tell
from .job_folder import JobFolder
from .notes import Notes
from .shares import WAY_ON, Share, choose_encoder, refuse_no_store, require_cacheable, share_out

PROBED_IMAGES = 64
FIT_REQUEUES = 3  # A fit starts afresh, so one that is too slow for its time limit never ends.


@dataclass(frozen=True)
class Fit:
    """What the last job is sent. It could not list the inputs again if they were piped in."""

    job: Job
    inputs: Inputs
    firsts: Sequence[str]
    tasks: int
    notes: Notes


def predict_on_slurm(job: Job, request: slurm.ArrayRequest, wait: bool) -> int:
    """Returns the number of unreadable images, or 0 if it does not wait."""
    refuse_no_store(job, '--slurm')
    folder = JobFolder.beside(job.out)
    # This node need not have the tasks' hardware.
    here = dict(job.model_options, device='cpu', amp=False, gpu_decode=False)
    checked = check_job(replace(job, model_options=here))
    if checked.inputs.has_credentials:  # They would lie in the jobs' files.
        raise UserError(
            'Slurm tasks do not get the credentials in a URL. Give them through the environment '
            "or fsspec's config."
        )
    job = replace(job, images=checked.inputs.given)
    # Building the model also downloads its weights, which a compute node may be unable to do.
    require_cacheable(checked.spec.build_encoder(), '--slurm')

    batches = math.ceil(len(checked.inputs.paths) / checked.spec.description.batch_size)
    count, notes = min(request.at_once, request.array_limit, batches), Notes()
    shares = share_out(job, checked, count, notes)
    fit = Fit(job, checked.inputs, shares[0].firsts, count, notes)
    jobs = _submit(shares, fit, request, folder)
    stopping = f'scancel {" ".join(jobs)}'
    show(
        f'Tasks: {count:,}, as job {jobs[-2]}. Job {jobs[-1]} then fits, and writes {job.out}.\n'
        f'The logs and the summary go to {folder.path}. To stop the jobs: {stopping}'
    )
    if not wait:
        return 0
    try:
        slurm.wait_for(jobs[-1])
    except KeyboardInterrupt:
        tell(f'The jobs go on. To stop them: {stopping}')
        raise
    return _outcome(folder, notes)


def _submit(
    shares: list[Share], fit: Fit, request: slurm.ArrayRequest, folder: JobFolder
) -> list[str]:
    jobs: list[str] = []

    def add(step: Callable[[JobFolder, Any], None], parts: Sequence[Any], after: str) -> None:
        task, dependency = partial(_in, os.getcwd(), step, folder), jobs and f'{after}:{jobs[-1]}'
        jobs.append(slurm.submit(task, parts, request, folder.path, dependency or None))
        folder.write('jobs', jobs)

    # Images of more than 8 bits share one value range, so all must be seen before any is encoded.
    # If the probe misses a few, the fit encodes those again whose range has turned out too narrow.
    paths = fit.inputs.paths
    deep = any(map(needed_range, paths[:: math.ceil(len(paths) / PROBED_IMAGES)]))
    fit.notes.start()
    try:
        folder.start()
        if deep and len(shares) > 1:
            add(_survey, shares, after='')
        add(_encode, shares, after='afterok')
        add(_fit, [fit], after='afterany')
    except BaseException:
        if jobs:
            slurm.cancel(jobs)
        fit.notes.discard()
        raise
    return jobs


def _outcome(folder: JobFolder, notes: Notes) -> int:
    notes.discard()
    if (outcome := folder.read('outcome')) is None:
        raise UserError(f'The fit did not finish. Its log is in {folder.path}. {WAY_ON}')
    if 'error' in outcome:
        raise UserError(outcome['error'])
    with folder.open_summary('r') as summary:
        show(summary.read().rstrip())
    return outcome['unreadable']


# The rest runs on the compute nodes.


def _in(place: str, step: Callable[[JobFolder, Any], None], folder: JobFolder, part: Any) -> None:
    """A mistake gets one line in the log, and is left where the waiting command will find it."""
    fits = step is _fit
    try:
        with slurm.requeued_if_stopped(FIT_REQUEUES if fits else slurm.MOST_REQUEUES):
            os.chdir(place)  # Slurm goes to /tmp if a node lacks the folder.
            step(folder, part)
    except (UserError, OSError) as error:
        tell(f'error: {error}')
        folder.write('outcome' if fits else 'task', dict(error=str(error)))
        if fits:  # With --no-wait, this is where the user looks.
            with folder.open_summary('a') as summary:
                summary.write(f'error: {error}\n')
        sys.exit(1)


def _survey(folder: JobFolder, share: Share) -> None:
    share.survey(tell)


def _encode(folder: JobFolder, share: Share) -> None:
    catalog = share.survey(tell)
    model = (spec := share.specify()).build_encoder()
    tell(device_notice(spec.device))
    share.encode(spec, model, catalog, tell)


def _fit(folder: JobFolder, fit: Fit) -> None:
    job, notes = fit.job, fit.notes
    notes.require_shared()
    with folder.open_summary('w') as summary, redirect_stdout(summary):
        encoded = notes.encoded()
        _check_tasks(fit.tasks - len(encoded), fit.tasks, folder)
        plan = make_plan(job, tell, check_job(job, fit.inputs))
        ranges = plan.catalog.ranges
        if any(own.widened({k: ranges[k] for k in own if k in ranges}) != own for own in encoded):
            show('Some images of more than 8 bits need a wider range, and are encoded again.')
        model = plan.spec.build_encoder()
        with plan.privacy.applied():
            choose_encoder(model, [*fit.firsts, *plan.inputs.paths], plan.catalog, notes)
        report = run_plan(job, plan, model)
    folder.write('outcome', dict(unreadable=len(report['unreadable'])))
    notes.discard()


def _check_tasks(unfinished: int, tasks: int, folder: JobFolder) -> None:
    """The fit can finish one share as quickly as a new task would, but not several."""
    if unfinished:
        reason = (folder.read('task') or {}).get('error', f'The logs are in {folder.path}.')
        news = f'{unfinished:,} of {tasks:,} tasks did not finish. {reason}'
        if unfinished > 1:
            raise UserError(news if WAY_ON in news else f'{news} {WAY_ON}')
        show(f'{news} The fit encodes the images that it has left.')
