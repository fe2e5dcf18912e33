"""Backbones that are not open_clip's: mmpretrain's ViT, and the example in docs/extending/."""

import argparse
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from mmpretrain.models import VisionTransformer
from photos import CLASSES, confidences, read_rows, write_photos
from small import DIM, EAGER, REPOSITORY, VISION, write_clip

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import MMPretrainViT, OpenCLIP
from adaprompt_plugin.registry import MODELS

PIXELS = torch.randint(256, (5, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
MMPRETRAIN = ['--cfg-options', 'model.backbone.type=MMPretrainViT']
METHODS = dict(adaprompt=EAGER, tent=[])


@pytest.mark.parametrize('quick_gelu', [False, True])
def test_mmpretrains_vit_gives_open_clips_features(tmp_path, quick_gelu):
    name = write_clip(tmp_path, quick_gelu=quick_gelu)
    generator = torch.get_rng_state()
    ours, theirs = MMPretrainViT(name), OpenCLIP(name)
    assert type(ours.clip.visual) is VisionTransformer
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(ours(PIXELS), theirs(PIXELS))
    assert len(ours.norm_parameters()) == len(theirs.norm_parameters())
    assert ours.feature_key() != theirs.feature_key()


@pytest.mark.parametrize('model', ['clip', 'classifier'])
def test_the_weights_may_come_from_an_mmpretrain_checkpoint(tiny_clip, tmp_path, model):
    trained, own = MMPretrainViT(write_clip(tmp_path, seed=1)), MMPretrainViT(tiny_clip)
    weights = trained.clip.visual.state_dict()
    projection = weights.pop('proj')
    if model == 'clip':
        saved = {f'visual.{key}': value for key, value in weights.items()}
        saved |= {'visual_proj.proj': projection, 'logit_scale': torch.ones(())}
    else:
        saved = {f'backbone.{key}': value for key, value in weights.items()}
        saved = dict(state_dict=saved | {'head.fc.bias': torch.ones(3)}, meta=dict(epoch=1))
        trained.clip.visual.proj = own.clip.visual.proj
    torch.save(saved, tmp_path / 'trained.pth')
    loaded = MMPretrainViT(tiny_clip, checkpoint=str(tmp_path / 'trained.pth'))
    assert torch.equal(loaded(PIXELS), trained(PIXELS))
    assert loaded.identity['sha256'] != own.identity['sha256']


@pytest.mark.parametrize('fault', ['missing', 'object', 'foreign', 'incomplete'])
def test_a_faulty_checkpoint_is_refused_in_one_line(tiny_clip, tmp_path, fault):
    weights = MMPretrainViT(tiny_clip).clip.visual.state_dict(prefix='backbone.')
    contents = dict(
        object=dict(state_dict=weights, meta=argparse.Namespace()),
        foreign={'fc.weight': torch.ones(1)},
        incomplete={key: value for key, value in weights.items() if 'layers.1' not in key},
    )
    if fault in contents:
        torch.save(contents[fault], tmp_path / 'faulty.pth')
    with pytest.raises(UserError, match=r'Cannot load .*faulty\.pth.*Give a checkpoint'):
        MMPretrainViT(tiny_clip, checkpoint=str(tmp_path / 'faulty.pth'))


@pytest.mark.parametrize('vision', [dict(pool_type='avg'), dict(ls_init_value=0.5)])
def test_a_tower_that_mmpretrains_vit_would_not_equal_is_refused(tmp_path, vision):
    with pytest.raises(UserError, match='ViT'):
        MMPretrainViT(write_clip(tmp_path, vision_cfg=VISION | vision))


@pytest.mark.parametrize('method', METHODS)
def test_a_run_on_it_adapts_as_on_open_clips_and_goes_on_from_its_state(run, method):
    config, flags = f'{method}_cifar10c', [*METHODS[method], *MMPRETRAIN]
    both = ['--corruptions', 'fog', 'snow', '--protocol', 'continual']
    ours, theirs = run(config, *both, *flags), run(config, *both, *METHODS[method])
    assert ours['updates'] == theirs['updates'] > 0
    assert ours['settings']['backbone']['sha256'] != theirs['settings']['backbone']['sha256']
    expected = ours['predictions']['confidence']
    np.testing.assert_allclose(expected, theirs['predictions']['confidence'], atol=1e-3)

    state = run(config, *flags)['work_dir'] / 'adapted.pth'
    resumed = run(config, '--corruptions', 'snow', *flags, f'load_from={state}')
    assert np.array_equal(resumed['predictions']['confidence'], expected[-40:])


@pytest.mark.parametrize('method', METHODS)
def test_predict_runs_on_it_and_saves_and_loads_state(adaprompt, tiny_clip, method):
    def predict(*flags):
        common = ['--method', method, '--batch-size', 8, '--out', 'out.csv', *METHODS[method]]
        outcome = adaprompt('predict', 'photos', *common, *flags)
        assert outcome.status == 0, outcome.err
        return confidences(read_rows('out.csv'))

    write_photos('photos')
    found = []
    for flags in (MMPRETRAIN, []):
        named = ['--backbone', tiny_clip, '--classes', *CLASSES]
        first = predict(*named, '--save-state', f'{len(found)}.pth', *flags)
        found.append([first, predict('--load-state', f'{len(found)}.pth', *flags)])
    np.testing.assert_allclose(*found, atol=1e-3)
    assert not np.allclose(*found[0], atol=1e-3)
    assert 'clip.visual.layers.' in str(torch.load('0.pth')['state']) or method != 'tent'


def test_the_backbone_of_the_docs_runs(adaprompt, tiny_clip, data_root, monkeypatch):
    section = (REPOSITORY / 'docs/extending/reference.md').read_text().split('## A backbone')[1]
    monkeypatch.setattr(MODELS, '_module_dict', MODELS.module_dict.copy())
    exec(re.search(r'```python\n(.*?)```', section, re.DOTALL)[1], {'__name__': 'student'})
    torch.save(torchvision.models.resnet18(num_classes=DIM).state_dict(), 'student.pth')
    options = dict(_delete_=True, type='Student', checkpoint='student.pth', teacher=tiny_clip)
    base = str(REPOSITORY / 'configs/tent_cifar10c.py')
    Path('student.py').write_text(f'_base_ = {base!r}\nmodel = dict(backbone={options!r})')
    flags = ['--data-root', data_root, '--corruptions', 'fog', '--limit', 8]
    outcome = adaprompt('test', 'student.py', *flags)
    assert outcome.status == 0 and 'Backbone: Student' in outcome.out, outcome
