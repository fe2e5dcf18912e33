"""The demo's backbone and data set. Each is made once, and then loaded as the real ones are."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..backbones import OpenCLIP
from ..datasets.cifar_c import ArrayCorruptions
from ..registry import DATASETS, MODELS
from ..utils.files import cache_dir
from .digits import CLASSES, SHIFTS, write_shifted_digits
from .training import train_toy_clip

RECIPE = 2  # Raise it when the data or the training changes.


def made_once(name: str, make: Callable[[Path], None]) -> Path:
    folder = cache_dir() / f'demo-v{RECIPE}' / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix('.lock')):
            if not folder.exists():
                draft = folder.with_suffix('.part')
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                make(draft)
                draft.replace(folder)
    return folder


@MODELS.register_module()
class DemoCLIP(OpenCLIP):
    """A toy open_clip model that knows ten digits, trained on first use."""

    def __init__(self, chunk_size: int | None = None) -> None:
        super().__init__(f'local-dir:{made_once("model", train_toy_clip)}', chunk_size=chunk_size)


@DATASETS.register_module()
class DemoDigits(ArrayCorruptions):
    """Shifted copies of the digits that `DemoCLIP` was not trained on."""

    classes = CLASSES
    default_corruptions = tuple(SHIFTS)
    extra_corruptions = ()

    def __init__(self, severity: int = 3, **kwargs: Any) -> None:
        super().__init__(severity=severity, **kwargs)

    def open(self, data_root: str, download: bool | str) -> None:
        self.read(made_once('digits', write_shifted_digits))
