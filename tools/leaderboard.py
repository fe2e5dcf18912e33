#!/usr/bin/env python
"""Makes the tables of docs/measurements from their records, and sets your method beside them."""

import argparse
import os
import sys
from pathlib import Path

from adaprompt_plugin.experiments.leaderboard.board import Board
from adaprompt_plugin.experiments.leaderboard.tables import TABLES
from adaprompt_plugin.utils.errors import UserError

DOCS = Path(__file__).resolve().parents[1] / 'docs' / 'measurements'
COMMANDS = dict(
    compare='Run only your methods, and print the tables with a row for each.',
    check='Make one cell of each table again, and compare it with the records.',
    run='Make the records that are missing or out of date.',
    draw='Draw the tables of the docs from the records.',
)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest='command', required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument('--work-dir', type=Path, default=Path('work_dirs/leaderboard'))
        if name == 'compare':
            command.add_argument('configs', nargs='+', metavar='CONFIG')
        if name == 'run':
            command.add_argument('--methods', nargs='+', default=[], help='only these')
        if name != 'draw':
            default = ['cifar10', 'cifar100', 'real'] if name == 'compare' else list(TABLES)
            command.add_argument(
                '--tables', nargs='+', choices=TABLES, default=default, help='default: %(default)s'
            )
    return parser.parse_args()


def main(args: argparse.Namespace) -> int:
    reference = os.environ.get('ADAPROMPT_REFERENCE_DATA')
    board = Board(DOCS, args.work_dir, Path(reference) if reference else None)
    if args.command == 'compare':
        print(board.compare(args.configs, args.tables))
    elif args.command == 'run':
        board.run(args.tables, args.methods)
    elif args.command == 'draw':
        print(f'Changed: {", ".join(page.name for page in board.draw()) or "nothing"}')
    return int(args.command == 'check' and not board.check(args.tables))


if __name__ == '__main__':
    try:
        sys.exit(main(arguments()))
    except (UserError, OSError) as error:
        sys.exit(f'error: {error}')
    except KeyboardInterrupt:
        sys.exit('Interrupted. The same command goes on from the records.')
