from .hook import AdaptationHook
from .runner import StreamRunner

__all__ = ['AdaptationHook', 'StreamRunner']
