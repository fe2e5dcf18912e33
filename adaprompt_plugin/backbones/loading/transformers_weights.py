"""The weights of transformers' CLIPModel and SiglipModel, under open_clip's names."""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

# These map parts of transformers' names to open_clip's. The first match wins.
BLOCK = {
    'encoder.layers': 'transformer.resblocks',
    'layer_norm1': 'ln_1',
    'layer_norm2': 'ln_2',
    'self_attn.qkv.': 'attn.in_proj_',
    'self_attn': 'attn',
    'fc1': 'c_fc',
    'fc2': 'c_proj',
}
TEXT = {
    'embeddings.token_embedding': 'token_embedding',
    'embeddings.position_embedding.weight': 'positional_embedding',
    'final_layer_norm': 'ln_final',
    'head': 'text_projection',
    **BLOCK,
}
CLIP_VISION = {
    'embeddings.class_embedding': 'class_embedding',
    'embeddings.patch_embedding': 'conv1',
    'embeddings.position_embedding.weight': 'positional_embedding',
    'pre_layrnorm': 'ln_pre',
    'post_layernorm': 'ln_post',
    **BLOCK,
}
SIGLIP_VISION = {  # This tower is timm's.
    'embeddings.patch_embedding': 'patch_embed.proj',
    'embeddings.position_embedding.weight': 'pos_embed',
    'encoder.layers': 'blocks',
    'layer_norm': 'norm',
    'self_attn.out_proj': 'attn.proj',
    'self_attn': 'attn',
    'post_layernorm': 'norm',
    'head.probe': 'attn_pool.latent',
    'head.attention.out_proj': 'attn_pool.proj',
    'head.attention.in_proj_': 'attn_pool.qkv.',
    'head.layernorm': 'attn_pool.norm',
    'head': 'attn_pool',
}
PROJECTIONS = {
    'visual_projection.weight': 'visual.proj',
    'text_projection.weight': 'text_projection',
}


def are_transformers_names(names: Collection[str]) -> bool:
    return any(name.startswith(('text_model.', 'vision_model.')) for name in names)


def converted(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    siglip = 'vision_model.head.probe' in theirs
    towers = dict(text_model=('', TEXT), vision_model=('visual.', CLIP_VISION))
    if siglip:
        towers = dict(text_model=('text.', TEXT), vision_model=('visual.trunk.', SIGLIP_VISION))
    ours = {}
    for name, tensor in _with_joined_attention(theirs).items():
        tower, _, rest = name.partition('.')
        if name in PROJECTIONS:
            ours[PROJECTIONS[name]] = tensor.T.contiguous()
        elif tower not in towers:
            ours[name] = tensor.reshape(()) if name.startswith('logit_') else tensor
        elif not name.endswith('position_ids'):
            prefix, parts = towers[tower]
            ours[prefix + _renamed(rest, parts)] = tensor
    if siglip:
        ours['visual.trunk.pos_embed'] = ours['visual.trunk.pos_embed'][None]
        for kind in ('weight', 'bias'):
            pool = 'visual.trunk.attn_pool'
            query, *others = ours.pop(f'{pool}.qkv.{kind}').chunk(3)
            ours[f'{pool}.q.{kind}'], ours[f'{pool}.kv.{kind}'] = query, torch.cat(others)
    return ours


def _renamed(name: str, parts: Mapping[str, str]) -> str:
    return re.sub('|'.join(map(re.escape, parts)), lambda part: parts[part[0]], name)


def _with_joined_attention(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    joined = dict(weights)
    for name in weights:
        if '.q_proj.' in name:
            parts = [joined.pop(name.replace('.q_proj.', f'.{part}_proj.')) for part in 'qkv']
            joined[name.replace('.q_proj.', '.qkv.')] = torch.cat(parts)
    return joined
