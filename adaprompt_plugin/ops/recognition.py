"""How well a model tells some images' classes apart by their names, judged without labels.

Every function takes zero-shot logits (images, classes), at the model's own logit scale.
"""

import math

import torch
from torch import Tensor

from .formulas import ramp

CLEAR_LEAD = 3.2, 4.2
CLEAR_CONFIDENCE = 0.9, 0.98
SEEN_SHARE = 0.25  # With this part of an even share of the images, a class counts as seen.


def agreement(logits: Tensor) -> Tensor:
    """How far the labels survive the removal of each class's mean logit: 0 by chance, 1 at best.

    Labels that come from the prompts' bias do not survive it, so this estimates the accuracy above
    chance. It is also 0 on a folder of one class, where the mean logit is the whole evidence.
    """
    centred, chance = (logits - logits.mean(dim=0)).softmax(dim=-1), 1 / logits.shape[1]
    kept = centred.gather(1, logits.argmax(dim=-1, keepdim=True)).mean()
    return ((kept - chance) / (1 - chance)).clamp(min=0)


def lead(logits: Tensor) -> Tensor:
    """How far the top logit is above the mean one, allowing for the number of classes."""
    return (logits.amax(dim=-1) - logits.mean(dim=-1)).mean() / math.log(logits.shape[1]) ** 0.5


def clarity(logits: Tensor) -> Tensor:
    """1 if the top classes lead by more than a mere bias gives, as for well-known objects."""
    confidence = logits.softmax(dim=-1).amax(dim=-1).mean()
    return torch.maximum(ramp(lead(logits), *CLEAR_LEAD), ramp(confidence, *CLEAR_CONFIDENCE))


def recognition(logits: Tensor) -> Tensor:
    """From 0, if nothing shows that the model knows these classes, to 1."""
    return torch.maximum(agreement(logits), clarity(logits))


def seen_classes(logits: Tensor) -> Tensor:
    """The fraction of the classes that the images seem to cover."""
    return (label_shares(logits) * logits.shape[1] / SEEN_SHARE).clamp(max=1).mean()


def label_shares(logits: Tensor) -> Tensor:
    """The fraction of the images that each class gets."""
    ones = torch.ones_like(logits[:, 0])
    return torch.zeros_like(logits[0]).index_add(0, logits.argmax(dim=-1), ones) / len(logits)
