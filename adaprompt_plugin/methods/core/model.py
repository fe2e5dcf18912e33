"""mmengine's side of a method: from a batch of a loader to data samples."""

import time
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor, BaseModel, ImgDataPreprocessor
from mmpretrain.models import ClsDataPreprocessor
from mmpretrain.structures import DataSample
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from ...backbones import Backbone
from ...registry import MODELS, build
from ...utils.errors import UserError, blaming
from ...utils.log import warn

Cfg = dict[str, Any]


class StreamModel(BaseModel):
    """`Method` supplies `step`, `predict` and `predict_untouched`."""

    #: Above 1, the loader makes views, and features come as (batch, views, dim).
    views = 1
    augmix = False
    #: If set, the method gets pixels instead of features.
    tunes_image_tower = False
    #: If set, `--fast` may merge tokens. That costs zero-shot about a point on hard images.
    bears_merged_tokens = False

    def __init__(self, backbone: Cfg | Backbone, data_preprocessor: Cfg | None = None) -> None:
        if isinstance(data_preprocessor, dict) and data_preprocessor:
            data_preprocessor = {'type': ClsDataPreprocessor, **data_preprocessor}
        with blaming('data_preprocessor'):
            super().__init__(build(MODELS, data_preprocessor or BaseDataPreprocessor()))
        self.backbone: Backbone = build(MODELS, backbone)
        self.untouched_seconds = 0.0  # Time in the unadapted pass, which no method is charged.
        for name in ('mean', 'std'):
            given = getattr(self.data_preprocessor, name, None)
            own = torch.tensor(self.backbone.preprocess_cfg[name])
            if torch.is_tensor(given) and given.numel() not in (1, 3):
                raise UserError(f'data_preprocessor.{name} needs a value for each of 3 colours.')
            if torch.is_tensor(given) and not torch.allclose(given.flatten() / 255, own, atol=1e-3):
                warn(f"data_preprocessor.{name} is not the backbone's own, and takes its place.")

    def set_fast(self, enabled: bool) -> None:
        self.backbone.set_fast(enabled, self.bears_merged_tokens)

    @torch.no_grad()
    def prepare(self, inputs: Tensor, rgb: bool = True) -> Tensor:
        """What `step` takes, from uint8 images (batch, [views,] 3, height, width).

        With `rgb`, they are taken as RGB even by a preprocessor that expects to convert BGR.
        """
        # The preprocessor sends images to its own device, so it must follow the backbone.
        preprocessor, images = (
            self.data_preprocessor.to(self.backbone.device),
            inputs.flatten(0, -4),
        )
        if rgb and getattr(preprocessor, 'to_rgb', getattr(preprocessor, '_channel_conversion', 0)):
            images = images.flip(1)
        images = preprocessor(dict(inputs=images))['inputs']
        stock = isinstance(preprocessor, ClsDataPreprocessor | ImgDataPreprocessor)
        # Unnormalised floats would be taken as normalised.
        if stock and not hasattr(preprocessor, 'mean'):
            images = images.byte()
        pixels = images.unflatten(0, inputs.shape[:-3])
        return pixels if self.tunes_image_tower else self.backbone(pixels)

    def obstacle_to_caching(self) -> str | None:
        """Why this model cannot use cached features, if it cannot."""
        name, preprocessor = type(self).__name__, type(self.data_preprocessor)
        own_prepare = getattr(self.prepare, '__func__', None) is not StreamModel.prepare
        obstacles = {
            f'{name} tunes the image tower': self.tunes_image_tower,
            f'{name} draws new views for every seed': self.views > 1,
            'data_preprocessor may change the images': preprocessor is not BaseDataPreprocessor,
            f'{name} has its own prepare': own_prepare,
            'a hook watches the image tower': self.backbone.watched,
        }
        first = next((reason for reason, applies in obstacles.items() if applies), None)
        return first or self.backbone.obstacle_to_caching()

    def test_step(self, data: dict[str, Any], adapt: bool = True) -> list[DataSample]:
        """Predict a batch from our loader, or any batch with `features` or with RGB `inputs`."""
        inputs = data.get('pixels', data.get('features'))
        if inputs is None:
            inputs = self.prepare(self._fitted(data['inputs']), rgb=False)
        return self(inputs, data.get('data_samples'), adapt=adapt)

    def forward(
        self,
        inputs: Tensor,
        data_samples: list[DataSample] | None = None,
        mode: str = 'predict',
        adapt: bool = True,
    ) -> list[DataSample]:
        if mode != 'predict':
            raise UserError(f'Methods adapt while they predict, and have no mode {mode!r}.')
        started = time.perf_counter()
        before = self.predict_untouched(inputs).softmax(dim=-1).argmax(dim=-1).cpu()
        self.untouched_seconds += time.perf_counter() - started
        scores = (self.step if adapt else self.predict)(inputs).softmax(dim=-1).cpu()
        return with_predictions(data_samples or [DataSample() for _ in scores], scores, before)

    def extract_feat(self, inputs: Tensor) -> tuple[Tensor]:
        """The image features, as mmpretrain's tools ask for them."""
        return (self.backbone(self._fitted(inputs)),)

    def init_weights(self) -> None:
        """Do nothing, because mmengine's version would randomise a timm image tower."""

    def _fitted(self, images: Tensor | list[Tensor]) -> Tensor:
        """Resize uint8 images for the backbone. Floats and views have the right size already."""
        if images[0].ndim == 3 and images[0].dtype == torch.uint8:
            images = [pil_to_tensor(self.backbone.fit(to_pil_image(image))) for image in images]
        return torch.stack(images) if isinstance(images, list) else images


def with_predictions(samples: list[DataSample], scores: Tensor, before: Tensor) -> list[DataSample]:
    columns = scores, scores.argmax(dim=-1, keepdim=True), before[:, None]
    for sample, score, label, label_before in zip(samples, *columns, strict=True):
        sample.set_pred_score(score).set_pred_label(label)
        sample.pred_label_before = label_before
    return samples
