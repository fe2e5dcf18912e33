"""Makes the leaderboard's images from the reference data, when a run first needs them."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from more_itertools import unique_everseen
from PIL import Image

from ...streams.sampler import generator
from ...utils.errors import UserError
from .photo_damage import DAMAGES, damaged

PHOTOS = 400  # Of each set of photographs.


class Data:
    """`reference` has CIFAR's test images and `make_cifar_c.py`, and `real` lies beside it.

    A source is written `real/<set>`, `photos/<set>`, or `cifar10/<images>` and likewise for 100.
    """

    def __init__(self, reference: Path | None, folder: Path) -> None:
        self._reference, self._folder = reference, folder

    def options(self, source: str) -> dict[str, str]:
        """The `dataset` and `data_root` of a source."""
        kind, _, name = source.partition('/')
        if kind == 'real':
            return dict(dataset='class_folders', data_root=str(self._given(f'../real/{name}')))
        root = self._folder / source.replace('/', '-')
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f'{root}.lock'):
            if not root.exists():
                print(f'Making {root}', flush=True)
                with TemporaryDirectory(dir=root.parent) as scratch:
                    self._make(kind, name, draft := Path(scratch, root.name))
                    draft.rename(root)
        dataset = 'domain_folders' if kind == 'photos' else f'{kind}c'
        return dict(dataset=dataset, data_root=str(root))

    def _make(self, kind: str, name: str, out: Path) -> None:
        if kind == 'photos':
            damage_photos(self._given(f'../real/{name}'), out)
        else:
            command = [sys.executable, self._given('make_cifar_c.py'), kind, out, '--images', name]
            if subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL).returncode:
                raise UserError(f'{command[1]} failed, as shown above. Mend that, and run again.')

    def _given(self, name: str) -> Path:
        if not self._reference:
            raise UserError('A run needs the reference data. Set ADAPROMPT_REFERENCE_DATA.')
        if not (path := (self._reference / name).resolve()).exists():
            raise UserError(f'{path} is missing. Check ADAPROMPT_REFERENCE_DATA.')
        return path


def chosen_photos(folder: Path) -> list[Path]:
    """All photographs in a fixed shuffle, but with one of each class first, so none is absent."""
    paths = sorted(folder.glob('*/*'))
    paths = [paths[row] for row in generator(0, 'photos').permutation(len(paths))]
    return list(dict.fromkeys([*unique_everseen(paths, key=lambda path: path.parent), *paths]))


def damage_photos(folder: Path, out: Path) -> None:
    for path in chosen_photos(folder)[:PHOTOS]:
        name = path.relative_to(folder).with_suffix('.png')
        with Image.open(path) as picture:
            for damage in DAMAGES:
                (file := out / damage.__name__ / name).parent.mkdir(parents=True, exist_ok=True)
                rng = generator(0, f'{damage.__name__}/{name.as_posix()}')
                damaged(picture, damage, rng).save(file, compress_level=1)
