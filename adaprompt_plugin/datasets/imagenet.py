"""ImageNet's natural shifts: one folder for each class."""

from typing import Any

from ..registry import DATASETS
from .base import WHOLE, DomainDataset
from .download import Archive, Layout
from .wordnet import class_names, has_class_folders, read_class_folders


class ImageNetVariant(DomainDataset):
    """An ImageNet variant, which is scored over its own classes only.

    Args:
        data_root: The data set's folder, or its parent.
        names: The style of the class names, 'lemma' or 'curated'.
        download: Whether to fetch it if it is missing. 'ask' asks first above 5 GB.
    """

    subset = 'imagenet'
    folder_names: tuple[str, ...]
    inner_names: tuple[str, ...] = ('images',)  # CoOp's layout.
    archive: Archive
    published_size: int

    def __init__(
        self,
        data_root: str = 'data',
        names: str = 'lemma',
        download: bool | str = 'ask',
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.classes = class_names(self.subset, names)
        layout = Layout(self.folder_names, has_class_folders, self.inner_names)
        folder = layout.obtain(data_root, self.archive, download)
        self.domains = [read_class_folders(WHOLE, folder, self.subset)]
        self.published = len(self) == self.published_size and names == 'lemma'


@DATASETS.register_module()
class ImageNetR(ImageNetVariant):
    subset = 'imagenet_r'
    folder_names = ('imagenet-r', 'imagenet-rendition')
    published_size = 30_000
    archive = Archive(
        'https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar',
        2_191_079_936,
        'md5:a61312130a589d0ca1a8fca1f2bd3337',
    )


@DATASETS.register_module()
class ImageNetA(ImageNetVariant):
    subset = 'imagenet_a'
    folder_names = ('imagenet-a', 'imagenet-adversarial')
    published_size = 7_500
    archive = Archive(
        'https://people.eecs.berkeley.edu/~hendrycks/imagenet-a.tar',
        687_552_512,
        'md5:c3e55429088dc681f30d81f4726b6595',
    )


@DATASETS.register_module()
class ImageNetV2(ImageNetVariant):
    folder_names = ('imagenetv2-matched-frequency-format-val', 'imagenetv2', 'imagenet-v2')
    published_size = 10_000
    archive = Archive(
        'https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/'
        'imagenetv2-matched-frequency.tar.gz',
        1_264_079_360,
        'sha256:f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c',
    )


@DATASETS.register_module()
class ImageNetSketch(ImageNetVariant):
    folder_names = ('sketch', 'ImageNet-Sketch')
    published_size = 50_889
    archive = Archive(
        'https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/'
        'ImageNet-Sketch.zip',
        7_593_573_012,
        'sha256:4d3ce6b82a7c48aabf14aeac105eb533e75707f152cc858f55bfc022031a72ed',
    )
