"""Show which of a sweep's streams are done, running, failed or waiting."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('folder', type=Path, help="the sweep's work directory")


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.sweeps.manifest import units_in
    from adaprompt_plugin.sweeps.status import describe_status

    print(describe_status(units_in(args.folder.absolute())))
