from .base import Backbone
from .mmpretrain_vit import MMPretrainViT
from .open_clip import OpenCLIP
from .split import Split

__all__ = ['Backbone', 'MMPretrainViT', 'OpenCLIP', 'Split']
