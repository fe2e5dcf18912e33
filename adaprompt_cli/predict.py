"""Classify your own images, adapting to them with few labels or none."""

import argparse
import dataclasses
import os
from typing import Any

from .cluster import add_slurm_options, slurm_flags
from .options import (
    LOADING,
    add_class_options,
    add_export_options,
    add_images,
    add_method_options,
    add_model_options,
    model_options,
)

SOME_UNREADABLE = 3  # The exit status. 1 is a refusal, and 2 is argparse's.
UNDER_TORCHRUN = 'TORCHELASTIC_RUN_ID' in os.environ
GREETING = None if UNDER_TORCHRUN and os.environ.get('RANK') != '0' else LOADING


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)

    group = parser.add_argument_group('classes and labels')
    add_class_options(group)
    add = group.add_mutually_exclusive_group().add_argument
    add('--class-folders', action='store_true', help="names and labels from the images' folders")
    add('--labels', metavar='FILE', help='score against a .csv with the columns path and label')
    add = group.add_argument
    add('--teach', metavar='FILE', help='learn from a .csv of labels, as a review saves it')
    add('--target', type=float, metavar='P', help="keep a review's labels, and report their bound")
    add('--reject', action='store_true', help='mark the images that belong to no class')

    add = parser.add_argument_group('output').add_argument
    add('--out', required=True, metavar='FILE', help='predictions, as .csv, .jsonl or .parquet')
    add('--top-k', type=int, default=1, metavar='K', help='write the K likeliest classes')
    add('--zero-shot', action='store_true', help='write the zero-shot label beside the adapted one')
    add('--review', metavar='FILE', help='an .html page on which to confirm and correct labels')
    add('--sort-into', metavar='FOLDER', help='a folder for each class, with links to its images')
    add('--copy', action='store_true', help='with --sort-into, make copies instead of links')
    add('--label-studio', metavar='FILE', help='pre-annotations for Label Studio, as .json')
    add('--show-dir', metavar='FOLDER', help='draw each image with its prediction')
    add('--report', metavar='FILE', help="the summary's figures, as JSON")
    add('--save-state', metavar='FILE', help='save what was learnt, for --load-state')
    add('--export', metavar='FILE', help='the adapted classifier, as .onnx or .safetensors')
    add_export_options(parser)

    group = parser.add_argument_group('adapting')
    add_method_options(group)
    add = group.add_argument
    add(
        '--load-state', metavar='FILE', help='resume this state, with its method, classes and model'
    )
    add('--keep-order', action='store_true', help='adapt in the order given, without shuffling')
    add = group.add_mutually_exclusive_group().add_argument
    add('--second-pass', action='store_true', help='predict everything again after adapting')
    add('--no-adapt', action='store_true', help='only predict, as with loaded state')
    add_model_options(parser)
    add_slurm_options(parser, 'encode in the tasks of an array, and fit in one more job')


def run(args: argparse.Namespace) -> int:
    from adaprompt_plugin.cluster.slurm import ArrayRequest
    from adaprompt_plugin.predict.job import Job
    from adaprompt_plugin.predict.run import run_predict
    from adaprompt_plugin.predict.sharing.slurm import predict_on_slurm
    from adaprompt_plugin.predict.sharing.torchrun import predict_on_ranks
    from adaprompt_plugin.utils.errors import UserError

    flags: dict[str, Any] = dict(vars(args), model_options=model_options(args))
    job = Job(**{field.name: flags[field.name] for field in dataclasses.fields(Job)})
    given = slurm_flags(args)
    if args.slurm and UNDER_TORCHRUN:
        raise UserError('torchrun and --slurm both share the encoding out. Use one of the two.')
    if args.slurm:
        unreadable = predict_on_slurm(job, ArrayRequest(**given), wait=not args.no_wait)
    elif UNDER_TORCHRUN:
        unreadable = predict_on_ranks(job)
    else:
        unreadable = len(run_predict(job)['unreadable'])
    return SOME_UNREADABLE if unreadable else 0
