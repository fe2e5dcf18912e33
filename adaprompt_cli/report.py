"""Make tables, figures and one HTML page from a folder of results."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('folder', type=Path, help="a sweep's work directory, or any with results")
    parser.add_argument('--out', type=Path, help='where to write (default: <folder>/report)')
    parser.add_argument(
        '--baseline',
        metavar='METHOD',
        help="the row that the paper's tables test against (default: a sweep's own, or zero-shot)",
    )


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.experiments.reports.report import write_report

    print(f'Report: {write_report(args.folder, args.out, args.baseline)}')
