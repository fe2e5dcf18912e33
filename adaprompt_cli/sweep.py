"""Run an experiment's configs over its seeds, skip what is done, and write the report."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path

from .options import add_data_options, add_experiment_options, add_model_options, run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_options(parser)
    add = parser.add_argument
    add('--methods', nargs='+', metavar='NAME', help='only these, as the experiment names them')
    add('--rerun', nargs='+', metavar='NAME', help="discard these methods' results, and run them")
    add('--seeds', nargs='+', type=int, metavar='SEED', help="override the experiment's seeds")
    add(
        '--work-dir',
        help='the folder for the runs and the report (default: work_dirs/<experiment name>)',
    )
    add('--dry-run', action='store_true', help='count the work, and change nothing')
    add('--workers', type=int, help='processes on this machine (default: one a GPU, or one)')
    add = parser.add_argument_group('Slurm').add_argument
    add('--slurm', action='store_true', help='submit the sweep as an array')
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
    add_model_options(parser)
    add_data_options(parser)


def run(args: argparse.Namespace) -> int:
    from adaprompt_plugin.experiments.reports.report import write_report
    from adaprompt_plugin.experiments.sweep_folder import describe_status
    from adaprompt_plugin.experiments.sweeps.experiment import Experiment
    from adaprompt_plugin.experiments.sweeps.slurm import ArrayRequest
    from adaprompt_plugin.experiments.sweeps.sweep import Sweep
    from adaprompt_plugin.utils.errors import UserError, require_count

    slurm_flags = {field.name for field in fields(ArrayRequest)} - {'work_dir'}
    given = {key: vars(args)[key] for key in slurm_flags if vars(args)[key] is not None}
    if (given or args.no_wait) and not args.slurm:
        raise UserError('The flags for a cluster need --slurm.')
    if args.workers is not None:
        require_count('--workers', args.workers)
    experiment = Experiment.read(args.experiment, args.seeds, run_options(args))
    folder = Path(args.work_dir or f'work_dirs/{experiment.path.stem}')
    request = ArrayRequest(folder.absolute(), **given) if args.slurm and not args.dry_run else None
    sweep = Sweep(experiment, folder, not args.dry_run, args.only, args.methods, args.rerun or ())
    print(sweep.describe_plan(), flush=True)
    if args.dry_run:
        return 0

    if request:
        sweep.submit(request, wait=not args.no_wait)
        if args.no_wait:
            return 0
    else:
        sweep.run(args.workers)
    print(f'Report: {write_report(folder)}')
    if sweep.left:
        print(describe_status(sweep.units), file=sys.stderr)
        return 1
    print(describe_status(sweep.units))
    return 0
