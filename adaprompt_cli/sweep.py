"""Run an experiment's configs over its seeds, skip what is done, and write the report."""

import argparse
import sys
from pathlib import Path

from .cluster import add_slurm_options, slurm_flags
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
    add_slurm_options(parser, 'submit the sweep as an array')
    add_model_options(parser)
    add_data_options(parser)


def run(args: argparse.Namespace) -> int:
    from adaprompt_plugin.cluster.slurm import ArrayRequest, check_log_folder
    from adaprompt_plugin.experiments.reports.report import write_report
    from adaprompt_plugin.experiments.sweep_folder import describe_status
    from adaprompt_plugin.experiments.sweeps.experiment import Experiment
    from adaprompt_plugin.experiments.sweeps.sweep import Sweep
    from adaprompt_plugin.utils.errors import require_count

    given = slurm_flags(args)
    if args.workers is not None:
        require_count('--workers', args.workers)
    experiment = Experiment.read(args.experiment, args.seeds, run_options(args))
    folder = Path(args.work_dir or f'work_dirs/{experiment.path.stem}')
    request = None
    if args.slurm and not args.dry_run:
        check_log_folder(folder, '--work-dir')
        request = ArrayRequest(**given)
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
