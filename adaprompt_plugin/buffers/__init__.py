from .base import Buffer
from .confidence import ConfidenceBuffer
from .growing import GrowingBuffer
from .held import Held

__all__ = ['Buffer', 'ConfidenceBuffer', 'GrowingBuffer', 'Held']
