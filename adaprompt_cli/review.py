"""Label a folder in the browser, until the labels are known to be right."""

import argparse
import dataclasses
from typing import Any

from .options import (
    LOADING,
    add_class_options,
    add_images,
    add_method_options,
    add_model_options,
    model_options,
)

GREETING = LOADING


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)
    add_class_options(parser.add_argument_group('classes'))
    add = parser.add_argument_group('review').add_argument
    add('--project', metavar='DIR', help='where the answers are kept (default: FOLDER.review)')
    add('--target', type=float, metavar='P', help='go on until P percent of the labels are right')
    add('--port', type=int, default=0, metavar='N', help='on 127.0.0.1 (default: any free one)')
    add('--no-browser', action='store_true', help='only print the address')
    add('--load-state', metavar='FILE', help='start from this state, as predict saves it')
    add_method_options(parser.add_argument_group('adapting'))
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.predict.review.server.command import ReviewJob, run_review

    flags: dict[str, Any] = dict(vars(args), model_options=model_options(args))
    fields = dataclasses.fields(ReviewJob)
    run_review(ReviewJob(**{field.name: flags[field.name] for field in fields}))
