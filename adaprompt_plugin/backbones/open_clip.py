"""Any open_clip model as a frozen backbone."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import open_clip
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Compose

from ..errors import UserError, memory_bounded_by, require_count
from ..files import digest
from ..log import warn
from ..registry import MODELS
from .image import encode_image
from .text import TextTower
from .weights import HUB, Weights

CPU_CHUNK_PIXELS = 8 * 224 * 224  # More than this falls out of the cache and runs slower.


@MODELS.register_module()
class OpenCLIP(nn.Module):
    """A frozen open_clip model, with its preprocessing.

    Args:
        name: Anything that open_clip takes, `hf-hub:` and `local-dir:` included.
        pretrained: A tag or a file of weights. With a built-in name, None means random weights.
        chunk_size: Images through the image tower at once. By default a few on a CPU, and the
            whole batch on a GPU.
    """

    def __init__(
        self, name: str, pretrained: str | None = None, chunk_size: int | None = None
    ) -> None:
        super().__init__()
        if chunk_size is not None:
            require_count('chunk_size', chunk_size)
        self.chunk_size = chunk_size
        self.amp_dtype: torch.dtype | None = None
        self.weights = Weights.find(name, pretrained)
        self.clip, tokenizer = self.weights.load()
        if not all(hasattr(self.clip, part) for part in ('visual', 'encode_text', 'logit_scale')):
            raise UserError(
                f'{name} ({type(self.clip).__name__}) does not compare images with texts. '
                'Choose another backbone.'
            )
        self.clip.requires_grad_(False).eval()
        self.text = TextTower(self.clip, tokenizer)
        self.identity = self._identify()
        full_name = self.weights.name  # Read now, since a folder's config may change later.
        on_hub = full_name.startswith(HUB)
        self._architecture = full_name if on_hub else open_clip.get_model_config(full_name)
        if self.weights.random:
            warn(f'{name} HAS RANDOM WEIGHTS: its predictions mean nothing. Set --pretrained.')

        self.preprocess_cfg = dict(open_clip.get_model_preprocess_cfg(self.clip))
        for key in ('mean', 'std'):
            values = torch.tensor(self.preprocess_cfg[key]).view(-1, 1, 1)
            self.register_buffer(key, values, persistent=False)

    def _identify(self) -> dict[str, Any]:
        """What tells these weights from any others, wherever their files lie."""
        checksum = hashlib.sha256()
        for key, tensor in sorted(self.clip.state_dict().items()):
            checksum.update(key.encode())
            checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        quick_gelu = any(type(layer).__name__ == 'QuickGELU' for layer in self.clip.modules())
        return dict(
            name=self.weights.name,
            pretrained=self.weights.pretrained,
            sha256=checksum.hexdigest(),
            activation='QuickGELU' if quick_gelu else 'GELU',
        )

    def train(self, mode: bool = True) -> 'OpenCLIP':
        return super().train(False)  # No dropout, and BatchNorm's statistics stay frozen.

    @property
    def device(self) -> torch.device:
        return self.clip.logit_scale.device

    @property
    def logit_scale(self) -> Tensor:
        # SigLIP's logit bias is the same for every class, so a softmax cancels it.
        return self.clip.logit_scale.exp()

    @property
    def precision(self) -> str:
        return str(self.amp_dtype or torch.float32).removeprefix('torch.')

    def set_amp(self, enabled: bool) -> None:
        """Turn mixed precision on or off, for the device that the model is on."""
        if not enabled:
            self.amp_dtype = None
        elif self.device.type == 'cuda':
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            self.amp_dtype = torch.bfloat16 if native else torch.float16
        elif self.device.type == 'cpu' and cpu_has_bfloat16():
            self.amp_dtype = torch.bfloat16
        else:
            warn('This processor has no bfloat16 arithmetic, so --amp runs in float32.')
            self.amp_dtype = None
        self.text.bfloat16 = self.amp_dtype is torch.bfloat16

    @cached_property
    def fit(self) -> Callable[[Image.Image], Image.Image]:
        """open_clip's own resizing and cropping. `normalize` does the rest, on the device."""
        cfg = open_clip.transform.PreprocessCfg(**self.preprocess_cfg)
        *geometry, _to_tensor, _normalize = open_clip.transform.image_transform_v2(
            cfg, is_train=False
        ).transforms
        return Compose(geometry)

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 RGB to the image tower's input. Floats are taken to be that already."""
        pixels = pixels.to(self.device, non_blocking=True)
        if pixels.is_floating_point():
            return pixels.float()
        return pixels.float().div_(255).sub_(self.mean).div_(self.std)  # type: ignore[arg-type]

    def forward(self, pixels: Tensor) -> Tensor:
        """Float32 features (..., dim) of `pixels` (..., 3, height, width)."""
        images = pixels.flatten(0, -4)
        chunk = self.chunk_size or max(1, len(images))
        if self.chunk_size is None and self.device.type == 'cpu':
            chunk = max(1, CPU_CHUNK_PIXELS // images.shape[-2:].numel())
        inputs = (pixels, *self.clip.visual.parameters()) if torch.is_grad_enabled() else ()
        gradients = any(tensor.requires_grad for tensor in inputs)
        # Gradients in float16 would need loss scaling.
        underflows = self.amp_dtype is torch.float16 and gradients
        amp = self.amp_dtype is not None and not underflows
        # With gradients, every chunk's activations are held.
        setting = f'model.backbone.chunk_size (now {chunk}) with --cfg-options'
        with (
            memory_bounded_by('--batch-size' if gradients else setting),
            torch.autocast(self.device.type, self.amp_dtype, amp, cache_enabled=False),
        ):
            parts = [encode_image(self.clip, self.normalize(part)) for part in images.split(chunk)]
        return torch.cat(parts).float().unflatten(0, pixels.shape[:-3])

    def feature_key(self) -> str:
        """A name for everything but the image that its features depend on."""
        libraries = [open_clip.__version__, Image.__version__]
        numerics = [self.precision, self.device.type]
        weights = [self.identity['sha256'], self.identity['activation']]
        return digest([weights, self._architecture, self.preprocess_cfg, numerics, libraries])

    def norm_parameters(self) -> list[nn.Parameter]:
        """The scale and shift of every normalisation layer in the image tower."""
        kinds = (nn.LayerNorm, nn.BatchNorm2d, nn.GroupNorm, nn.RMSNorm)
        layers = [layer for layer in self.clip.visual.modules() if isinstance(layer, kinds)]
        return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
