"""The plugin, driven from a program."""

from .inferencer import AdaPromptInferencer

__all__ = ['AdaPromptInferencer']
