from .base import Buffer
from .confidence import ConfidenceBuffer

__all__ = ['Buffer', 'ConfidenceBuffer']
