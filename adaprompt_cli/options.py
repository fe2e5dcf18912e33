"""Flags that several commands share."""

import argparse
import re
from typing import Any

INNER_SPACE = re.compile(r'(?<=[^\s,\[(]) (?=[^\s,\])])')

LOADING = 'Loading the model. The first run downloads its weights.'


def add_model_options(parser: argparse.ArgumentParser, encodes: bool = True) -> None:
    add = parser.add_argument_group('model').add_argument
    add('--backbone', help='an open_clip model: a name, hf-hub:REPOSITORY or local-dir:FOLDER')
    add('--pretrained', help="its weights: a tag, a file, or 'none' for random ones")
    add(
        '--prompts',
        metavar='NAME_OR_FILE',
        help='such as openai80 or customary, a .json of descriptions, or a CoOp checkpoint',
    )
    add('--amp', action='store_true', default=None, help='mixed precision')
    if encodes:
        add('--fast', action='store_true', default=None, help='far quicker, a little less exact')
    add(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='override config keys, such as model.buffer.threshold=0.6',
    )


def add_class_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add('--classes', nargs='+', action='extend', metavar='NAME', help='such as: cat dog "sea lion"')
    add(
        '--classes-file',
        metavar='FILE',
        help='a .txt with one name a line, or a .csv or .json, which may describe each',
    )


def add_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'images',
        nargs='+',
        metavar='IMAGES',
        help='files, folders, .tar, .zip, videos, URLs, .txt lists, or - for paths on stdin',
    )
    parser.add_argument(
        '--fps', type=float, help='frames a second to take from each video (default: 1)'
    )


def add_method_options(group: argparse._ArgumentGroup) -> None:
    """With `add_model_options`, the flags that say how a user's own images are classified."""
    add = group.add_argument
    add('--method', help='auto (the default), zeroshot, adaprompt and more, or a config')
    add(
        '--templates',
        nargs='+',
        action='extend',
        metavar='TEXT',
        help='such as "a blurry photo of a {}."',
    )
    add('--seed', type=int, help='the seed of the shuffled order (default: 0)')
    add('--batch-size', type=int, help='images per batch (default: 64)')
    add('--device', help='such as cpu or cuda:1 (default: a GPU if there is one)')
    add('--no-store', action='store_true', help='neither read nor write the feature cache')
    add('--workers', type=int, help='processes that decode (default: 0 on a CPU, to 12 on a GPU)')
    add('--gpu-decode', action='store_true', help='decode JPEGs on the GPU (not yet measured)')


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The method and model flags, as keyword arguments of `specify_model`."""
    names = ['backbone', 'pretrained', 'prompts', 'amp', 'fast']
    names += ['templates', 'seed', 'batch_size', 'device', 'gpu_decode']
    return dict({name: getattr(args, name) for name in names}, overrides=overrides(args))


def add_export_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group('export').add_argument
    add('--int8', action='store_true', help='give an .onnx file 8-bit weights')
    add('--flag-unfamiliar', action='store_true', help='let it flag images unlike the fitted ones')


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group('data').add_argument
    add('--data-root', help="the data set's folder, or its parent (default: data)")
    add('--corruptions', nargs='+', metavar='NAME', help='only these corruptions')
    add('--domains', nargs='+', metavar='NAME', help='only these folders of domain_folders')
    add('--severity', type=int, help='from 1 to 5')
    add('--limit', type=int, help='use at most this many images of each domain')
    add('--batch-size', type=int)
    add('--yes', action='store_true', default=None, help='download above 5 GB without asking')


def add_experiment_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('experiment', help='an experiment file or a config, or a shipped name such as paper')
    add('--only', nargs='+', metavar='PART', help='only these parts, such as table4')


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """The model and data flags that were given, as arguments of `load_config`."""
    names = ['backbone', 'pretrained', 'prompts', 'amp', 'fast']
    names += ['data_root', 'corruptions', 'domains', 'severity', 'limit', 'batch_size']
    options = {name: getattr(args, name) for name in names}
    options |= dict(download=args.yes, overrides=overrides(args))
    return {name: value for name, value in options.items() if value is not None}


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    """`--cfg-options` as mmengine reads it, except that spaces between words survive."""
    from mmengine.config import DictAction

    from adaprompt_plugin.utils.errors import UserError

    parsed = {}
    for pair in args.cfg_options:
        key, equals, text = pair.partition('=')
        if not equals or text.count('[') != text.count(']') or text.count('(') != text.count(')'):
            raise UserError(f'--cfg-options takes KEY=VALUE with closed brackets, not {pair!r}.')
        parsed[key] = _restore_spaces(DictAction._parse_iterable(INNER_SPACE.sub('\0', text)))
    return parsed


def _restore_spaces(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_restore_spaces, value))
    return value.replace('\0', ' ') if isinstance(value, str) else value
