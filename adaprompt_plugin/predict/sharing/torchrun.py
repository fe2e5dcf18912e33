"""`adaprompt predict` under torchrun. Each rank encodes a share, and rank 0 then fits alone."""

import os
import time

import torch
import torch.distributed as dist

from ...cluster.ranks import Ranks, start_process_group
from ...methods import Method
from ...utils.errors import UserError
from ..inputs.paths import Inputs
from ..job import Job, Plan, check_job, make_plan
from ..run import run_plan
from ..terminal import show, tell
from .notes import Notes
from .shares import WAY_ON, refuse_no_store, require_cacheable, share_out


def predict_on_ranks(job: Job) -> int:
    """Returns the number of unreadable images, which only rank 0 counts."""
    start_process_group('pytorch')
    ranks, notes = Ranks(WAY_ON), Notes()  # All ranks use the notes of rank 0.
    try:
        if ranks.rank:
            _help(job, ranks)
            return 0
        plan, model = _lead(job, ranks, notes)
    finally:
        notes.discard()
        dist.destroy_process_group()
    # The other ranks have ended, so nothing can time out, and their cores are free.
    threads = torch.get_num_threads() * int(os.environ['LOCAL_WORLD_SIZE'])
    torch.set_num_threads(min(threads, os.cpu_count() or 1))
    return len(run_plan(job, plan, model)['unreadable'])


def _lead(job: Job, ranks: Ranks, notes: Notes) -> tuple[Plan, Method]:
    refuse_no_store(job, 'torchrun')
    if ':' in (job.model_options['device'] or ''):
        raise UserError('Each rank takes a GPU of its own. Choose them with CUDA_VISIBLE_DEVICES.')
    checked = check_job(job)
    if checked.inputs.has_credentials and '-' in job.images:
        raise UserError('Only one rank can read standard input. List these URLs in a .txt file.')
    notes.start()
    shares = share_out(job, checked, ranks.size, notes)
    ranks.share((shares, checked.inputs.has_credentials))
    share = shares[0]
    require_cacheable(model := checked.spec.build_encoder(), 'torchrun')
    ranks.wait()
    started = time.perf_counter()
    catalog = share.survey(_tell_of_share)
    ranks.wait()
    plan = make_plan(job, tell, checked)  # It finds every fingerprint in the cache.
    share.encode(plan.spec, model, catalog, _tell_of_share)
    ranks.wait()
    seconds = time.perf_counter() - started
    show(f'Ranks: {ranks.size}. They filled the feature cache in {seconds:,.2f} s.')
    return plan, model


def _help(job: Job, ranks: Ranks) -> None:
    """The waits match those of `_lead`."""
    shares, has_credentials = ranks.share(None)
    if has_credentials:  # They are never sent. A process learns them as it lists the inputs.
        Inputs(job.images, job.fps, _keep_quiet)
    share = shares[ranks.rank]
    model = (spec := share.specify()).build_encoder()
    ranks.wait()
    catalog = share.survey(_keep_quiet)
    ranks.wait()
    share.encode(spec, model, catalog, _keep_quiet)
    ranks.wait()


def _tell_of_share(message: str) -> None:
    tell(f'Rank 0: {message}')


def _keep_quiet(message: str) -> None:
    """The shares are of one size, so the progress of rank 0 stands for all."""
