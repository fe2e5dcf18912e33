"""Run a method on a benchmark, and print its accuracy on each domain."""

import argparse
from pathlib import Path

from .options import add_data_options, add_model_options, run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('config', help='a config file, or the name of a shipped one such as demo')
    add('checkpoint', nargs='?', help='adapted state to start from, and to reset to')
    add('--work-dir', help='for the results and the log (default: work_dirs/<config name>)')
    add('--dataset', help="another data set than the config's, such as cifar100c")
    add('--protocol', nargs='+', action='extend', metavar='NAME', help='such as continual')
    add('--seed', type=int, help='the seed of the order of the stream')
    add('--resume', action='store_true', help='resume from the snapshots in the work directory')
    add('--no-store', action='store_true', help='neither read nor write the feature cache')
    add('--out', help='also write the predictions (.pkl) or the metrics (.json) here')
    add('--out-item', choices=['pred', 'metrics'], help='which of them (default: by extension)')
    add('--show-dir', help='draw images with their predictions into this folder')
    add('--interval', type=int, default=1, help='with --show-dir, draw one image in this many')
    add('--launcher', choices=['none', 'pytorch', 'slurm'], default='none')
    add('--local-rank', '--local_rank', help=argparse.SUPPRESS)
    add_model_options(parser)
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.apis.testing import run_test
    from adaprompt_plugin.config.loading import load_config, override
    from adaprompt_plugin.utils.errors import require_count
    from adaprompt_plugin.utils.log import warn

    cfg = load_config(
        args.config,
        dataset=args.dataset,
        protocol=args.protocol,
        seed=args.seed,
        store_features=False if args.no_store else None,
        **run_options(args),
    )
    # A saved config names the launcher of its own run, which need not be this one's.
    if cfg.get('launcher', 'none') not in ('none', args.launcher):
        warn(f"The config's launcher {cfg.launcher!r} has no effect. Only --launcher has.")
    cfg.launcher = args.launcher
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or f'work_dirs/{Path(args.config).stem}'
    cfg.load_from = args.checkpoint or cfg.get('load_from')
    cfg.resume = args.resume or cfg.get('resume', False)
    if args.show_dir:
        require_count('--interval', args.interval)
        drawing = dict(enable=True, out_dir=args.show_dir, interval=args.interval)
        override(cfg, {'default_hooks.visualization': dict(type='VisualizationHook', **drawing)})
    run_test(cfg, args.out, args.out_item)
