"""Time the test loop against bare image encoding, side by side."""

import argparse

PARTS = ['classes', 'amp', 'stored', 'length', 'workers']
FURTHER_PARTS = ['fast', 'photos', 'review', 'fit', 'shards', 'sharing', 'gpu']


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    only = f'only these parts (default: {" ".join(PARTS)})'
    add('--only', nargs='+', choices=PARTS + FURTHER_PARTS, default=PARTS, help=only)
    add('--backbone', default='ViT-B-16-quickgelu', help='an open_clip model')
    add('--pretrained', help='its weights, such as openai or webli (default: random ones)')
    add('--methods', nargs='+', default=['adaprompt'], metavar='NAME', help='such as tda')
    add('--classes', nargs='+', type=int, default=[10, 100, 200, 1000], metavar='COUNT')
    add('--rounds', type=int, default=5)
    add('--batches', type=int, help='batches in each round (default: 1 on a CPU, 50 on a GPU)')
    add('--photos', type=int, default=512, metavar='COUNT', help='JPEGs in the part photos')
    add('--images', type=int, default=100_000, metavar='COUNT', help='in the parts review and fit')


def run(args: argparse.Namespace) -> None:
    import torch
    from mmengine.device import get_device

    from adaprompt_plugin.experiments.benchmark.suite import Suite
    from adaprompt_plugin.utils.devices import hardware

    batches = (50 if torch.cuda.is_available() else 1) if args.batches is None else args.batches
    backbone = dict(type='OpenCLIP', name=args.backbone, pretrained=args.pretrained)
    suite = Suite(
        backbone, args.methods, args.classes, args.rounds, batches, args.photos, args.images
    )
    print(
        f'{args.backbone} on {hardware(torch.device(get_device()))}, batch 64. '
        f'Medians of {args.rounds} rounds. This takes some minutes.',
        flush=True,
    )
    for part in args.only:
        print(f'\n{getattr(suite, part)()}', flush=True)
