"""Check and time this machine's GPU, and print a table to paste. It downloads nothing."""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('--backbone', default='ViT-B-32', help='the open_clip model to time (default: ViT-B-32)')
    add('--images', type=int, default=40_000, help='made-up JPEGs to time (default: 40000)')
    add('--rounds', type=int, default=2, help='how often each is timed (default: 2)')


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.experiments.benchmark.gpu.report import gpu_report

    for number, piece in enumerate(gpu_report(args.backbone, args.images, args.rounds)):
        if not number:
            print('This takes about ten minutes.\n', file=sys.stderr, flush=True)
        print(piece, flush=True)
