"""ImageNet's classes: their WordNet ids, their names, and folders that are named after them."""

import pkgutil
from functools import cache
from pathlib import Path

import numpy as np
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from timm.data import ImageNetInfo

from ..images.finding import is_image_name
from ..utils.errors import UserError, abridge, require_choice
from ..utils.log import info, warn
from .base import Domain

# Tiny-ImageNet's classes, as ImageNet-1k indices.
_TINY = """
1 25 30 32 50 61 69 71 75 76 79 99 105 107 109 113 114 115 122 123 128 145 146 149 151 187 207
208 235 267 281 283 285 286 291 294 301 308 309 311 313 314 315 319 323 325 329 338 341 345 347
349 353 354 365 367 372 386 387 398 400 406 411 414 421 424 425 427 430 435 436 437 438 440 445
447 448 457 458 462 463 466 467 470 471 474 480 485 488 492 496 500 508 509 511 517 525 526 532
542 543 557 562 565 567 568 570 573 576 604 605 612 614 619 621 625 627 635 645 652 655 675 677
678 682 683 687 704 707 716 720 731 733 734 735 737 739 744 747 758 760 761 765 768 774 779 781
786 801 806 808 811 815 817 821 826 837 839 842 845 849 850 853 862 866 873 874 877 879 887 888
890 899 900 909 910 917 923 924 928 929 932 935 938 945 947 950 951 954 957 962 963 964 967 970
972 973 975 978 988
"""


@cache
def wnids(subset: str = 'imagenet') -> tuple[str, ...]:
    """The ids of 'imagenet', 'tiny', 'imagenet_r' or 'imagenet_a', in label order."""
    if subset == 'imagenet':
        return tuple(ImageNetInfo().label_names())
    if subset == 'tiny':
        return tuple(wnids()[int(index)] for index in _TINY.split())
    listing = pkgutil.get_data('timm.data', f'_info/{subset}_synsets.txt') or b''
    return tuple(listing.decode().split())


def class_names(subset: str, style: str) -> list[str]:
    """Each class's first WordNet 'lemma', as in the AdaPrompt paper, or CLIP's 'curated' name."""
    require_choice('style of names', style, ['lemma', 'curated'])
    if style == 'curated':
        curated = dict(zip(wnids(), IMAGENET_CLASSNAMES, strict=True))
        return [curated[wnid] for wnid in wnids(subset)]
    lemmas = ImageNetInfo().label_name_to_description
    return [lemmas(wnid).split(',')[0] for wnid in wnids(subset)]


def wnid_of(folder: Path) -> str | None:
    """A class folder is named by its id, or in ImageNet-V2 by its index."""
    name = folder.name.lower()
    if name.isdecimal():
        return wnids()[int(name)] if int(name) < len(wnids()) else None
    return name if name[:1] == 'n' and name[1:].isdecimal() else None


def has_class_folders(folder: Path) -> bool:
    return any(wnid_of(child) and child.is_dir() for child in folder.iterdir())


def read_class_folders(name: str, root: Path, subset: str) -> Domain:
    """Read one domain. Labels come from the ids, so a stray or missing folder shifts none."""
    label_of = {wnid: label for label, wnid in enumerate(wnids(subset))}
    folders = [path for path in root.iterdir() if path.is_dir() and not path.name.startswith('.')]
    known = sorted((label_of[w], path) for path in folders if (w := wnid_of(path)) in label_of)
    samples = [
        (str(path), label)
        for label, folder in known
        for path in sorted(folder.iterdir())
        if is_image_name(path.name)
    ]
    if not samples:
        raise UserError(f'{root} has no images of the expected classes. Check --data-root.')
    paths, labels = zip(*samples, strict=True)
    if skipped := len(folders) - len(known):
        info(f'{root}: skipped {skipped} folders that are not among the {len(label_of)} classes.')
    if missing := [wnids(subset)[label] for label in sorted({*label_of.values()} - {*labels})]:
        warn(f'{root} has no images of {len(missing)} classes: {abridge(missing, 3)}.')
    return Domain(name, paths, np.array(labels))
