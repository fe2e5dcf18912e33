"""ImageNet-C and Tiny-ImageNet-C: `<corruption>/<severity>/<wnid>/*.JPEG`."""

from functools import partial
from pathlib import Path
from typing import Any

from ..images.decoding import read_image
from ..registry import DATASETS
from ..utils.errors import UserError
from .base import Domain
from .corruptions import BENCHMARK, EXTRA, GROUPS, CorruptionDataset
from .download import Archive, Layout, fetch
from .wordnet import class_names, read_class_folders


def _has_corruption_folders(folder: Path, names: tuple[str, ...] = BENCHMARK + EXTRA) -> bool:
    return any((folder / name).is_dir() for name in names)


def _zenodo(name: str, size: int, md5: str, record: int = 2235448) -> Archive:
    return Archive(f'https://zenodo.org/records/{record}/files/{name}.tar', size, f'md5:{md5}')


_mirror = partial(_zenodo, record=8206060)


@DATASETS.register_module()
class ImageNetC(CorruptionDataset):
    """Only the archives that hold the chosen corruptions are fetched.

    Args:
        names: The style of the class names, 'lemma' or 'curated'.
    """

    subset = 'imagenet'
    layout = Layout(('ImageNet-C',), _has_corruption_folders)
    published_size = 50_000
    archives = {
        GROUPS['noise']: _zenodo('noise', 22565673785, 'e80562d7f6c3f8834afb1ecf27252745'),
        GROUPS['blur']: _zenodo('blur', 7112704951, '2d8e81fdd8e07fef67b9334fa635e45c'),
        GROUPS['weather']: _zenodo('weather', 12797438995, '33ffea4db4d93fe4a428c40a6ce0c25d'),
        GROUPS['digital']: _zenodo('digital', 7757510705, '89157860d7b10d5797849337ca2e5c03'),
        EXTRA: _zenodo('extra', 15789490144, 'd492dfba5fc162d8ec2c3cd8ee672984'),
    }

    def __init__(self, names: str = 'lemma', **kwargs: Any) -> None:
        self.classes = class_names(self.subset, names)
        super().__init__(**kwargs)
        whole = all(len(domain) == self.published_size for domain in self.domains)
        self.published = whole and names == 'lemma'

    def open(self, data_root: str, download: bool | str) -> None:
        self.folder = self.layout.home(data_root)
        for members, archive in self.archives.items():
            if set(members) & set(self.corruptions):
                # A copy with only some of an archive's corruptions was cut down on purpose.
                done = partial(_has_corruption_folders, self.folder, members)
                fetch(archive, self.layout, self.folder, download, done)

    def domain(self, corruption: str, severity: int) -> Domain:
        folder = self.folder / corruption / str(severity)
        if not folder.is_dir():
            raise UserError(f'{folder} is missing. Add it, or set --corruptions and --severity.')
        return read_class_folders(corruption, folder, self.subset)


@DATASETS.register_module()
class TinyImageNetC(ImageNetC):
    """Fetches the repaired mirror. In the official archive, frost has 800 classes too many."""

    subset = 'tiny'
    layout = Layout(
        ('Tiny-ImageNet-C', 'TinyImageNet-C', 'Tiny-ImageNet-C-extra'), _has_corruption_folders
    )
    published_size = 10_000
    archives = {
        BENCHMARK: _mirror('Tiny-ImageNet-C', 1794775040, 'f9c9a9dbdc11469f0b850190f7ad8be1'),
        # Its size is not published: this is 4/15 of the other's.
        EXTRA: _mirror('Tiny-ImageNet-C-extra', 480_000_000, '0db0588d243cf403ef93449ec52b70eb'),
    }

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # ImageNet-C has the same layout and these classes too. Only its images are larger.
        if read_image(self.domains[0].images[0]).size == (224, 224):
            raise UserError(
                f'{self.folder} looks like ImageNet-C, not Tiny-ImageNet-C. Check --data-root.'
            )
