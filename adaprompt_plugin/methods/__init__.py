from .adaprompt import AdaPrompt
from .adaprompt_plus import AdaPromptPlus
from .auto.auto import Auto
from .auto.auto_tower import AutoTower
from .core.base import Method
from .rivals.adapt import ADAPT
from .rivals.batclip import BATCLIP
from .rivals.cliptta import CLIPTTA
from .rivals.dota import DOTA
from .rivals.ecalp import ECALP
from .rivals.mint import Mint
from .rivals.moon import MOON
from .rivals.oga import OGA
from .rivals.panda import Panda
from .rivals.ramen import Ramen
from .rivals.sar import SAR
from .rivals.stata import StatA
from .rivals.tda import TDA
from .rivals.tent import Tent
from .rivals.tpt import TPT
from .rivals.transclip import TransCLIP
from .rivals.zero import ZERO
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
    'Panda',
    'Ramen',
    'StatA',
    'Tent',
    'TransCLIP',
    'ZeroShot',
]
