"""The same weights give the same features however they arrive, or one line with a way on."""

import argparse
import json
import os
import shutil

import numpy as np
import open_clip
import pytest
import torch
from huggingface_hub import hf_hub_download
from piece_tokenizer import write_piece_tokenizer
from PIL import Image
from safetensors.torch import load_file, save_file
from small import DIM, TEXT, VISION, write_clip

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.backbones.loading import checkpoints
from adaprompt_plugin.config.loading import choose_backbone, load_config

WEIGHTS, CONFIG = 'open_clip_model.safetensors', 'open_clip_config.json'
SMALL = dict(embed_dim=DIM, vision_cfg=VISION, text_cfg=TEXT)
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 70, 3), dtype='u1'))
PREPROCESS_KEYS = ('mean', 'std', 'interpolation', 'resize_mode')


@pytest.fixture(autouse=True)
def _small_architectures(monkeypatch, offline_hub):
    """These names stand for the small architecture. Their tags stay as they are."""
    configs = open_clip.factory._MODEL_CONFIGS
    for name in ('ViT-B-16', 'ViT-L-14', 'ViT-B-16-SigLIP', 'ViTamin-S'):
        monkeypatch.setitem(configs, name, dict(SMALL))
    for name in ('ViT-B-16-quickgelu', 'ViT-L-14-quickgelu'):
        monkeypatch.setitem(configs, name, dict(SMALL, quick_gelu=True))


@pytest.fixture
def weights(tiny_clip):
    return load_file(f'{tiny_clip.removeprefix("local-dir:")}/{WEIGHTS}')


@pytest.fixture
def publish(offline_hub, weights):
    """Puts a tag's repository into Hugging Face's cache, and returns its name."""

    def publish(name, tag, tokenizer=True):
        cfg = open_clip.get_pretrained_cfg(name, tag)
        repository = cfg['hf_hub'].rstrip('/')
        root = offline_hub / f'models--{repository.replace("/", "--")}'
        snapshot = root / 'snapshots' / ('a' * 40)
        for folder in (snapshot, root / 'blobs', root / 'refs'):
            folder.mkdir(parents=True)
        (root / 'refs/main').write_text(snapshot.name)
        save_file(weights, root / 'blobs/0123')
        (snapshot / WEIGHTS).symlink_to('../../blobs/0123')
        model_cfg = dict(SMALL, quick_gelu=bool(cfg.get('quick_gelu')))
        if 'SigLIP' in name:
            model_cfg['text_cfg'] = dict(TEXT, hf_tokenizer_name=repository)
            open_clip.factory._MODEL_CONFIGS[name] = model_cfg
            if tokenizer:
                write_piece_tokenizer(snapshot)
        preprocess_cfg = {key: cfg[key] for key in PREPROCESS_KEYS}
        config = dict(model_cfg=model_cfg, preprocess_cfg=preprocess_cfg)
        (snapshot / CONFIG).write_text(json.dumps(config))
        return repository

    return publish


def features(*arguments):
    backbone = OpenCLIP(*(os.fspath(argument) for argument in arguments))
    pixels = torch.from_numpy(np.array(backbone.fit(IMAGE))).permute(2, 0, 1)[None]
    text = backbone.clip.encode_text(backbone.text.tokenizer(['a cat']))
    return torch.cat([backbone(pixels), text])


@pytest.mark.parametrize(
    ('name', 'tag'),
    [
        ('ViT-B-16', 'openai'),
        ('ViT-B-16-quickgelu', 'laion2b_s34b_b88k'),
        ('ViT-L-14', 'laion2b_s32b_b82k'),
        ('ViT-B-16-SigLIP', 'webli'),
    ],
)
def test_a_tag_a_hub_name_a_folder_and_a_cached_link_agree(publish, tmp_path, warned, name, tag):
    repository = publish(name.removesuffix('-quickgelu'), tag)
    clip, _, preprocess = open_clip.create_model_and_transforms(f'hf-hub:{repository}')
    expected = features(name, tag)
    torch.testing.assert_close(expected[:1], clip.eval().encode_image(preprocess(IMAGE)[None]))
    link = hf_hub_download(repository, WEIGHTS)
    (tmp_path / 'mine').symlink_to(link)
    folder = os.path.dirname(link)
    for way in [(f'hf-hub:{repository}',), (folder,), (name, link), (name, tmp_path / 'mine')]:
        assert torch.equal(features(*way), expected), way
    assert not warned


def test_a_copy_takes_the_preprocessing_that_the_architectures_tags_share(publish, tmp_path):
    link = hf_hub_download(publish('ViT-B-16-SigLIP', 'webli'), WEIGHTS)
    copy = shutil.copy(link, tmp_path)
    assert torch.equal(features('ViT-B-16-SigLIP', copy), features('ViT-B-16-SigLIP', 'webli'))


def test_where_tags_differ_the_assumption_is_said_and_a_config_settles_it(
    publish, tmp_path, warned
):
    repository = publish('ViT-L-14', 'laion2b_s32b_b82k')
    expected = features('ViT-L-14', 'laion2b_s32b_b82k')
    copy = shutil.copy(hf_hub_download(repository, WEIGHTS), tmp_path)
    assert not torch.equal(features('ViT-L-14', copy), expected)
    assert 'laion2b_s32b_b82k take another' in warned[0]
    shutil.copy(hf_hub_download(repository, CONFIG), tmp_path)
    assert torch.equal(features('ViT-L-14', copy), expected)


def prefixed(weights, prefix):
    return {prefix + key: tensor for key, tensor in weights.items()}


FILES = {
    'a.safetensors': lambda w, path: save_file(w, path),
    'a.SAFETENSORS': lambda w, path: save_file(w, path),
    'no_suffix': lambda w, path: save_file(w, path),
    'misnamed.bin': lambda w, path: save_file(prefixed(w, 'module.'), path),
    'misnamed.safetensors': lambda w, path: torch.save(w, path),
    'a.bin': lambda w, path: torch.save(w, path),
    'old.pth': lambda w, path: torch.save(w, path, _use_new_zipfile_serialization=False),
    'epoch_3.pt': lambda w, path: torch.save(
        dict(epoch=3, state_dict=prefixed(w, 'module.'), optimizer={}), path
    ),
    'compiled.pt': lambda w, path: torch.save(prefixed(w, '_orig_mod.module.'), path),
    'nested.ckpt': lambda w, path: torch.save(dict(model=w, step=9), path),
}


@pytest.mark.parametrize('file', FILES)
def test_each_kind_of_file_gives_the_same_features(weights, tiny_clip, tmp_path, file):
    FILES[file](weights, tmp_path / file)
    assert torch.equal(features('ViT-B-16', tmp_path / file), features(tiny_clip))


@pytest.mark.parametrize('file', ['a.npz', 'no_suffix'])
def test_numpy_weights_reach_open_clips_own_reader(tmp_path, monkeypatch, file):
    def load(model, path):
        model.logit_scale.data.fill_(float(np.load(path)['t']))

    monkeypatch.setattr('open_clip.convert.load_big_vision_weights', load)
    with open(tmp_path / file, 'wb') as opened:
        np.savez(opened, t=0.0)
    assert OpenCLIP('ViT-B-16', str(tmp_path / file)).logit_scale == 1


@pytest.mark.filterwarnings('ignore:.*torch.jit')
@pytest.mark.parametrize(
    ('write', 'advice'),
    [
        (lambda path: torch.jit.script(torch.nn.ReLU()).save(path), 'TorchScript.*openai'),
        (lambda path: torch.save(dict(args=argparse.Namespace()), path), 'weights alone'),
        (lambda path: path.write_text('version https://git-lfs.example/spec/v1'), 'LFS pointer'),
        (lambda path: path.write_text('<!doctype html>'), 'web page'),
        (lambda path: path.write_bytes(b'PK\3\4' + bytes(99)), 'present, complete'),
        (lambda path: path.touch(), 'present, complete'),
        (
            lambda path: save_file(
                {'text_model.embeddings.token_embedding.weight': torch.ones(1)}, path
            ),
            'present, complete',
        ),
        (lambda path: write_clip(path), 'Give it with --backbone'),
    ],
)
def test_what_cannot_be_loaded_gets_one_line_with_a_way_on(tmp_path, write, advice):
    write(tmp_path / 'weights.pt')
    with pytest.raises(UserError, match=advice) as refusal:
        OpenCLIP('ViT-B-16', str(tmp_path / 'weights.pt'))
    assert '\n' not in str(refusal.value)


@pytest.mark.parametrize(
    'cfg',
    [dict(vision_cfg=dict(VISION, image_size=48)), dict(text_cfg=dict(TEXT, context_length=20))],
)
def test_weights_for_inputs_of_another_size_run_at_that_size(tmp_path, cfg):
    name = write_clip(tmp_path / 'model', quick_gelu=True, **cfg)
    alone = shutil.copy(tmp_path / 'model' / WEIGHTS, tmp_path)
    assert torch.equal(features('ViT-B-16-quickgelu', alone), features(name))


@pytest.mark.parametrize('quick_gelu', [False, True])
@pytest.mark.parametrize('name', ['ViT-B-16', 'ViT-B-16-quickgelu'])
def test_the_config_beside_a_file_decides_its_activation(tmp_path, warned, name, quick_gelu):
    whole = write_clip(tmp_path, quick_gelu=quick_gelu)
    assert torch.equal(features(name, tmp_path / WEIGHTS), features(whole))
    assert not warned


@pytest.mark.parametrize('known_by', ['extras', 'values'])
def test_openais_weights_are_known_in_any_file(weights, tmp_path, monkeypatch, warned, known_by):
    extras = dict.fromkeys(checkpoints.OPENAI_EXTRAS, torch.tensor(1))
    if known_by == 'values':
        halves = {key: tensor.half() for key, tensor in weights.items()}
        monkeypatch.setattr(checkpoints, 'OPENAI_SIGNATURES', {checkpoints.signature(halves)})
    torch.save(weights | (extras if known_by == 'extras' else {}), tmp_path / 'a.pt')
    quick = write_clip(tmp_path / 'quick', quick_gelu=True)
    assert torch.equal(features('ViT-L-14', tmp_path / 'a.pt'), features(quick))
    assert not warned


def test_a_folder_of_several_checkpoints_is_refused_until_one_is_chosen(weights, tmp_path):
    name = write_clip(tmp_path, seed=1)
    (tmp_path / WEIGHTS).rename(tmp_path / 'epoch_10.safetensors')
    save_file(weights, tmp_path / 'epoch_9.safetensors')
    with pytest.raises(UserError, match=f'epoch_10.*epoch_9.*Rename .* to {WEIGHTS}'):
        OpenCLIP(name)
    (tmp_path / WEIGHTS).symlink_to('epoch_9.safetensors')
    assert torch.equal(OpenCLIP(name).clip.visual.proj, weights['visual.proj'])


@pytest.mark.parametrize(
    ('config', 'name', 'tag'),
    [
        ('openai', 'ViT-B-16-SigLIP2', 'webli'),
        ('webli', 'ViT-B/32', 'openai'),
        ('laion2b_s34b_b88k', 'ViT-B-16', 'laion2b_s34b_b88k'),
    ],
)
def test_a_name_alone_gets_its_own_usual_tag(config, name, tag):
    cfg = load_config('zeroshot_cifar10c')
    cfg.model.backbone.pretrained = config
    choose_backbone(cfg, name, None)
    assert cfg.model.backbone.pretrained == tag


def test_a_missing_tokenizer_is_named_and_the_weights_are_not_blamed(publish):
    publish('ViT-B-16-SigLIP', 'webli', tokenizer=False)
    advice = 'load the tokenizer.*HF_HUB_OFFLINE.*models--timm--ViT-B-16-SigLIP'
    with pytest.raises(UserError, match=advice):
        OpenCLIP('ViT-B-16-SigLIP', 'webli')


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    name = write_clip(tmp_path, text_cfg=dict(TEXT, hf_tokenizer_name='some/model'))
    (tmp_path / 'config.json').write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match='Put the tokenizer files of some/model'):
        OpenCLIP(name)


@pytest.mark.parametrize(
    ('name', 'tag', 'files'),
    [
        ('ViT-B-16', 'laion2b_s34b_b88k', f'{WEIGHTS}, or else open_clip_pytorch_model.bin'),
        ('ViTamin-S', 'datacomp1b', 'Fetch pytorch_model.bin from .*/ViTamin-S/tree/main'),
    ],
)
def test_the_advice_after_a_failed_download_works(weights, cache, name, tag, files):
    with pytest.raises(UserError, match=f'HF_HUB_OFFLINE is set.*{files}') as refusal:
        OpenCLIP(name, tag)
    (cache / 'weights').mkdir()
    torch.save(weights, str(refusal.value).rpartition('save it as ')[2].removesuffix('.'))
    assert torch.equal(OpenCLIP(name, tag).clip.visual.proj, weights['visual.proj'])


def test_a_download_that_fails_online_does_not_blame_the_offline_switch(monkeypatch):
    def unreachable(_):
        raise ConnectionError

    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', False)
    monkeypatch.setattr(open_clip, 'download_pretrained', unreachable)
    with pytest.raises(UserError, match=r'ViT-B-16-quickgelu\. Fetch'):
        OpenCLIP('ViT-B-16', 'openai')
