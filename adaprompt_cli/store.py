"""Show the size of the stored image features, or clear them."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--clear', action='store_true', help='delete them; runs encode anew')


def run(args: argparse.Namespace) -> None:
    from adaprompt_plugin.files import store_root
    from adaprompt_plugin.streams.store import clear_store, store_bytes

    size = f'{store_bytes() / 1e6:,.2f} MB of stored features'
    if args.clear:
        clear_store()
    print(f'Deleted {size} from {store_root()}' if args.clear else f'{size} in {store_root()}')
