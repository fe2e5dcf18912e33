"""The plugin, driven from a program."""

from .inferencer import AdaPromptInferencer
from .review import Review

__all__ = ['AdaPromptInferencer', 'Review']
