"""The `adaprompt` command.

It lives beside the plugin, because importing that registers its components and so loads torch.
A command imports the plugin only when it runs, and `--help` answers at once.
"""

import argparse
import gc
import importlib.util
import logging
import os
import runpy
import sys
from collections.abc import Sequence

from . import (
    benchmark,
    export,
    fetch,
    gpu_report,
    predict,
    report,
    review,
    status,
    store,
    sweep,
    test,
)

COMMANDS = {
    command.__name__.rpartition('.')[2].replace('_', '-'): command
    for command in (
        predict,
        review,
        export,
        test,
        sweep,
        status,
        fetch,
        report,
        store,
        benchmark,
        gpu_report,
    )
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        'adaprompt', description='Adapt CLIP to unlabelled images while it classifies them.'
    )
    parser.add_argument('--version', action='version', version=f'adaprompt {_version()}')
    subparsers = parser.add_subparsers(dest='command', metavar='COMMAND', required=True)
    for name, command in COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    if greeting := getattr(COMMANDS[args.command], 'GREETING', None):
        print(greeting, flush=True)
    try:
        return _run(args)
    except KeyboardInterrupt:
        return _fail('Interrupted.', 130)


def _version() -> str:
    plugin = importlib.util.find_spec('adaprompt_plugin')
    assert plugin and plugin.origin
    return runpy.run_path(os.path.join(os.path.dirname(plugin.origin), 'version.py'))['__version__']


def _import_plugin() -> None:
    """Import the plugin with the garbage collector off, since it only slows imports down."""
    if 'adaprompt_plugin' not in sys.modules:
        gc.disable()
        importlib.import_module('adaprompt_plugin')
        gc.freeze()
        gc.enable()


def _run(args: argparse.Namespace) -> int:
    _import_plugin()
    from adaprompt_plugin.utils.errors import UserError
    from adaprompt_plugin.utils.signals import Stopped

    logging.raiseExceptions = False  # On a full disk, each lost log line would print a traceback.
    try:
        return COMMANDS[args.command].run(args) or 0
    except Stopped as stopped:
        return _fail(stopped.message, 128 + stopped.signal)
    except (UserError, OSError) as error:
        return _fail('error: ' + ' '.join(str(error).splitlines()), 1)


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status
