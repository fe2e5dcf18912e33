from .base import Domain, DomainDataset
from .cifar_c import CIFAR10C, CIFAR100C
from .coop import CoOpSplit
from .imagenet import ImageNetA, ImageNetR, ImageNetSketch, ImageNetV2
from .imagenet_c import ImageNetC, TinyImageNetC

__all__ = [
    'CIFAR10C',
    'CIFAR100C',
    'CoOpSplit',
    'Domain',
    'DomainDataset',
    'ImageNetA',
    'ImageNetC',
    'ImageNetR',
    'ImageNetSketch',
    'ImageNetV2',
    'TinyImageNetC',
]
