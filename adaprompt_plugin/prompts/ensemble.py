"""The prompt ensemble, which turns templates and class names into trainable text features."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.text.packing import FIXED
from ..backbones.text.tower import TextTower
from ..classes.phrases import Classes, class_features, wordings
from ..registry import MODELS
from ..utils.errors import UserError, require_count
from .distinct_texts import check_distinct, filled, require_fit
from .sources import Texts, open_source

MAX_CLASSES = 25_000


def check_classes(classes: Classes) -> None:
    if isinstance(classes, str) or len(classes) < 2:
        raise UserError('Give a list of at least two class names.')
    if len(classes) > MAX_CLASSES:
        raise UserError(f'{len(classes):,} classes are past the limit of {MAX_CLASSES:,}.')
    for name in classes:
        if not isinstance(name, str) or not name.strip(' _'):
            raise UserError(f'{name!r} is not a class name. Give every class some words.')


@MODELS.register_module()
class PromptEnsemble(nn.Module):
    """Prompts whose words before the class name are trainable, and shared by all classes.

    Args:
        templates: Texts with `{}` for the class name. Underscores are read as spaces, in
            templates as in names.
        max_tokens: The most tokens whose activations are held for the backward pass. It bounds
            memory at any number of classes, and leaves the gradient as it is.
        source: Prompts that override the method's `templates`. It is one of
            `dict(templates=[...])`, `dict(descriptions=FILE)` or `dict(coop=FILE)`.
    """

    def __init__(
        self,
        templates: Sequence[str] = ('a photo of a {}.',),
        max_tokens: int = 6144,
        source: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require_count('max_tokens', max_tokens)
        templates, self.file = open_source(source, templates)
        self.templates = [templates] if isinstance(templates, str) else list(templates)
        for template in self.templates or ['']:
            if not isinstance(template, str) or template.count('{}') != 1:
                raise UserError(f'The template {template!r} needs one {{}} for the class name.')
        self.max_tokens = max_tokens
        self._latest: tuple[Tensor, Tensor, list[Tensor]] | None = None

    def attach(self, tower: TextTower) -> None:
        """Start the context from the tower's own embeddings of the templates' words."""
        self.tower = tower
        context = self.file.context(tower) if self.file else self._embed_templates()
        self.context = nn.Parameter(context, requires_grad=False)
        self.register_buffer('_untouched_context', self.context.detach().clone(), persistent=False)

    def _embed_templates(self) -> Tensor:
        # Characters that touch the name may merge with its tokens, so they stay fixed.
        words = [t.replace('_', ' ').split('{}')[0].rpartition(' ')[0] for t in self.templates]
        self._spans, embeddings = zip(*map(self.tower.locate, words), strict=True)
        return torch.cat(embeddings)

    def tunable(self) -> list[nn.Parameter]:
        self.tower.require_tunable()
        if not len(self.context):
            advice = 'put some words before {} in a template'
            if self.file:
                advice = 'descriptions share no words. Choose a method that tunes none, such as tda'
            raise UserError(f'There is nothing to tune: {advice}.')
        return [self.context]

    def set_classes(self, classes: Classes) -> None:
        check_classes(classes)
        texts = self.file.texts(self.tower, classes) if self.file else self._fill_templates(classes)
        self._counts = texts.counts
        self._encoder = self.tower.encoder(texts.tokens, texts.slots, self.max_tokens)
        self._latest = None
        with torch.no_grad():
            self.untouched = self._features(self._untouched_context)  # type: ignore[arg-type]

    def _fill_templates(self, classes: Classes) -> Texts:
        by_class = wordings(classes)
        words = [word for own in by_class for word in own]
        require_fit(self.tower, self.templates, words)
        check_distinct(self.tower, list(classes), by_class)

        texts = [filled(template, word) for template in self.templates for word in words]
        tokens = self.tower.tokenize(texts)
        slots = torch.full_like(tokens, FIXED).unflatten(0, (len(self.templates), -1))
        widths = [span.stop - span.start for span in self._spans]
        rows = torch.arange(len(self.context)).split(widths)
        for template_slots, span, own_rows in zip(slots, self._spans, rows, strict=True):
            template_slots[:, span] = own_rows
        return Texts(tokens, slots.flatten(0, 1), list(map(len, by_class)))

    def encode(self) -> Tensor:
        """Like `forward`, but never cached. A method that tunes the text tower needs this."""
        return self._features(self.context)

    def forward(self) -> Tensor:
        """Unit text features (prompts, classes, dim) at the current context.

        The next update differentiates the same features that made the last prediction. So we cache
        them with their graph, until the context changes or a backward pass uses the graph.
        """
        if (
            self._latest is None
            or self._latest[2]
            or not torch.equal(self._latest[0], self.context)
        ):
            self._latest = None  # Frees the old graph before the new one is built.
            with torch.inference_mode(False), torch.enable_grad():
                # We copy it, since a reset writes to the context in place even if nothing changes.
                context = self.context.clone()
                features = self._features(context)
                self._latest = context.detach(), features, []  # The hook below fills the list.
            if features.requires_grad:
                # A hook that referred to this module would keep it in memory for ever.
                features.register_hook(self._latest[2].append)
        return self._latest[1]

    def _features(self, context: Tensor) -> Tensor:
        features = F.normalize(self._encoder(context), dim=-1)
        return class_features(features.unflatten(0, (len(self.templates), -1)), self._counts)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_latest': None}  # A graph cannot be copied.
