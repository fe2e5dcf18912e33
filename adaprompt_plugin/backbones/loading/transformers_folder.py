"""A folder that transformers' `save_pretrained` wrote, as the same model in open_clip."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import open_clip
import timm
from PIL.Image import Resampling
from torch import nn

from ...utils.errors import UserError

CONFIG = 'config.json'
PROCESSORS = ('processor_config.json', 'preprocessor_config.json')
WEIGHTS = (  # In the order in which transformers looks for them.
    *('model.safetensors', 'model.safetensors.index.json'),
    *('pytorch_model.bin', 'pytorch_model.bin.index.json'),
)
CLIP_VOCABULARY, CLIP_END, CLIP_PHOTO = 49408, 49407, 1125  # The size and two token ids.
LEGACY_END = 2  # With this end token, transformers reads a text at its highest token.

# A config leaves out the values that are transformers' defaults.
BASE = dict(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12)
CLIP = dict(BASE, hidden_act='quick_gelu', layer_norm_eps=1e-5)
SIGLIP = dict(BASE, hidden_act='gelu_pytorch_tanh', layer_norm_eps=1e-6)
DEFAULTS: dict[str, dict[str, dict[str, Any]]] = dict(
    clip=dict(
        vision=dict(CLIP, image_size=224, patch_size=32),
        text=dict(CLIP, hidden_size=512, intermediate_size=2048, num_attention_heads=8)
        | dict(vocab_size=CLIP_VOCABULARY, max_position_embeddings=77, eos_token_id=CLIP_END),
    ),
    siglip=dict(
        vision=dict(SIGLIP, image_size=224, patch_size=16),
        text=dict(SIGLIP, vocab_size=32000, max_position_embeddings=64),
    ),
)
TANH_GELUS = ('gelu_pytorch_tanh', 'gelu_new', 'gelu_fast')
INTERPOLATIONS = {Resampling.BILINEAR: 'bilinear', Resampling.BICUBIC: 'bicubic'}


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> 'SavedModel':
        """Read the folder's config, and make every check that needs no weights."""
        saved = cls(folder, _json(folder / CONFIG))
        kinds = saved.config.get('architectures') or []
        if saved.config.get('model_type') not in DEFAULTS or any('For' in kind for kind in kinds):
            kind = next(iter(kinds), saved.config.get('model_type') or 'model of unknown type')
            raise UserError(
                f'{folder} holds a {kind}. Save a whole CLIPModel or SiglipModel, with both towers.'
            )
        activations = {saved.tower(side)['hidden_act'] for side in ('vision', 'text')}
        quick = activations == {'quick_gelu'} and not saved.siglip
        if not quick and not activations <= {'gelu', *TANH_GELUS}:
            raise saved._refusal(f'the activation {" with ".join(sorted(activations))}')
        saved.preprocessing()
        return saved

    @property
    def siglip(self) -> bool:
        return self.config['model_type'] == 'siglip'

    @property
    def quick_gelu(self) -> bool:
        return self.tower('vision')['hidden_act'] == 'quick_gelu'

    def tower(self, side: str) -> dict[str, Any]:
        stated = self.config.get(f'{side}_config_dict') or self.config.get(f'{side}_config') or {}
        return DEFAULTS[self.config['model_type']][side] | stated

    def weights(self) -> Path:
        if not (file := weights_in(self.folder)):
            raise UserError(f'{self.folder} has no {WEIGHTS[0]}. Save the whole model there.')
        return file

    def preprocessing(self) -> dict[str, Any]:
        """The saved processor's preprocessing, or else the default for this type of model."""
        nested, alone = (_json(self.folder / name) for name in PROCESSORS)
        theirs = nested.get('image_processor') or alone
        side = self.tower('vision')['image_size']
        size = theirs.get('size', side)
        squashes = self.siglip if isinstance(size, int) else 'height' in size
        crops = theirs.get('do_center_crop', not self.siglip)
        sides = _sides(size) | (_sides(theirs.get('crop_size', side)) if crops else set())
        if sides != {side} or not theirs.get('do_resize', True) or not (squashes or crops):
            raise self._refusal(
                f'a processor that does not resize images straight to {side} pixels'
            )
        if not (interpolation := INTERPOLATIONS.get(theirs.get('resample', Resampling.BICUBIC))):
            raise self._refusal('a processor whose resampling is neither bilinear nor bicubic')
        usual = open_clip.transform.PreprocessCfg()
        mean, std = ([0.5] * 3, [0.5] * 3) if self.siglip else (usual.mean, usual.std)
        mean, std = theirs.get('image_mean', mean), theirs.get('image_std', std)
        if not theirs.get('do_normalize', True):
            mean, std = 0, 1
        # We divide by 255, so any other factor goes into the mean and the deviation.
        scale = (
            255 * theirs.get('rescale_factor', 1 / 255) if theirs.get('do_rescale', True) else 255
        )
        return dict(
            asdict(usual),
            size=(side, side),
            mean=_for_each_channel(mean, scale),
            std=_for_each_channel(std, scale),
            interpolation=interpolation,
            resize_mode='squash' if squashes else 'shortest',
        )

    def tokenizer(self) -> Any:
        """For CLIP's vocabulary we use open_clip's tokenizer, so transformers is not needed."""
        length = self.tower('text')['max_position_embeddings']
        if self._has_clips_vocabulary():
            return open_clip.get_tokenizer('ViT-B-32', context_length=length)
        if not (self.folder / 'tokenizer_config.json').is_file():
            raise UserError(
                f'{self.folder} has no tokenizer. '
                "Save the model's processor there too: processor.save_pretrained(FOLDER)"
            )
        clean = 'lower' if self.siglip else 'whitespace'
        return open_clip.tokenizer.HFTokenizer(
            str(self.folder), length, clean=clean, trust_remote_code=False
        )

    def model(self) -> nn.Module:
        """Build the open_clip model, without loading its weights."""
        vision, text = self.tower('vision'), self.tower('text')
        vision_cfg = dict(
            _shape(vision),
            head_width=vision['hidden_size'] // vision['num_attention_heads'],
            image_size=vision['image_size'],
            patch_size=vision['patch_size'],
        )
        text_cfg = dict(
            _shape(text),
            heads=text['num_attention_heads'],
            vocab_size=text['vocab_size'],
            context_length=text['max_position_embeddings'],
        )
        if self.siglip:
            text_cfg.update(no_causal_mask=True, pool_type='last', proj_bias=True)
            dim = text.get('projection_size') or text['hidden_size']
            # Only recent releases of open_clip can give a tower of timm any shape, so we build it.
            stand_in = dict(vision_cfg, layers=1)
            model = open_clip.CustomTextCLIP(dim, stand_in, text_cfg, init_logit_bias=0.0)
            model.visual = _siglip_tower(vision)
        else:
            if text['eos_token_id'] not in (LEGACY_END, text['vocab_size'] - 1):
                text_cfg.update(pool_type='eos', eos_id=text['eos_token_id'])
            dim = self.config.get('projection_dim', 512)
            model = open_clip.CLIP(dim, vision_cfg, text_cfg, quick_gelu=self.quick_gelu)
        open_clip.set_model_preprocess_cfg(model, self.preprocessing())
        return model

    def _has_clips_vocabulary(self) -> bool:
        if self.siglip or self.tower('text')['vocab_size'] != CLIP_VOCABULARY:
            return False
        words = _json(self.folder / 'tokenizer.json').get('model', {}).get('vocab')
        words = words or _json(self.folder / 'vocab.json')
        return not words or (isinstance(words, dict) and words.get('photo</w>') == CLIP_PHOTO)

    def _refusal(self, what: str) -> UserError:
        return UserError(f'{self.folder} has {what}, which open_clip lacks. Choose another model.')


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f'{path} cannot be read as JSON. Save the model again.') from error


def _sides(size: int | dict[str, int | None]) -> set[int]:
    return {size} if isinstance(size, int) else set(filter(None, size.values()))


def _for_each_channel(values: Any, scale: float) -> tuple[float, ...]:
    values = values if isinstance(values, list | tuple) else [values] * 3
    return tuple(value / round(scale, 9) for value in values)


def _shape(tower: dict[str, Any]) -> dict[str, Any]:
    return dict(
        width=tower['hidden_size'],
        layers=tower['num_hidden_layers'],
        # The hidden width is this ratio times the width, rounded down.
        mlp_ratio=(tower['intermediate_size'] + 0.5) / tower['hidden_size'],
        norm_kwargs=dict(eps=tower['layer_norm_eps']),
        act_kwargs=dict(approximate='tanh') if tower['hidden_act'] in TANH_GELUS else None,
    )


def _siglip_tower(vision: dict[str, Any]) -> nn.Module:
    shape = _shape(vision)
    trunk = timm.create_model(
        'vit_base_patch16_siglip_224',
        num_classes=0,
        img_size=vision['image_size'],
        patch_size=vision['patch_size'],
        embed_dim=shape['width'],
        depth=shape['layers'],
        num_heads=vision['num_attention_heads'],
        mlp_ratio=shape['mlp_ratio'],
    )
    for layer in list(trunk.modules()):
        if isinstance(layer, nn.LayerNorm):
            layer.eps = vision['layer_norm_eps']
        elif isinstance(layer, timm.layers.Mlp):
            layer.act = nn.GELU(**shape['act_kwargs'] or {})
    tower = nn.Sequential()
    tower.add_module('trunk', trunk)
    return tower
