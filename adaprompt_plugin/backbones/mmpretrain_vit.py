"""A backbone whose image tower is not open_clip's, but mmpretrain's own VisionTransformer."""

import re
from functools import partial
from typing import Any

import open_clip
import torch
from torch import Tensor, nn

from ..registry import MODELS
from ..utils.errors import UserError, first_line
from .base import Backbone
from .loading.weights import Weights
from .open_clip import reads_class_token
from .split import Split, cut

RENAMED = {  # Parts of open_clip's names for the weights, and mmpretrain's.
    'conv1': 'patch_embed.projection',
    'class_embedding': 'cls_token',
    'positional_embedding': 'pos_embed',
    'transformer.resblocks': 'layers',
    'ln_pre': 'pre_norm',
    'ln_post': 'ln1',
    'ln_': 'ln',
    'in_proj_': 'qkv.',
    'out_proj': 'proj',
    'mlp.c_fc': 'ffn.layers.0.0',
    'mlp.c_proj': 'ffn.layers.1',
}


@MODELS.register_module()
class MMPretrainViT(Backbone):
    """Replaces an open_clip model's image tower by mmpretrain's ViT of the same shape.

    Args:
        name, pretrained: The open_clip model, which gives the text tower and the preprocessing.
        checkpoint: A file of mmpretrain's CLIP, or of a classifier whose backbone is such a ViT.
            By default the open_clip model's own weights are converted.
    """

    def __init__(
        self,
        name: str,
        pretrained: str | None = None,
        checkpoint: str | None = None,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__(chunk_size)
        self.weights = source = Weights.find(name, pretrained)
        clip, tokenizer = source.load()
        if not reads_class_token(getattr(clip, 'visual', None)):
            raise UserError(f'{name} has no ViT that is read at its class token. Use OpenCLIP.')
        preprocess_cfg = open_clip.get_model_preprocess_cfg(clip)
        weights, clip.visual = _converted(clip.visual), _tower_like(clip.visual)
        try:
            if checkpoint:  # A classifier has no projection, so open_clip's stays.
                weights = dict(proj=weights['proj']) | _read(checkpoint)
            clip.visual.load_state_dict(weights)
        except Exception as error:  # torch raises different errors for different damage.
            raise UserError(
                f"Cannot load {checkpoint or name} into mmpretrain's ViT ({first_line(error)}). "
                f'Give a checkpoint that holds only tensors, of a plain ViT shaped as {name}.'
            ) from error
        name, pretrained, shape = source.name, source.pretrained, clip.visual.arch_settings
        self.freeze(clip, tokenizer, preprocess_cfg, name, pretrained, source.random, shape)

    def encode(self, images: Tensor) -> Tensor:
        return self.clip.visual(images)[-1] @ self.clip.visual.proj

    def split(self, blocks: int) -> Split:
        vit = self.clip.visual
        front, tail = cut(vit.layers, blocks)
        tuned = [*tail.append(vit.ln1).parameters(), vit.proj]
        return Split(self, partial(self._front, front), partial(self._tail, tail), tuned)

    def _front(self, layers: nn.Module, images: Tensor) -> Tensor:
        vit = self.clip.visual
        tokens = [vit.cls_token.expand(len(images), -1, -1), vit.patch_embed(images)[0]]
        return layers(vit.pre_norm(torch.cat(tokens, dim=1) + vit.pos_embed))

    def _tail(self, layers: nn.Module, x: Tensor) -> Tensor:
        return layers(x)[:, 0] @ self.clip.visual.proj


def _tower_like(theirs: Any) -> nn.Module:
    blocks = theirs.transformer.resblocks
    cfg = dict(
        type='VisionTransformer',
        arch=dict(
            embed_dims=theirs.conv1.out_channels,
            num_layers=len(blocks),
            num_heads=blocks[0].attn.num_heads,
            feedforward_channels=blocks[0].mlp.c_fc.out_features,
        ),
        img_size=theirs.image_size,
        patch_size=theirs.patch_size,
        pre_norm=True,
        norm_cfg=dict(type='LN', eps=theirs.ln_post.eps),
        layer_cfgs=dict(act_cfg=dict(type=type(blocks[0].mlp.gelu))),
    )
    with torch.random.fork_rng(devices=[]):
        vit = MODELS.build(cfg)
    vit.proj = theirs.proj
    return vit


def _converted(theirs: nn.Module) -> dict[str, Tensor]:
    weights = {
        re.sub('|'.join(RENAMED), lambda part: RENAMED[part[0]], key): tensor
        for key, tensor in theirs.state_dict().items()
    }
    weights['cls_token'] = weights['cls_token'][None, None]
    weights['pos_embed'] = weights['pos_embed'][None]
    return weights


def _read(checkpoint: str) -> dict[str, Tensor]:
    saved = torch.load(checkpoint, map_location='cpu', weights_only=True)
    return {
        key.partition('.')[2]: tensor
        for key, tensor in saved.get('state_dict', saved).items()
        if key.startswith(('visual.', 'visual_proj.', 'backbone.'))
    }
