"""The default model of `predict`, with its real weights, fetched by name."""

import numpy as np
import open_clip
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

from adaprompt_plugin import AdaPromptInferencer
from adaprompt_plugin.backbones.fast.int8 import cpu_has_int8

pytestmark = pytest.mark.slow
NAME = 'ViT-B-16-SigLIP2'


def test_it_loads_by_name_and_labels_photos_as_open_clip_does_also_under_fast():
    options = dict(classes=['Pagoda', 'Flower', 'Dog'], backbone=NAME, device='cpu')
    inferencer = AdaPromptInferencer('zeroshot', **options)
    backbone, photos = inferencer.model.backbone, load_sample_images().images
    photos = list(map(Image.fromarray, photos))

    # It was trained on lower case without punctuation, with an end token, padded with zeros to 64.
    pieces = Tokenizer.from_file(hf_hub_download(f'timm/{NAME}', 'tokenizer.json'))
    rows = [pieces.encode(f'a photo of a {name.lower()}').ids for name in options['classes']]
    tokens = torch.tensor([row + [0] * (64 - len(row)) for row in rows])
    assert torch.equal(backbone.text.tokenize(['A photo of a Pagoda.']), tokens[:1])
    text = backbone.clip.encode_text(tokens, normalize=True)
    torch.testing.assert_close(inferencer.model.prompts.untouched[0], text, atol=1e-5, rtol=0)

    half = (0.5, 0.5, 0.5)
    preprocess = open_clip.image_transform(224, False, half, half, resize_mode='squash')
    plain = backbone.clip.encode_image(torch.stack(list(map(preprocess, photos))), normalize=True)
    results = inferencer(photos)
    assert [result['pred_class'] for result in results] == ['Pagoda', 'Flower']
    scores = (backbone.logit_scale * plain @ text.T).log_softmax(dim=-1).numpy()
    np.testing.assert_allclose(np.log([r['pred_scores'] for r in results]), scores, atol=1e-3)

    if cpu_has_int8():
        backbone.set_fast(True, may_merge_tokens=True)
        pixels = torch.from_numpy(np.stack(list(map(backbone.fit, photos)))).permute(0, 3, 1, 2)
        assert (backbone.features(pixels) * plain).sum(dim=-1).min() > 0.97
        assert backbone.speed_settings['fast'].endswith('tokens merged')
        inferencer.model.set_classes(options['classes'][::-1])
        assert (inferencer.model.prompts.untouched[0] * text.flip(0)).sum(dim=-1).min() > 0.998
