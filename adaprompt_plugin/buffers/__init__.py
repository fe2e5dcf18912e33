from .base import Buffer
from .confidence import ConfidenceBuffer
from .held import Held

__all__ = ['Buffer', 'ConfidenceBuffer', 'Held']
