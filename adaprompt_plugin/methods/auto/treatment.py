"""Chooses a filter for each symptom, by trying the candidates on the first images that show it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from more_itertools import map_reduce
from torch import Tensor

from .filters import AMPLIFYING, FILTERS
from .own_size import at_height, reduced
from .symptoms import SYMPTOMS, candidates, symptoms

FEWEST, TRIAL = (
    8,
    64,
)  # A trial has a verdict after the first number of images, and ends at the second.
CHUNK = 16  # The number of images that are filtered at once.
# The gain that a filter needs, in standard errors and as a fraction. Filters that amplify contrast
# (True) need more, since they raise the margin on any image.
BARS = {False: (1.25, 0.02), True: (2, 0.07)}

Names = Sequence[str | None]  # A filter, or None, for each image.


@dataclass
class Treatment:
    height: int = 0  # The images' own height. Nothing is filtered until it is known.
    chosen: dict[str, str | None] = field(default_factory=dict)
    # Each open trial's features so far, in pieces of (filters, images, dim).
    trials: dict[str, list[Tensor]] = field(default_factory=lambda: {s: [] for s in SYMPTOMS})

    def filters_for(self, images: Tensor) -> Names:
        if not any(self.chosen.values()):
            return [None] * len(images)
        return [self.chosen.get(symptom) for symptom in symptoms(reduced(self.height, images))]

    def apply(self, images: Tensor, names: Names) -> Tensor:
        filtered = images.clone()
        for name in set(filter(None, names)):
            own = torch.tensor([row for row, other in enumerate(names) if other == name])
            for rows in own.split(CHUNK):
                filtered[rows] = at_height(self.height, FILTERS[name], images[rows])
        return filtered

    def try_filters(
        self, images: Tensor, encode: Callable[[Tensor], Tensor], text: Tensor, most: float
    ) -> int:
        """Add these images to the open trials, with at most `most` encodings. Return how many."""
        found, spent = symptoms(reduced(self.height, images)) if self.trials else [], 0
        for symptom, rows in map_reduce(range(len(found)), found.__getitem__).items():
            if (pieces := self.trials.get(symptom)) is None:
                continue
            names = None, *candidates(symptom, self.height)
            own = images[rows[: TRIAL - sum(piece.shape[1] for piece in pieces)]]
            if spent + len(names) * len(own) > most:
                continue
            spent += len(names) * len(own)
            views = [encode(self.apply(own, [name] * len(own))) for name in names]
            pieces.append(torch.stack(views).cpu())
            if (tried := (features := torch.cat(pieces, dim=1)).shape[1]) >= FEWEST:
                self.chosen[symptom] = best_filter(
                    dict(zip(names, features, strict=True)), text.cpu()
                )
            if tried == TRIAL:
                del self.trials[symptom]
        return spent

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def best_filter(views: dict[str | None, Tensor], text: Tensor) -> str | None:
    """The filter that most raises the top class's margin, or None if no gain is clear."""
    leads = {}
    for name, features in views.items():
        # We remove half of the mean feature as bias. The rest may come from a frequent class.
        logits = (features - features.mean(dim=0) / 2) @ text.T
        leads[name] = logits.amax(dim=-1) - logits.mean(dim=-1)
    gains: dict[str | None, float] = {None: 0}
    for name in filter(None, views):
        gain, (errors, share) = leads[name] - leads[None], BARS[name in AMPLIFYING]
        if gain.mean() > torch.maximum(
            errors * gain.std() / len(gain) ** 0.5, share * leads[None].mean()
        ):
            gains[name] = float(gain.mean())
    return max(gains, key=gains.__getitem__)
