"""What every backbone does, whichever library its towers come from."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

import open_clip
import torch
from mmengine.utils import to_2tuple
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Compose

from ..utils.devices import cpu_has_bfloat16, exact_float32, keep_freed_memory
from ..utils.errors import UserError, memory_bounded_by, require_count, require_finite
from ..utils.files import digest
from ..utils.log import warn
from .blocks import Encoder, has_hooks, norm_parameters, unit_features
from .description import (
    OURS,
    Indescribable,
    describe,
    package_of,
    require_stock_code,
    weights_fingerprint,
)
from .fast.towers import CHECKED_IMAGES, REVISION, FastTower, first_accurate, half_precision
from .onednn import quick_linears
from .split import Split
from .text.tower import TextTower
from .threads import side_by_side

CPU_CHUNK_PIXELS = 8 * 224 * 224  # A larger chunk does not fit the CPU cache, and runs slower.


class Backbone(nn.Module):
    """A frozen image tower and text tower, with their preprocessing.

    A subclass loads its model in `__init__` and hands it to `freeze`. It may also write `encode`
    and `split`.

    Args:
        chunk_size: How many images go through the image tower at once. The default is the whole
            batch on a GPU, and a few images on a CPU.
    """

    fast_sample_size = CHECKED_IMAGES  # How many images are used to choose the `--fast` tower.
    out_indices = (0,)  # mmpretrain's vis_tsne.py reads this.

    def __init__(self, chunk_size: int | None = None) -> None:
        super().__init__()
        if chunk_size is not None:
            require_count('chunk_size', chunk_size)
        keep_freed_memory()
        self.chunk_size = chunk_size
        self.amp_dtype: torch.dtype | None = None
        self.fast = self.awaits_fast_tower = self.may_merge_tokens = False
        self.fast_tower: FastTower | None = None
        self.gpu_decode = False  # Whether the loader decodes JPEGs on the GPU.

    # What a subclass calls, and what it may write.

    def freeze(
        self,
        clip: Any,
        tokenizer: Any,
        preprocess_cfg: Mapping[str, Any],
        name: str,
        pretrained: str | None = None,
        random_weights: bool = False,
        architecture: Any = None,
    ) -> None:
        """Take `clip` as the model: a module with `visual`, `encode_text` and `logit_scale`.

        Args:
            preprocess_cfg: `size`, `mean`, `std`, and any other field of open_clip's PreprocessCfg.
            name, pretrained: What results and saved state call the model.
            architecture: Plain values for whatever else the features depend on, besides the
                weights. The default is the printed form of the image tower.
        """
        self.clip = clip.requires_grad_(False).eval()
        self.text = TextTower(clip, tokenizer)
        self.dim: int = clip.encode_text(self.text.tokenize(['']).to(self.device)).shape[-1]
        self.identity = dict(name=name, pretrained=pretrained, **weights_fingerprint(clip))
        self._architecture = architecture or str(clip.visual)
        self.random_weights = random_weights
        if random_weights:
            warn(f'{name} HAS RANDOM WEIGHTS: its predictions mean nothing. Set --pretrained.')

        self.preprocess_cfg = dict(preprocess_cfg)
        for key in ('mean', 'std'):
            values = torch.tensor(self.preprocess_cfg[key], device=self.device).view(-1, 1, 1)
            self.register_buffer(key, values, persistent=False)
        self._as_loaded = self._as_accelerated = self._description()

    def encode(self, images: Tensor) -> Tensor:
        """Features (batch, dim) of normalised images (batch, 3, height, width)."""
        return self.clip.visual(images)

    def split(self, blocks: int) -> Split:
        """The image tower, cut before its last `blocks` blocks."""
        raise UserError(
            f'The image tower of {self.identity["name"]} ({type(self.clip.visual).__name__}) '
            'cannot be split. Choose a backbone such as ViT-B-16 or RN50.'
        )

    def costs_by_side(self) -> dict[int, float]:
        """The image widths that `encode` accepts, native first, each with its relative cost."""
        return {to_2tuple(self.preprocess_cfg['size'])[1]: 1.0}

    def fast_towers(self) -> Iterator[FastTower]:
        """The faster replacements for `encode` on this device, fastest first."""
        return half_precision(self.encode, self.device, self._half_type())

    # What the rest of the plugin calls.

    def forward(self, pixels: Tensor) -> Tensor:
        """Raw float32 features (..., dim) of `pixels` (..., 3, height, width)."""
        images = pixels.flatten(0, -4)
        usual = images.shape[-2:] == tuple(to_2tuple(self.preprocess_cfg['size']))
        if self.awaits_fast_tower and usual and len(images):
            self._choose_fast_tower(images[:CHECKED_IMAGES])
        exact = not (self.fast_tower and usual) or pixels.requires_grad or self._obstacle_to_fast()
        encode: Any = self._encode_exactly if exact else self.fast_tower
        features = self._in_chunks(
            lambda part: encode(self.normalize(part)), images, pixels.shape[-2:]
        )
        return features.unflatten(0, pixels.shape[:-3])

    def features(self, pixels: Tensor) -> Tensor:
        """The features of `forward`, normalised to unit length."""
        return unit_features(self(pixels))

    def norm_parameters(self) -> list[nn.Parameter]:
        """The scale and shift of every normalisation layer in the image tower."""
        return norm_parameters(self.clip.visual.modules())

    @property
    def watched(self) -> bool:
        """Whether the backbone itself, or any module of its image tower, has a hook."""
        return has_hooks([self, *self.clip.visual.modules()])

    def train(self, mode: bool = True) -> Self:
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
        if self.fast_tower:
            return self.fast_tower.precision
        return str(self.amp_dtype or torch.float32).removeprefix('torch.')

    def set_amp(self, enabled: bool) -> None:
        """Turn mixed precision on or off, for the device that the model is on."""
        if not enabled:
            self.amp_dtype = None
        else:
            self.amp_dtype = self._half_type()
            if not self.amp_dtype:
                warn('This processor has no bfloat16 arithmetic, so --amp runs in float32.')
        self.text.bfloat16 = self.amp_dtype is torch.bfloat16

    def set_fast(self, enabled: bool, may_merge_tokens: bool = False) -> None:
        """Allow the approximations of `--fast`. The next images decide on the tower."""
        self.fast = self.awaits_fast_tower = self.text.fast = enabled
        self.fast_tower, self.may_merge_tokens = None, may_merge_tokens

    @property
    def speed_settings(self) -> dict[str, str]:
        """The record's entry for `--fast`. It is empty if `--fast` is off."""
        tower = self.fast_tower.name if self.fast_tower else 'the plain tower'
        return dict(fast=tower) if self.fast else {}

    @cached_property
    def fit(self) -> Callable[[Image.Image], Image.Image]:
        """open_clip's own resizing and cropping. `normalize` does the rest, on the device."""
        return _geometry(self.preprocess_cfg)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Normalise uint8 RGB for the image tower. Floats are assumed to be normalised."""
        pixels = pixels.to(self.device, non_blocking=True)
        if pixels.is_floating_point():
            return pixels.float()
        return pixels.float().div(255).sub_(self.mean).div_(self.std)  # type: ignore[arg-type]

    def feature_key(self) -> str:
        """A cache key for everything that a feature depends on, apart from the image.

        If there is an `obstacle_to_caching`, the key is different on every call.
        """
        if self.obstacle_to_caching() or not (now := self._description()):
            return uuid.uuid4().hex
        libraries = [open_clip.__version__, Image.__version__]
        numerics = [self.precision, self.device.type, *self.speed_settings.values()]
        numerics += [f'revision {REVISION}'] if self.fast_tower else []
        weights = [self.identity['sha256'], self.identity['activation']]
        facts = [weights, self._architecture, self.preprocess_cfg, numerics, libraries]
        # A fast tower keeps its own copy of the weights, from the time when it was chosen.
        copied = self._as_accelerated if self.fast_tower else now
        if package_of(type(self)) != OURS or not self._as_loaded == now == copied:
            facts.append([type(self).__qualname__, now, copied])
        return digest(facts)

    def obstacle_to_caching(self) -> str | None:
        """Why this backbone's features cannot be cached, or None if they can."""
        try:
            require_stock_code(self, but='fit')
            require_stock_code(self.clip)
            describe(self.clip.visual, tensors=False)
        except Indescribable as reason:
            return str(reason)
        # `fit` is a cached property, so a user's replacement looks like our own cached value.
        stock = type(self).fit is Backbone.fit and type(self.fit) is Compose
        if not stock or _printed(self.fit) != _printed(_geometry(self.preprocess_cfg)):
            return f'{type(self).__name__} has its own fit'
        return None

    def _description(self) -> list[Any] | None:
        try:
            statistics = [self.get_buffer(key).tolist() for key in ('mean', 'std')]
            return [describe(self.clip.visual), statistics]
        except Indescribable:
            return None

    def _half_type(self) -> torch.dtype | None:
        if self.device.type == 'cuda':
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if native else torch.float16
        return torch.bfloat16 if self.device.type == 'cpu' and cpu_has_bfloat16() else None

    def _is_thread_safe(self) -> bool:
        return False

    def _obstacle_to_fast(self) -> str | None:
        if any(parameter.requires_grad for parameter in self.clip.visual.parameters()):
            return 'the method tunes it'
        return 'a hook watches it' if has_hooks(self.clip.visual.modules()) else None

    @torch.no_grad()
    def _choose_fast_tower(self, pixels: Tensor) -> None:
        require_finite(images := self.normalize(pixels))
        self.awaits_fast_tower = False
        if obstacle := self._obstacle_to_fast():
            warn(f'--fast keeps the image tower in {self.precision}, since {obstacle}.')
        else:
            self.fast_tower = first_accurate(self.fast_towers(), self.encode, images)
            self._as_accelerated = self._description()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = self.fast and self.device
        super()._apply(fn, recurse)
        if device and self.device != device:
            self.set_fast(self.fast, self.may_merge_tokens)
        return self

    def _encode_exactly(self, images: Tensor) -> Tensor:
        with quick_linears() if images.is_cpu else nullcontext():
            return self.encode(images)

    def _in_chunks(self, encode: Encoder, inputs: Tensor, size: Sequence[int]) -> Tensor:
        """Run `encode` at the backbone's precision, on a few images of `size` at a time."""
        chunk = self.chunk_size or max(1, len(inputs))
        if by_cache := self.chunk_size is None and self.device.type == 'cpu':
            chunk = max(1, CPU_CHUNK_PIXELS // (size[0] * size[1]))
        tensors = (inputs, *self.clip.visual.parameters()) if torch.is_grad_enabled() else ()
        gradients = any(tensor.requires_grad for tensor in tensors)
        # Gradients in float16 would need loss scaling.
        underflows = self.amp_dtype is torch.float16 and gradients
        amp = self.amp_dtype is not None and not underflows
        # With gradients, every chunk's activations are held, so smaller chunks would not help.
        option = f'model.backbone.chunk_size (now {chunk}) with --cfg-options'
        setting = '--batch-size' if gradients else option

        def at_precision(part: Tensor) -> Tensor:
            with torch.autocast(self.device.type, self.amp_dtype, amp, cache_enabled=False):
                return encode(part)

        each: Any = side_by_side if by_cache and not gradients and self._is_thread_safe() else map
        with memory_bounded_by(setting), exact_float32(self.device):
            parts = list(each(at_precision, inputs.split(chunk)))
        return torch.cat(parts).float()


def _geometry(preprocess_cfg: Mapping[str, Any]) -> Compose:
    cfg = open_clip.transform.PreprocessCfg(**preprocess_cfg)
    *steps, _to_tensor, _normalize = open_clip.transform.image_transform_v2(cfg, False).transforms
    return Compose(steps)


def _printed(value: object) -> str:
    return re.sub(r' at 0x\w+', '', repr(value))
