"""Training the demo's toy open_clip model."""

import math
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from ..methods.adaprompt import TEMPLATES
from ..utils.files import write_json
from ..utils.log import info
from .digits import CLASSES, SIDE, split_digits

CONTEXT = 16
ARCHITECTURE = dict(
    embed_dim=64,
    vision_cfg=dict(image_size=SIDE, patch_size=4, width=64, head_width=16, layers=2),
    text_cfg=dict(context_length=CONTEXT, vocab_size=49408, width=64, heads=4, layers=2),
)
CAPTIONS = ['a photo of a {}.', *TEMPLATES]
STEPS, BATCH, LOGIT_SCALE = 400, 64, 20.0
PEAK_RATE = 5e-4  # At much higher rates, rounding gives each processor a different model.


def train_toy_clip(folder: Path) -> None:
    info('Training the toy model. It takes a few seconds, once.')
    (images, labels), _ = split_digits()
    images = (2 * images - 1).expand(-1, 3, -1, -1)
    tokenizer = open_clip.SimpleTokenizer(context_length=CONTEXT)
    captions = [tokenizer([caption.format(name) for name in CLASSES]) for caption in CAPTIONS]

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = open_clip.CLIP(**ARCHITECTURE, init_logit_scale=math.log(LOGIT_SCALE))
        model.token_embedding.requires_grad_(False)  # This is large and matters little.
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=STEPS)
        for step in range(STEPS):
            batch = torch.randint(len(images), (BATCH,))
            image_features = model.encode_image(images[batch], normalize=True)
            text_features = model.encode_text(captions[step % len(captions)], normalize=True)
            loss = F.cross_entropy(LOGIT_SCALE * image_features @ text_features.T, labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    save_file(model.state_dict(), folder / 'open_clip_model.safetensors')
    config = dict(model_cfg=ARCHITECTURE, preprocess_cfg=dict(mean=[0.5] * 3, std=[0.5] * 3))
    write_json(folder / 'open_clip_config.json', config)
