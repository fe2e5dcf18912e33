"""Auto: this project's method for a folder of any shape. See docs/methods/auto.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.formulas import mean_text, membership, same_class_pairs
from ...ops.neighbours import distinct, last_copies
from ...prompts.templates import BROAD_TEMPLATES, TemplateSelector
from ...registry import MODELS
from ...stages import Doubt
from ...stages.chain import StageChain
from ...utils.errors import require_count, require_flags
from ..core.base import Method
from ..core.classifier import Classifier
from ..core.guard import guarded
from ..core.model import Cfg

STAGE_LIST = (
    dict(type='ClassShares'),
    dict(type='ClassMeans'),
    dict(type='EvenDiscriminant'),
    dict(type='NeighbourVote'),
    dict(type='Calibration'),
    dict(type='Restraint'),
    dict(type='Doubt'),
    dict(type='TaughtLabels'),
    dict(type='LocalPrior'),
)
TEMPLATE_SAMPLE = 256  # On a stream, about this many of the remembered images choose the templates.


@MODELS.register_module()
class Auto(Method):
    """Zero-shot CLIP with the templates that suit the images, followed by stages. Nothing is tuned.

    Args:
        broad_templates: Whether a broad list of templates competes with those of `prompts`.
        probes: On how many class names templates are compared. With 0 it is a neutral word.
    """

    remembered: tuple[str, ...] = ('text', 'template_weights')
    fits_at_once = True
    bears_merged_tokens = True  # Merging biases the features, but the stages remove that bias.
    stage_chain: StageChain

    def __init__(
        self,
        backbone: Cfg,
        broad_templates: bool = True,
        stages: Sequence[Cfg] = STAGE_LIST,
        memory: int = 4096,
        interval: int = 64,
        probes: int = 0,
        **kwargs: Any,
    ) -> None:
        require_flags(broad_templates=broad_templates)
        require_count('probes', probes, least=0)
        super().__init__(backbone, stages=stages or [], memory=memory, interval=interval, **kwargs)
        broad = BROAD_TEMPLATES if broad_templates else ()
        self.selector = TemplateSelector(self.backbone, self.prompts.templates, broad, probes)

    def start(self) -> None:
        from_file = self.prompts.untouched[0] if self.prompts.file else None
        self.selector.set_classes(self.worded_classes, from_file)
        self.text = self.backbone.logit_scale * mean_text(self.prompts.untouched)
        self.template_weights: dict[str, float] = {}

    def adapt(self, features: Tensor) -> None:
        if not (chain := self.stage_chain).due:
            return
        old, new = chain.features[: -chain.waiting], chain.features[-chain.waiting :]
        # We drop older copies of an image, since a copy would vote for it as a neighbour.
        rows = torch.arange(len(old), device=old.device)
        old = old[last_copies(chain.features)[rows] == rows]
        widened = has_widened(membership(self.classify(old)), membership(self.classify(new)))
        chain.features = new if widened else torch.cat([old, new])
        self.choose_templates(chain.features, every=max(1, len(chain.features) // TEMPLATE_SAMPLE))

    def classify(self, features: Tensor) -> Tensor:
        return self.text_logits(features)

    def text_logits(self, features: Tensor) -> Tensor:
        return features @ self.text.T

    def fit(self, features: Tensor, batch_size: int = 64, seed: int = 0) -> Tensor:
        """Fit a whole set, with the images in memory. Its order and its copies have no effect."""
        return guarded(self, self._fit, features, learn=False)

    def _fit(self, features: Tensor) -> Tensor:
        chain = self.stage_chain
        pool, rows = distinct(torch.cat([features, chain.features, chain.taught_features]))
        # `distinct` sorts the rows. We shuffle them, so that those kept in memory are a fair
        # sample.
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
        pool = pool[order]
        self.choose_templates(pool)
        logits = chain.fit_whole(pool, self.classify(pool))
        self.updates += 1
        return chain.overrule(features, logits[order.argsort()][rows[: len(features)]])

    def refit_stages(self) -> Tensor:
        if len(remembered := self.stage_chain.features):
            self.choose_templates(remembered)
        return super().refit_stages()

    @torch.no_grad()
    def choose_templates(self, features: Tensor, every: int = 1) -> None:
        sample, current = features[::every], self.template_weights
        logits = self.zero_shot(sample)
        self.template_weights = self.selector.weights(sample, logits, len(features), current)
        self.text = self.backbone.logit_scale * self.selector.text(self.template_weights)

    def own_classifier(self) -> Classifier:
        return Classifier.from_text(self.text[None])

    def findings(self) -> dict[str, Any]:
        if not self.template_weights:
            return {}
        chain, found = self.stage_chain, dict[str, Any](templates=self.template_weights)
        for stage in chain.stages:
            # Once there are labels, the confidences no longer rest on the names alone.
            if isinstance(stage, Doubt) and not len(chain.taught_features):
                found['recognition'] = round(float(stage.recognition), 3)
        return found

    def idle_advice(self) -> str:
        return f'too few images came to adapt on. Give at least {self.stage_chain.gap}.'


def has_widened(old: Tensor, new: Tensor) -> bool:
    """Whether a stream of a few classes has moved on to many, so the memory would mislead.

    We compare the rates of same-class pairs, according to the soft labels `old` and `new`.
    """
    if min(len(old), len(new)) < 32:
        return False
    among_old, among_new = (same_class_pairs(part) / (len(part) - 1) for part in (old, new))
    across = old.mean(dim=0) @ new.mean(dim=0)
    return bool(torch.maximum(among_new, across) < 0.6 * among_old - 0.05)
