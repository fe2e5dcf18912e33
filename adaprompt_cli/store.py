"""Show the size of the feature cache, or clear it."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--clear', action='store_true', help='delete them; runs encode anew')


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.streams.cache import cache_bytes, clear_cache
    from adaprompt_plugin.utils.files import features_dir

    size = f'{cache_bytes() / 1e6:,.2f} MB of cached features'
    if args.clear:
        clear_cache()
    print(f'Deleted {size} from {features_dir()}' if args.clear else f'{size} in {features_dir()}')
