"""How well each image of a folder belongs to any of the classes."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..methods import Method
from ..methods.core.harm import LEAST_RECOGNITION
from ..ops.familiarity import Familiarity
from ..ops.formulas import TINY
from ..ops.recognition import recognition, seen_classes
from ..ops.similarity import NeighbourGraph, half_whitened
from .folder import Folder
from .inputs.true_labels import UNLABELLED
from .predictions import Predictions

THRESHOLD = 0.35  # Below this, an image counts as an outlier.
FEWEST_IMAGES = 20  # Fewer images say too little about what is usual.
LEAST_USUAL = 0.1  # In a folder of one class, no image stands out for it.
OWN_SHARE, ROUNDS = 0.3, 6
NEARLY_ALL = 0.9


@torch.no_grad()
def reject(
    folder: Folder, predictions: Predictions, fitted: Tensor | None, tell: Callable[[str], None]
) -> None:
    """Mark the outliers among the predictions. `fitted` are the features of any loaded state."""
    parts, scores, estranged = folder.parts(), np.zeros(len(predictions.paths)), False
    if sum(map(len, parts)) < FEWEST_IMAGES:
        tell('Too few different images could be read for --reject.')
        return
    for rows in map(np.sort, parts):
        features = F.normalize(parts.read(rows))
        scores[rows] = belonging(features, folder.model.text_logits(features)).cpu().numpy()
        if fitted is not None and (unlike := foreign(features, fitted, folder.model)).any():
            scores[rows[unlike.cpu().numpy()]], estranged = 0, True
    if estranged:
        tell('Most of these images are unlike those that the state was fitted on.')
    scores[parts.rows] = scores[parts.leaders[parts.rows]]
    predictions.belonging, predictions.rejected[parts.rows] = scores, scores[parts.rows] < THRESHOLD
    predictions.rejected[predictions.taught != UNLABELLED] = False


def belonging(features: Tensor, logits: Tensor) -> Tensor:
    """About 1 for an image that fits a class well, by this folder's standard, and 0 for none."""
    logits = logits - logits.mean(dim=-1, keepdim=True)
    probabilities, points = logits.softmax(dim=-1), half_whitened(features)
    # The top class's margin, after half of each class's mean logit is taken off as bias.
    lead = (logits - logits.mean(dim=0) / 2).amax(dim=-1)
    # The image's highest z-score for any class.
    rank = ((logits - logits.mean(dim=0)) / (logits.std(dim=0, correction=0) + TINY)).amax(dim=-1)
    # The image's similarity to the most confident images of its class.
    typical = F.normalize(probabilities.pow(4).T @ points)
    likeness = (points @ typical.T * probabilities).sum(dim=-1)
    signs = torch.stack([lead, lead, rank, likeness], dim=-1)
    signs = NeighbourGraph(points).smoothed(signs, OWN_SHARE, ROUNDS)
    return (signs / signs.quantile(0.75, dim=0).clamp(min=LEAST_USUAL)).mean(dim=-1)


def foreign(features: Tensor, fitted: Tensor, model: Method) -> Tensor:
    """If most of a folder is unlike the images that the model was `fitted` on, a mask of those.

    `belonging` cannot notice this, since its standard is the folder itself.
    """
    none = torch.zeros_like(features[:, 0], dtype=torch.bool)
    if not (familiarity := Familiarity.of(fitted)):
        return none
    unfamiliar = familiarity.unfamiliar(features)
    # Images of a class that the fitted ones lacked are unfamiliar too, but the model knows them.
    lacked_classes = seen_classes(model.text_logits(fitted)) < NEARLY_ALL
    known = recognition(model.zero_shot(features)) >= LEAST_RECOGNITION
    return unfamiliar if unfamiliar.float().mean() > 0.5 and not (lacked_classes & known) else none
