"""A broad list of templates, and the selection among them, which needs no labels."""

import math
from collections.abc import Container, Mapping, Sequence

import torch
import torch.nn.functional as F
from more_itertools import chunked
from torch import Tensor

from ..backbones import Backbone
from ..backbones.text.packing import FIXED
from ..classes.phrases import Classes, class_features, wordings
from ..utils.log import info
from .distinct_texts import filled

NEUTRAL = [['thing']]  # The word on which templates are compared, unless on some of the classes.
MOST_SELECTED, FEWEST_SELECTED = 16, 8  # Only the selected templates are encoded for every class.
# A tower that cannot pack its texts pays about a third of an image for each. It gets fewer
# templates, and only as many texts as cost a quarter of the images' encoding.
MOST_UNPACKED, FREE_TEXTS, TEXTS_PER_IMAGE = 4, 64, 0.75
MANY_CLASSES = 32
MOST_TEXTS = 8192  # With many classes, this limit on their texts selects fewer templates.
LEAD = 0.25  # Where speed counts, a template must lead by so many logits to replace another.
OWN_SHARE = 0.3  # The method's own templates always keep this share of the weight.
ROWS = TEXTS = TOKENS = 1024  # Images compared, texts packed and tokens encoded at once.

BROAD_TEMPLATES = (
    # Photographs
    'a photo of a {}.',
    'a photo of the {}.',
    'a picture of {}.',
    'a close-up photo of a {}.',
    'a photo of a small {}.',
    'a photo of a large {}.',
    'a photo of my {}.',
    'a photo of many {}.',
    'a stock photo of a {}.',
    'a snapshot of a {}.',
    'an old photo of a {}.',
    'a black and white photo of a {}.',
    '{}',
    # Poor photographs
    'a blurry photo of a {}.',
    'a low resolution photo of a {}.',
    'a pixelated photo of a {}.',
    'a noisy photo of a {}.',
    'a dark photo of a {}.',
    'a faded photo of a {}.',
    'a bad photo of a {}.',
    'a cropped photo of a {}.',
    # Subjects
    'a wildlife photo of a {}.',
    'a photo of a {}, a type of animal.',
    'a photo of a {}, a type of plant.',
    'a photo of {}, a type of food.',
    'a photo of a {}, a type of vehicle.',
    'a portrait of a {} person.',
    'a photo of a person doing {}.',
    'a landscape photo of a {}.',
    'a photo of the inside of a {}.',
    'a street view of a {}.',
    'a {} sign.',
    # Products
    'a product photo of a {}.',
    'a {} on a white background.',
    'a fashion photo of a {}.',
    'a package of {}.',
    'a toy {}.',
    # Other cameras
    'a satellite image of {}.',
    'an aerial photo of a {}.',
    'a map of {}.',
    'a security camera image of a {}.',
    'a trail camera photo of a {}.',
    'an underwater photo of a {}.',
    'a thermal image of a {}.',
    'a video frame of {}.',
    'a telescope image of a {}.',
    # Surfaces
    'a {} texture.',
    'a {} pattern.',
    'a close-up of a {} surface.',
    'an inspection photo of a part with {}.',
    'a photo of a leaf with {}.',
    # Science and medicine
    'a microscope image of {}.',
    'a histology slide of {}.',
    'an x-ray showing {}.',
    'a medical scan showing {}.',
    'a clinical photo of {}.',
    'a specimen of {}.',
    'a spectrogram of {}.',
    # Art
    'a drawing of a {}.',
    'a pencil sketch of a {}.',
    'a doodle of a {}.',
    'a painting of a {}.',
    'a cartoon of a {}.',
    'clip art of a {}.',
    'an illustration of a {}.',
    'a 3d rendering of a {}.',
    'a sculpture of a {}.',
    'a silhouette of a {}.',
    'an embroidered {}.',
    # Screens and paper
    'a screenshot of {}.',
    'a {} in a video game.',
    'an icon of a {}.',
    'a logo of {}.',
    'a diagram of {}.',
    'a {} chart.',
    'a scanned {} document.',
    'a handwritten {}.',
    'a poster of {}.',
    'the symbol "{}".',
)


class TemplateSelector:
    """Weights templates by how well they describe some images. Text features are cached.

    Templates are filled with at most `probes` class names to be compared, or with a neutral word.
    """

    def __init__(
        self, backbone: Backbone, own: Sequence[str], others: Sequence[str], probes: int = 0
    ) -> None:
        self.backbone, self.own, self.probes = backbone, own, probes
        self.candidates = list(dict.fromkeys([*own, *others]))
        self.templates = self.candidates
        self.names: list[list[str]] = []
        self._encoded: dict[tuple[str, int], Tensor] = {}

    def set_classes(self, classes: Classes, from_file: Tensor | None = None) -> None:
        """Set the classes. A prompt file's features `from_file` count as the method's template."""
        if (names := wordings(classes)) != self.names:
            self.names, self._encoded = names, {}
            self.templates = self._fitting_templates()
        self._probed = slice(None, None, math.ceil(len(names) / (self.probes or len(names))))
        if from_file is not None:
            for features in (from_file, from_file[self._probed]):
                self._encoded[self.own[0], len(features)] = features

    def weights(
        self, features: Tensor, logits: Tensor, images: int, current: Container[str] = ()
    ) -> dict[str, float]:
        """The selected templates, best first, weighted by the softmax of their mean top logits.

        Each image is weighted by the probability that its `logits` give to the compared classes.
        `features` are a sample of `images` images. `current` holds the templates selected so far.
        """
        if len(self.templates) == 1 or not (count := self._affordable(images)):
            return dict.fromkeys(self.own, 1 / len(self.own))
        probed = self._probed
        probes = self._encode(self.templates, self.names[probed] if self.probes else NEUTRAL)
        tops = [torch.einsum('nd,tcd->ntc', part, probes).amax(-1) for part in features.split(ROWS)]
        relevance = logits.log_softmax(dim=-1)[:, probed].logsumexp(dim=-1).softmax(dim=0)
        scores = self.backbone.logit_scale * relevance @ torch.cat(tops)
        # Where speed counts, a near tie is not worth encoding another template for many classes.
        keep_current = len(self.names) > MANY_CLASSES and (
            self.backbone.fast or not self.backbone.text.packable
        )
        bonus = [LEAD * (keep_current and template in current) for template in self.templates]
        selected = (scores + scores.new_tensor(bonus)).topk(count).indices
        best, order = scores[selected].sort(descending=True, stable=True)
        selected = selected[order]
        templates = [self.templates[index] for index in selected.tolist()]
        return dict(zip(templates, best.softmax(dim=0).tolist(), strict=True))

    def text(self, weights: Mapping[str, float]) -> Tensor:
        """One unit feature per class, which mixes the selected templates with the method's own."""
        # We encode them one by one, so that rounding does not depend on which others were selected.
        weighted = torch.cat([weights[t] * self._encode([t], self.names) for t in weights]).sum(
            dim=0
        )
        own = self._encode(self.own, self.names).mean(dim=0)
        return F.normalize(weighted.lerp(own, OWN_SHARE), dim=-1)

    def _affordable(self, images: int) -> int:
        """How many templates to encode for every class."""
        if self.backbone.text.packable or self.probes:
            count = min(MOST_SELECTED, max(FEWEST_SELECTED, MOST_TEXTS // len(self.names)))
        else:
            texts = FREE_TEXTS + TEXTS_PER_IMAGE * images
            count = min(MOST_UNPACKED, int(texts / sum(map(len, self.names))))
        return min(count, len(self.templates))

    def _fitting_templates(self) -> list[str]:
        """The candidate templates, without those that are too long for some class."""
        tower, words = self.backbone.text, [word for own in self.names for word in own]
        fitting = [
            template
            for template in self.candidates
            if template in self.own
            or not tower.overflows([filled(template, word) for word in words]).any()
        ]
        if left_out := len(self.candidates) - len(fitting):
            info(f'{left_out} broad templates are too long for the text tower, and are left out.')
        return fitting

    def _encode(self, templates: Sequence[str], names: Sequence[Sequence[str]]) -> Tensor:
        """Return features (templates, names, dim). Missing texts are encoded in large groups."""
        tower, words = self.backbone.text, [word for own in names for word in own]
        missing = [t for t in templates if (t, len(names)) not in self._encoded]
        for group in chunked(missing, max(1, TEXTS // len(words))):
            texts = [filled(t, word) for t in group for word in words]
            tokens = tower.tokenize(texts)
            encoder = tower.encoder(tokens, torch.full_like(tokens, FIXED), TOKENS)
            _, no_context = tower.locate('')
            features = F.normalize(encoder(no_context), dim=-1).split(len(words))
            for template, own in zip(group, features, strict=True):
                self._encoded[template, len(names)] = class_features(own, list(map(len, names)))
        return torch.stack(
            [self._encoded[t, len(names)].to(self.backbone.device) for t in templates]
        )
