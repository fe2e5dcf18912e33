"""The flags with which `sweep` and `predict` submit their work to Slurm."""

import argparse
from dataclasses import fields
from typing import Any


def add_slurm_options(parser: argparse.ArgumentParser, effect: str) -> None:
    add = parser.add_argument_group('Slurm').add_argument
    add('--slurm', action='store_true', help=effect)
    add('--partition')
    add('--account')
    add('--qos')
    add('--gpus', type=int, help='GPUs for each task; 0 on a cluster without them (default: 1)')
    add('--cpus', type=int, help='CPUs for each task (default: 4 with a GPU)')
    add('--time', help="the time limit of a task, in sbatch's format (default: 4:00:00)")
    add('--mem', help='memory for each task, such as 32G')
    add(
        '--setup',
        action='append',
        metavar='LINE',
        help='shell code to run before a task; repeatable',
    )
    add('--array-limit', type=int, help='the most tasks to submit (default: 1000)')
    add('--at-once', type=int, help='the most tasks that run at a time (default: 32)')
    add('--no-wait', action='store_true', help='return once it is submitted')


def slurm_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as arguments of `ArrayRequest`."""
    from adaprompt_plugin.cluster.slurm import ArrayRequest
    from adaprompt_plugin.utils.errors import UserError

    values = {field.name: vars(args)[field.name] for field in fields(ArrayRequest)}
    given = {name: value for name, value in values.items() if value is not None}
    if (given or args.no_wait) and not args.slurm:
        raise UserError('The flags for a cluster need --slurm.')
    return given
