"""Labelled images in folders: `<domain>/<class>/<image>`, as in PACS, or `<class>/<image>`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import always_iterable, map_reduce

from ..images.finding import FolderWalker
from ..registry import DATASETS
from ..utils.errors import UserError, abridge, require_choice
from ..utils.log import warn
from ..utils.text_files import fold
from .base import WHOLE, Domain, DomainDataset

# By the number of names in an image's path below the root.
LAYOUTS = {2: '<class>/<image>', 3: '<domain>/<class>/<image>'}
PIECES = {2: 'class_folders', 3: 'domain_folders'}


@DATASETS.register_module()
class DomainFolders(DomainDataset):
    """A folder of domains. The classes come from all domains, even those that are not chosen.

    Args:
        data_root: The folder that holds a folder for each domain.
        domains: The domains to use, in this order. The default is all, sorted by name.
    """

    def __init__(
        self, data_root: str = 'data/domains', domains: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        root, images = _images_in(data_root)
        chosen = list(dict.fromkeys(map(str, always_iterable(domains))))
        found = map_reduce((image for image in images if image.parent.name), lambda p: p.parts[0])
        for name in chosen:
            require_choice('domain', name, found)
        played = [image for name in chosen for image in found[name]] or images
        by_domain = map_reduce(_at_depth(3, root, played), lambda image: image.parts[0])
        for name in set(chosen) - by_domain.keys():
            raise UserError(f'{root / name} has no class folders. Choose other domains.')
        classes = _classes_of(root, [image for image in images if len(image.parts) == 3])
        self.classes = list(classes.values())
        self.domains = [_domain(name, root, own, classes) for name, own in by_domain.items()]


@DATASETS.register_module()
class ClassFolders(DomainDataset):
    """One domain. `data_root` holds a folder for each class."""

    def __init__(self, data_root: str = 'data/classes', **kwargs: Any) -> None:
        super().__init__(**kwargs)
        root, images = _images_in(data_root)
        images = _at_depth(2, root, images)
        classes = _classes_of(root, images)
        self.classes = list(classes.values())
        self.domains = [_domain(WHOLE, root, images, classes)]


def _images_in(data_root: str) -> tuple[Path, list[Path]]:
    """The root folder, and each image's path relative to it."""
    root = Path(str(data_root)).expanduser().absolute()
    if not root.is_dir():
        raise UserError(f'There is no folder {root}. Set --data-root.')
    walker = FolderWalker()
    images = sorted(map(Path, walker.images_in(root)))
    if walker.unreadable:
        raise UserError(f'Cannot read {min(walker.unreadable)}. Check its permissions.')
    if not images:
        raise UserError(f'{root} has no images. Check --data-root.')
    return root, images


def _at_depth(depth: int, root: Path, images: Sequence[Path]) -> list[Path]:
    """The images at `depth`. We skip a few stray images above it, and refuse other layouts."""
    depths = Counter(len(image.parts) for image in images)
    usual = max(depths, key=lambda other: (depths[other], other == depth))
    if usual != depth or max(depths) > depth:
        wrong = max(depths) if usual == depth else usual
        example = next(image for image in images if len(image.parts) == wrong)
        advice = 'Move it' if usual == depth else 'Check --data-root'
        if usual != depth and usual in PIECES:
            advice += f', or use --dataset {PIECES[usual]}'
        raise UserError(f'{root} should hold {LAYOUTS[depth]}, but has {example}. {advice}.')
    if strays := [str(image) for image in images if len(image.parts) < depth]:
        warn(f'These are in no class folder of {root}, and are left out: {abridge(strays, 3)}.')
    return [image for image in images if len(image.parts) == depth]


def _classes_of(root: Path, images: Sequence[Path]) -> dict[str, str]:
    """Map folded names to class names, so 'Alarm_Clock' and 'alarm clock' are one class."""
    names = sorted({image.parent.name for image in images})
    classes = map_reduce(names, fold, reducefunc=min)
    if len(classes) < 2:
        raise UserError(f'{root} has only the class {names[0]!r}. Check --data-root.')
    return classes


def _domain(name: str, root: Path, images: Sequence[Path], classes: Mapping[str, str]) -> Domain:
    label_of = {key: label for label, key in enumerate(classes)}
    keys = [fold(image.parent.name) for image in images]
    if absent := sorted(classes[key] for key in classes.keys() - set(keys)):
        lack = f'{name} has no images of {len(absent)} of the {len(classes)} classes'
        warn(f'{lack}: {abridge(absent, 3)}. They can still be predicted.')
    paths = [str(root / image) for image in images]
    return Domain(name, paths, np.array([label_of[key] for key in keys]), upright=True)
