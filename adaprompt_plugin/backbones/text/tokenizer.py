"""A backbone's tokenizer alone, to check texts before any weights load."""

from ..loading.weights import Weights, quiet_libraries
from .tower import TextTower


def tokenizing_tower(name: str, pretrained: str | None) -> TextTower | None:
    """A tower that can only tokenize."""
    try:
        with quiet_libraries():
            return TextTower(None, Weights.find(name, pretrained).tokenizer())
    except Exception:  # Loading the backbone fails in the same way, and says what to do.
        return None
