"""One run of `adaprompt review`: the checks, the encoding, and serving until it is stopped."""

import logging
import math
import os
import secrets
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import waitress
from flask import Flask

from ....images.catalog import Catalog
from ....images.decoding import pillow_settings
from ....streams.driver import Progress, drive
from ....streams.loader import Batch
from ....utils.devices import device_notice
from ....utils.errors import UserError, abridge, require_count
from ....utils.privacy import Privacy, allowed_bits
from ....utils.signals import SIGNALS, StopRequest
from ...folder import Folder
from ...inputs.classes import named_classes
from ...inputs.paths import Inputs, require_local
from ...model_spec import require_teachable, specify_model
from ...terminal import show, tell
from ..loop import ReviewLoop, check_target
from ..project import check_project
from .app import MOST_BYTES, make_app
from .browser import has_desktop, opened_in_browser
from .outputs import Outputs
from .refits import Refits
from .session import Session

HOST, LAST_PORT = '127.0.0.1', 65535
THREADS = 8  # A browser opens six connections, and answers must not queue behind pictures.
FIRST_FIT_SECONDS = 3  # A larger folder starts with zero-shot labels.


@dataclass(frozen=True)
class ReviewJob:
    """The command's flags. `model_options` are keyword arguments of `specify_model`."""

    images: Sequence[str]
    fps: float | None
    classes: Sequence[str] | None
    classes_file: str | None
    project: str | None
    target: float | None
    port: int
    no_browser: bool
    method: str | None
    workers: int | None
    no_store: bool
    load_state: str | None
    model_options: Mapping[str, Any]


def run_review(job: ReviewJob) -> None:
    check_target(job.target)
    if job.workers is not None:
        require_count('--workers', job.workers, least=0)
    require_local([('--project', job.project), ('--classes-file', job.classes_file)])
    inputs = Inputs(job.images, job.fps, tell)
    paths, project = inputs.paths, _project(job, inputs.given)
    with _listening(job.port) as listener, Privacy([*paths, job.load_state]).applied():
        review = _open_review(job, paths, project)
        with review, Refits(review) as refits:
            token = secrets.token_urlsafe(24)
            app = make_app(Session(review, refits), Outputs(review, refits, project), token)
            refits.first.wait(FIRST_FIT_SECONDS)
            _serve(app, listener, token, project, not job.no_browser)
            show(f'\n{_standing(review)}')
            if refits.pause.locked():
                show('The answers are saved. Waiting for the model to finish its fit.')
    show(f'The answers are in {project}. The same command goes on from here.')


def _project(job: ReviewJob, given: Sequence[str]) -> Path:
    folders = [Path(source).resolve() for source in given if os.path.isdir(source)]
    project = Path(job.project or f'{folders[0].name if folders else "images"}.review')
    if not job.project and folders and Path.cwd().is_relative_to(folders[0]):
        project = folders[0].parent / project
    for folder in (folder for folder in folders if project.resolve().is_relative_to(folder)):
        raise UserError(
            f'The project {project} lies within {folder}, where its sorted images would be taken '
            'for new ones. Give --project a folder outside.'
        )
    return project


def _listening(port: int) -> socket.socket:
    if not 0 <= port <= LAST_PORT:
        raise UserError(f'--port is a number from 1 to {LAST_PORT}, not {port}.')
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f'Cannot use port {port}: {reason}. Choose another --port.') from error


def _open_review(job: ReviewJob, paths: Sequence[str], project: Path) -> ReviewLoop:
    if not (classes := named_classes(job.classes, job.classes_file, job.load_state)):
        raise UserError('Name the classes with --classes or --classes-file.')
    spec = specify_model(job.method, classes, state=job.load_state, **job.model_options)
    require_teachable(spec)
    if not os.path.lexists(project):
        project.mkdir(allowed_bits(project.resolve()), parents=True)
    check_project(project, spec.classes)

    def play(batches: Any, take: Callable[[Batch], None]) -> None:
        with StopRequest().listening() as stop:
            drive(batches, take, Progress(len(paths), tell), stop)
        stop.raise_if_asked('. The same command goes on encoding from here.')

    model, catalog = spec.build(not job.no_store), Catalog(cached=not job.no_store)
    show(device_notice(model.backbone.device))
    catalog.survey(paths, tell)
    folder = Folder(model, paths, catalog, spec.description.batch_size, spec.seed, play=play)
    folder.workers, folder.on_unreadable = job.workers, lambda error: tell(str(error))
    review = ReviewLoop.of_folder(folder, job.target, spec.seed, project, background=True)
    show(f'Images: {len(review.paths):,}. Classes: {abridge(map(repr, review.classes))}.')
    if review.answers():
        show(f'Going on with the review in {project}. {_standing(review)}')
    return review


def _serve(app: Flask, listener: socket.socket, token: str, project: Path, opens: bool) -> None:
    address = f'http://{HOST}:{listener.getsockname()[1]}/?token={token}'
    # waitress would move large messages to temporary files, which a full disk refuses.
    limits = dict(
        max_request_body_size=MOST_BYTES, inbuf_overflow=MOST_BYTES, outbuf_overflow=2**30
    )
    server = waitress.create_server(app, sockets=[listener], threads=THREADS, **limits)
    logging.getLogger('waitress.queue').setLevel(logging.ERROR)  # It warns of every short wait.
    with ExitStack() as stack:
        # Pillow's settings are global, so threads that decode would undo one another's.
        stack.enter_context(pillow_settings())
        stack.callback(server.close)
        for number in (n for n in SIGNALS if signal.getsignal(n) is not signal.SIG_IGN):
            # waitress ends its loop on KeyboardInterrupt, and lets the requests finish.
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        if opens and has_desktop():
            stack.enter_context(opened_in_browser(address, project))
        show(f'\nOpen {address}\nEvery answer is saved at once. Press Ctrl-C to stop.')
        server.run()


def _standing(review: ReviewLoop) -> str:
    progress = review.progress()
    answers = f'Answers: {progress.answered:,}.'
    if progress.target is None:
        return answers
    bound = math.floor(10 * progress.bound) / 10
    return f'{answers} With 95% confidence, at least {bound}% of the labels are right.'
