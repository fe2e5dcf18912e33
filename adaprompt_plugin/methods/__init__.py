from .adaprompt import AdaPrompt
from .adaprompt_plus import AdaPromptPlus
from .adapt import ADAPT
from .auto import Auto
from .auto_tower import AutoTower
from .base import Method
from .batclip import BATCLIP
from .cliptta import CLIPTTA
from .dota import DOTA
from .ecalp import ECALP
from .mint import Mint
from .moon import MOON
from .oga import OGA
from .sar import SAR
from .stata import StatA
from .tda import TDA
from .tent import Tent
from .tpt import TPT
from .transclip import TransCLIP
from .zero import ZERO
from .zeroshot import ZeroShot

__all__ = [
    'ADAPT',
    'BATCLIP',
    'CLIPTTA',
    'DOTA',
    'ECALP',
    'MOON',
    'OGA',
    'SAR',
    'TDA',
    'TPT',
    'ZERO',
    'AdaPrompt',
    'AdaPromptPlus',
    'Auto',
    'AutoTower',
    'Method',
    'Mint',
    'StatA',
    'Tent',
    'TransCLIP',
    'ZeroShot',
]
