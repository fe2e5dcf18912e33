from .adaprompt import AdaPrompt
from .adaprompt_plus import AdaPromptPlus
from .base import Method
from .cliptta import CLIPTTA
from .tda import TDA
from .tent import Tent
from .tpt import TPT
from .zero import ZERO
from .zeroshot import ZeroShot

__all__ = [
    'CLIPTTA',
    'TDA',
    'TPT',
    'ZERO',
    'AdaPrompt',
    'AdaPromptPlus',
    'Method',
    'Tent',
    'ZeroShot',
]
