from .base import Domain, DomainDataset
from .cifar_c import CIFAR10C, CIFAR100C
from .coop import CoOpSplit
from .folders import ClassFolders, DomainFolders
from .imagenet import ImageNetA, ImageNetR, ImageNetSketch, ImageNetV2
from .imagenet_c import ImageNetC, TinyImageNetC

__all__ = [
    'CIFAR10C',
    'CIFAR100C',
    'ClassFolders',
    'CoOpSplit',
    'Domain',
    'DomainDataset',
    'DomainFolders',
    'ImageNetA',
    'ImageNetC',
    'ImageNetR',
    'ImageNetSketch',
    'ImageNetV2',
    'TinyImageNetC',
]
