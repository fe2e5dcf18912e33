"""Headings made from settings, so that they cannot disagree with what ran."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from ...config.defaults import flatten

DATASET_TITLES = dict(
    cifar10c='CIFAR-10-C',
    cifar100c='CIFAR-100-C',
    tinyimagenetc='Tiny-ImageNet-C',
    imagenetc='ImageNet-C',
    imagenetr='ImageNet-R',
    imageneta='ImageNet-A',
    imagenetv2='ImageNet-V2',
    imagenetsketch='ImageNet-Sketch',
)
NAMED_BY_FOLDER = dict(ClassFolders='data_root', DomainFolders='data_root', CoOpSplit='split_file')
ZERO_SHOT = 'Zero-shot'
# Every other type is its paper's name.
METHOD_TITLES = dict(ZeroShot=ZERO_SHOT, AdaPromptPlus='AdaPrompt+')
VARIANTS: dict[str, dict[str, Any]] = {
    'TPT-Continual': dict(type='TPT', continual=True),
    'AdaPrompt (released code)': dict(
        type='AdaPrompt', ensemble='logits', labels_from='reset', loss='double_softmax'
    ),
    'AdaPrompt (as written)': {'type': 'AdaPrompt', 'buffer.type': 'ConfidenceBuffer'},
}
CORRUPTION_HEADINGS = dict(
    gaussian_noise='Gauss.',
    shot_noise='Shot',
    impulse_noise='Impul.',
    defocus_blur='Defoc.',
    glass_blur='Glass',
    motion_blur='Motion',
    zoom_blur='Zoom',
    snow='Snow',
    frost='Frost',
    fog='Fog',
    brightness='Bright.',
    contrast='Contr.',
    elastic_transform='Elastic',
    pixelate='Pixel.',
    jpeg_compression='JPEG',
    speckle_noise='Speckle',
    gaussian_blur='G. blur',
    spatter='Spatter',
    saturate='Satur.',
)


def method_title(record: Mapping[str, Any]) -> str:
    """Name a method as its paper does, followed by any added stages."""
    method = record['settings']['method']
    flat = flatten(method)
    variants = (title for title, options in VARIANTS.items() if options.items() <= flat.items())
    title = next(variants, METHOD_TITLES.get(method['type'], method['type']))
    return ' + '.join([title, *(stage['type'] for stage in method.get('stages') or ())])


def domain_heading(name: str) -> str:
    corruption, _, step = name.partition('@')  # A step of the gradual protocol.
    if corruption not in CORRUPTION_HEADINGS:
        return name
    return f'{CORRUPTION_HEADINGS[corruption]} {step.replace("_", " ")}'.strip()


def split_conditions(titles: Sequence[str]) -> tuple[str, list[str]]:
    """Split the titles into the phrases that all of them share, and the rest of each."""
    phrases = [title.split(', ') for title in titles]
    shared = [phrase for phrase in phrases[0] if all(phrase in own for own in phrases)]
    rests = (', '.join(phrase for phrase in own if phrase not in shared) for own in phrases)
    return ', '.join(shared), [rest.replace('_', ' ') for rest in rests]


def dataset_title(name: str) -> str:
    """`name` is a data set's type, or the name of its config."""
    return DATASET_TITLES.get(name.replace('_', '').lower(), name)


def data_title(record: Mapping[str, Any]) -> str:
    """A benchmark's name. A user's own images are named after their folder."""
    kind = record['settings']['dataset']['type']
    if (option := NAMED_BY_FOLDER.get(kind)) is None:
        return dataset_title(kind)
    # The settings leave out paths, so that a data set may move.
    found = re.search(rf"""\b{option}=\s*(['"])(.+?)\1""", record.get('config', ''))
    path = PurePath(found[2] if found else '')
    return (path.parent.name if option == 'split_file' else path.name) or kind


def weights_title(backbone: Mapping[str, Any]) -> str:
    """The architecture, with the tag or the file of its weights."""
    name, weights = backbone_title(backbone['name']), backbone.get('pretrained')
    return f'{name} ({PurePath(weights).name})' if weights else name


def backbone_title(name: str) -> str:
    if name.startswith('local-dir:'):
        return 'local-dir:' + '/'.join(PurePath(name.removeprefix('local-dir:')).parts[-2:])
    return name.removesuffix('-quickgelu')


def condition_title(options: Mapping[str, Any]) -> str:
    """`options` are arguments of `load_config`."""
    words = []
    for key, value in options.items():
        if key == 'overrides':
            words += [f'{name.rpartition(".")[2]} {value[name]}' for name in value]
        elif key in ('dataset', 'backbone'):
            words.append((dataset_title if key == 'dataset' else backbone_title)(str(value)))
        elif key in ('protocol', 'corruptions', 'config'):  # Their values explain themselves.
            words.append(' + '.join(value) if isinstance(value, list | tuple) else str(value))
        else:
            words.append(f'{key} {value}')
    return ', '.join(words)
