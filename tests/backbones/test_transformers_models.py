"""A model that transformers saved gives the features that transformers gives."""

import json
import shutil

import numpy as np
import pytest
import torch
from open_clip.factory import _MODEL_CONFIGS
from photos import CLASSES, write_photos
from piece_tokenizer import write_piece_tokenizer
from PIL import Image
from small import DIM, TEXT, VISION

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.backbones.loading.weights import Weights

transformers = pytest.importorskip('transformers')

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 8, 3), dtype='u1')).resize(
    (64, 32)
)
TOWER = dict(hidden_size=32, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
CROP = dict(size=dict(shortest_edge=32), crop_size=32)
SQUASH = dict(size=dict(height=32, width=32))
TEXTS = ['an image of a cat.', 'sea']


@pytest.fixture(autouse=True)
def _small_architectures(monkeypatch, offline_hub):
    small = dict(embed_dim=DIM, vision_cfg=VISION, text_cfg=TEXT)
    monkeypatch.setitem(_MODEL_CONFIGS, 'ViT-B-16', small)
    monkeypatch.setitem(_MODEL_CONFIGS, 'ViT-B-16-quickgelu', dict(small, quick_gelu=True))


def save(folder, kind='CLIP', tower={}, text={}, processing=CROP, **saving):
    config = getattr(transformers, f'{kind}Config')(
        text_config=TOWER | tower | text,
        vision_config=TOWER | tower | dict(image_size=32, patch_size=8),
        projection_dim=DIM,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, f'{kind}Model')(config).eval()
        for parameter in model.parameters():  # Biases start at zero, which would hide a mix-up.
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder, **saving)
    processor = getattr(transformers, f'{kind}ImageProcessor')(**processing)
    processor.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def assert_agree(backbone, model, processor, tokens=None):
    ours = backbone.text.tokenize(TEXTS)
    theirs = model(ours if tokens is None else tokens, **processor(IMAGE, return_tensors='pt'))
    pixels = torch.from_numpy(np.array(backbone.fit(IMAGE))).permute(2, 0, 1)[None]
    # Their resizing may round a pixel the other way.
    prepared = processor(IMAGE, return_tensors='pt')['pixel_values']
    step = 1.01 / 255 / backbone.std.min().item()
    torch.testing.assert_close(backbone.normalize(pixels), prepared, atol=step, rtol=0)
    torch.testing.assert_close(backbone.features(prepared), theirs.image_embeds)
    torch.testing.assert_close(backbone.clip.encode_text(ours, True), theirs.text_embeds)
    assert backbone.logit_scale == model.logit_scale.exp()


@pytest.mark.parametrize('saving', [{}, dict(max_shard_size='50KB')])
def test_every_way_to_name_the_model_gives_its_features(tmp_path, saving, warned):
    model, processor = save(folder := tmp_path / 'model', **saving)
    files = sorted(folder.glob('model*'))
    assert (len(files) > 2) == bool(saving)
    ways = [(folder, 'openai'), (f'local-dir:{folder}', None), ('RN50', folder)]
    for name, pretrained in [*ways, ('ViT-B-16', files[0]), ('ViT-B-32', files[-1])]:
        assert_agree(OpenCLIP(str(name), pretrained and str(pretrained)), model, processor)
    assert not warned


@pytest.mark.parametrize(
    'options',
    [
        dict(tower=dict(hidden_act='gelu', layer_norm_eps=1e-2, intermediate_size=51)),
        dict(tower=dict(hidden_act='gelu_pytorch_tanh', num_attention_heads=4)),
        dict(text=dict(eos_token_id=2, max_position_embeddings=248)),
        dict(processing=dict(CROP, image_mean=[0.1, 0.5, 0.9], image_std=[0.3] * 3, resample=2)),
        dict(processing=dict(SQUASH, do_center_crop=False, do_normalize=False)),
        dict(processing=dict(CROP, rescale_factor=1 / 127.5)),
    ],
)
def test_the_config_and_the_processor_are_followed(tmp_path, options):
    saved = save(tmp_path, **options)
    assert_agree(OpenCLIP(str(tmp_path)), *saved)


@pytest.mark.parametrize('kind', ['CLIP', 'Siglip'])
def test_a_model_with_a_tokenizer_of_its_own(tmp_path, kind):
    text = dict(vocab_size=99, bos_token_id=None, pad_token_id=0, eos_token_id=1)
    saved = save(tmp_path, kind, text=text, processing=CROP if kind == 'CLIP' else SQUASH)
    with pytest.raises(UserError, match='has no tokenizer'):
        OpenCLIP(str(tmp_path))
    write_piece_tokenizer(tmp_path)
    length = saved[0].config.text_config.max_position_embeddings
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer(TEXTS, padding='max_length', max_length=length, return_tensors='pt')
    assert_agree(backbone := OpenCLIP(str(tmp_path)), *saved, tokens['input_ids'])
    assert backbone.obstacle_to_caching() is None


def test_older_and_newer_layouts_of_the_folder(tmp_path):
    model, processor = save(tmp_path, processing=dict(CROP, image_mean=[0.2] * 3))
    (tmp_path / 'model.safetensors').unlink()
    ids = {'text_model.embeddings.position_ids': torch.arange(77)[None]}
    torch.save(model.state_dict() | ids, tmp_path / 'pytorch_model.bin')
    (tmp_path / 'training_args.bin').write_bytes(b'never read')
    alone = tmp_path / 'preprocessor_config.json'
    nested = dict(image_processor=json.loads(alone.read_text()) | dict(size=32, crop_size=32))
    alone.rename(tmp_path / 'processor_config.json').write_text(json.dumps(nested))
    assert_agree(OpenCLIP(str(tmp_path)), model, processor)


def test_a_file_under_another_name_or_in_another_place(tmp_path):
    saved = save(folder := tmp_path / 'model')
    alone = shutil.copy(folder / 'model.safetensors', tmp_path)
    assert_agree(OpenCLIP('ViT-B-16-quickgelu', alone), *saved)
    renamed = (folder / 'model.safetensors').rename(folder / 'best.safetensors')
    assert_agree(OpenCLIP('ViT-B-16', str(renamed)), *saved)


@pytest.mark.parametrize(
    ('file', 'changes', 'advice'),
    [
        ('config.json', dict(model_type='siglip2'), 'Save a whole CLIPModel'),
        ('config.json', dict(architectures=['CLIPForImageClassification']), 'both towers'),
        ('config.json', dict(text_config=dict(hidden_act='relu')), 'quick_gelu with relu'),
        ('preprocessor_config.json', dict(size=40), 'straight to 32 pixels'),
        ('preprocessor_config.json', dict(resample=0), 'resampling'),
        ('model.safetensors.index.json', dict(weight_map=dict(a='gone.bin')), 'lacks gone.bin'),
    ],
)
def test_what_cannot_be_reproduced_is_refused_before_loading(tmp_path, file, changes, advice):
    save(tmp_path, max_shard_size='1MB')
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | changes))
    with pytest.raises(UserError, match=advice):
        Weights.find(str(tmp_path), None)


def test_the_command_adapts_such_a_model_and_finds_it_again(adaprompt, tmp_path):
    save(tmp_path / 'model')
    write_photos('photos', 6)
    flags = ['--pretrained', 'model/model.safetensors', '--save-state', 'state.pth']
    predict = ['predict', 'photos', '--out', 'out.csv']
    assert adaprompt(*predict, '--classes', *CLASSES, *flags).status == 0
    assert adaprompt(*predict, '--load-state', 'state.pth').status == 0
