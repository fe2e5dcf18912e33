"""Prompts in the place of a method's own: templates, CuPL's descriptions and CoOp's context."""

import json
import os
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.runner import Runner
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES
from photos import CLASSES, confidences, read_rows, write_photos
from small import DIM, EAGER, build_method, read_results, shipped_methods

from adaprompt_plugin import AdaPromptInferencer, UserError, check_method
from adaprompt_plugin.config.loading import load_config, read_config, shipped
from adaprompt_plugin.registry import MODELS

FEATURES = F.normalize(torch.randn(70, DIM, generator=torch.Generator().manual_seed(0)), dim=-1)
TUNE_WORDS = {'AdaPrompt', 'AdaPromptPlus', 'TPT'}


@pytest.fixture(scope='module')
def clip(fitted_clip):
    return open_clip.create_model(fitted_clip).eval().requires_grad_(False)


def write_descriptions(path, names=CIFAR10_CATEGORIES, extra='up close'):
    sentences = {name: [f'A photo of a {name}.', f'One {name}, {extra}.'] for name in names}
    Path(path).write_text(json.dumps(sentences))
    return str(path)


def write_coop(path, clip, names=CLASSES, specific=False, seed=0, **others):
    """As CoOp saves it: in half precision, beside a scheduler that holds whole objects."""
    shape = (len(names), 4, DIM) if specific else (4, DIM)
    vectors = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    context = torch.nn.Parameter(vectors.half())
    texts = [f'X X X X {name.replace("_", " ")}.' for name in names]
    embedded = clip.token_embedding(open_clip.tokenize(texts)).half()
    optimizer = torch.optim.SGD([context], lr=0, momentum=0.9)
    context.grad = torch.ones_like(context)
    optimizer.step()
    state = dict(ctx=context.data, token_prefix=embedded[:, :1], token_suffix=embedded[:, 5:])
    state = {key: value for key, value in (state | others).items() if value is not None}
    scheduler = dict(successor=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50))
    torch.save(dict(state_dict=state, optimizer=optimizer.state_dict(), scheduler=scheduler), path)
    return context.detach().float()


def assert_texts(model, clip, texts):
    expected = clip.logit_scale.exp() * FEATURES @ F.normalize(texts, dim=-1).T
    torch.testing.assert_close(model.predict(FEATURES), expected, atol=1e-4, rtol=1e-4)


def with_source(config, backbone, classes=CLASSES, **source):
    return build_method(config, backbone, classes, **{'prompts.source': source})


def test_the_eighty_are_open_clips():
    templates = read_config('openai80', '_base_/prompts').prompt_source.templates
    assert templates == [template('{}') for template in open_clip.OPENAI_IMAGENET_TEMPLATES]


def test_every_benchmark_has_a_customary_template():
    def customary(dataset):
        cfg = load_config('tda_cifar10c', dataset=dataset, prompts='customary')
        return cfg.model.prompts.source.templates

    names = shipped('_base_/datasets').keys() - {'digits', 'class_folders', 'domain_folders'}
    chosen = {name: customary(name) for name in names}
    special = {name for name in names if chosen[name] != ['a photo of a {}.']}
    assert special == names & shipped('_base_/prompts').keys() and len(special) == 7
    for name in special:
        assert chosen[name] == read_config(name, '_base_/prompts').prompt_source.templates
    with pytest.raises(UserError, match='DomainFolders has no customary template'):
        customary('domain_folders')


def test_a_piece_is_the_same_run_as_a_base_a_flag_or_plain_templates(run):
    Path('mine.py').write_text(
        "_base_ = ['adaprompt::adaprompt_cifar10c.py', 'adaprompt::_base_/prompts/eurosat.py']"
    )
    plain = 'model.prompts.templates=[a centered satellite photo of {}.]'
    runs = [
        run('adaprompt_cifar10c', *EAGER, plain),
        run('adaprompt_cifar10c', *EAGER, '--prompts', 'eurosat'),
        run('mine.py', *EAGER, '--corruptions', 'fog'),
    ]
    assert runs[0]['settings'] == runs[1]['settings'] == runs[2]['settings']
    assert runs[0]['settings']['method']['prompts'].keys() == {'type', 'templates'}
    assert len({tuple(results['predictions']['confidence']) for results in runs}) == 1


def test_a_piece_that_mmengine_alone_has_read_is_not_ignored(fitted_clip, data_root, tmp_path):
    cfg = load_config(
        'zeroshot_cifar10c', backbone=fitted_clip, data_root=str(data_root), corruptions=['fog']
    )
    cfg.merge_from_dict(dict(work_dir=str(tmp_path), prompt_source=dict(templates=['the {}'])))
    with pytest.raises(UserError, match=r"_base_\.pop\('prompt_source'\)"):
        Runner.from_cfg(cfg).test()
    assert AdaPromptInferencer(cfg, classes=CLASSES).model.prompts.templates == ['the {}']
    (tmp_path / 'popped.py').write_text("""
_base_ = ['adaprompt::zeroshot_cifar10c.py', 'adaprompt::_base_/prompts/dtd.py']
model = dict(prompts=dict(source=_base_.pop('prompt_source')))""")
    popped = Config.fromfile(tmp_path / 'popped.py')
    assert 'prompt_source' not in popped
    model = MODELS.build(dict(popped.model, backbone=cfg.model.backbone))
    assert model.prompts.templates == ['{} texture.']


def test_a_class_is_the_mean_of_its_sentences_however_its_name_is_spelt(
    fitted_clip, clip, tmp_path
):
    described = {
        'unused': ['Nothing.'],
        'BMW X5 2012': ['A car.'],
        'Sea Lion': ['The sea_lion barks.', 'A seal.', 'A seal.', ' '],
        'apply eye-makeup': ['An eye.', 'A brush.'],
    }
    (path := tmp_path / 'cupl.json').write_text(json.dumps(described), 'utf-8-sig')
    names = ['sea_lion', 'ApplyEyeMakeup', '2012 BMW X5']
    own = [described['Sea Lion'][:3], described['apply eye-makeup'], described['BMW X5 2012']]
    texts = [clip.encode_text(open_clip.tokenize(s), normalize=True).mean(dim=0) for s in own]
    model = with_source('zeroshot', fitted_clip, names, descriptions=path)
    assert_texts(model, clip, torch.stack(texts))


def test_a_stray_placeholder_in_a_sentence_takes_the_name(fitted_clip, clip, tmp_path):
    (path := tmp_path / 'cupl.json').write_text('{"sea lion": ["A {} barks."], "fox": ["Red."]}')
    model = with_source('zeroshot', fitted_clip, ['sea_lion', 'fox'], descriptions=path)
    assert_texts(model, clip, clip.encode_text(open_clip.tokenize(['A sea lion barks.', 'Red.'])))


def test_a_class_never_takes_the_sentences_of_one_with_another_sign(fitted_clip, tmp_path):
    (path := tmp_path / 'cupl.json').write_text('{"grade A": ["Fine."], "grade B": ["Poor."]}')
    with pytest.raises(UserError, match="no descriptions of 'grade A-'"):
        with_source('zeroshot', fitted_clip, ['grade A-', 'grade B'], descriptions=path)


def test_descriptions_that_are_mostly_cut_are_refused(fitted_clip, tmp_path):
    (path := tmp_path / 'cupl.json').write_text(json.dumps({n: [f'{n} ' * 80] for n in 'ab'}))
    with pytest.raises(UserError, match='too long for the text tower'):
        with_source('zeroshot', fitted_clip, ['a', 'b'], descriptions=path)


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('{"bear": ["A."], "fox": ["B."], "sea lions": ["C."]}', "'sea_lion'. Is 'sea lions' mea"),
        ('{"bear": [], "fox": ["B."], "sea lion": ["C."]}', "no descriptions of 'bear'. Add some"),
        ('{"Bear": ["A."], "BEAR": ["B."]}', "'bear' could be 'Bear' or 'BEAR'"),
        ('{"bear": ["A."], "bear": ["B."]}', "describes 'bear' twice"),
        ('{"0": "bear"}', "no list of sentences for '0'"),
        ('{"bear": ["A."], "fox": ["a"], "sea lion": ["C."]}', "cannot tell 'bear' from 'fox'"),
        ('["bear"]', 'describes no classes'),
        ('{"bear": ["A.",]}', 'line 1, is not JSON'),
    ],
)
def test_faulty_descriptions_get_one_line(adaprompt, fitted_clip, text, message):
    write_photos('photos', 3)
    Path('cupl.json').write_text(text)
    flags = ['--method', 'zeroshot', '--backbone', fitted_clip, '--prompts', 'cupl.json']
    outcome = adaprompt('predict', 'photos', '--class-folders', '--out', 'p.csv', *flags)
    assert message in outcome.refusal


@pytest.mark.parametrize('specific', [False, True])
@pytest.mark.parametrize(('position', 'before'), [('end', 4), ('middle', 2), ('front', 0)])
def test_coops_vectors_stand_around_the_name(
    fitted_clip, clip, tmp_path, specific, position, before
):
    path = tmp_path / 'model.pth.tar-50'
    context = write_coop(path, clip, specific=specific).expand(3, 4, DIM)
    texts = []
    for row, name, size in [(2, 'sea lion', 2), (0, 'bear', 1)]:  # Fewer, in another order.
        tokens = open_clip.tokenize(f'X X X X {name}.')
        own, vectors = clip.token_embedding(tokens)[0], context[row]
        parts = own[:1], vectors[:before], own[5 : 5 + size], vectors[before:], own[5 + size :]
        with clip.token_embedding.register_forward_hook(lambda *_, p=parts: torch.cat(p)[None]):
            texts.append(clip.encode_text(tokens))
    model = with_source('zeroshot', fitted_clip, ['Sea_Lion', 'bear'], coop=path, position=position)
    assert_texts(model, clip, torch.cat(texts))


def test_no_code_in_a_checkpoint_is_run(fitted_clip, tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'made'),)

    state = dict(ctx=torch.nn.Parameter(torch.ones(2, DIM)))
    torch.save(dict(state_dict=state, scheduler=Folder()), tmp_path / 'model.pth.tar-1')
    model = with_source('zeroshot', fitted_clip, coop=tmp_path / 'model.pth.tar-1')
    assert model.prompts.context.eq(1).all() and not (tmp_path / 'made').exists()


@pytest.mark.parametrize(
    ('saved', 'message'),
    [
        (dict(ctx=torch.ones(4, 8), token_prefix=None), 'another backbone'),
        (dict(token_prefix=torch.full((3, 1, DIM), 0.02)), 'another backbone'),
        (dict(specific=True, names=['bear', 'fox', 'sea otter']), "none for 'sea_lion'"),
        (dict(specific=True, names=['a', 'b'], token_suffix=None), 'contexts for 2 classes'),
        ({'meta_net.linear1.weight': torch.ones(2)}, 'also holds meta_net'),
        (dict(ctx=None), 'is not a CoOp checkpoint'),
        (dict(ctx=torch.full((4, DIM), torch.nan)), 'finite vectors'),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(fitted_clip, clip, tmp_path, saved, message):
    write_coop(tmp_path / 'coop', clip, **saved)
    with pytest.raises(UserError, match=message):
        with_source('zeroshot', fitted_clip, coop=tmp_path / 'coop')


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (['openai_80'], "Did you mean 'openai80'"),
        (['absent.json'], 'There is no file of prompts absent.json'),
        (['out/model.pth.tar-50'], 'There is no file of prompts out/'),
        (['descriptions'], 'There is no file of prompts data/descriptions.json'),
        (['photo', '--cfg-options', 'model.prompts.templates=[a {}]'], 'Give only one'),
        (['photo', '--cfg-options', 'model.prompts.source.coop=x'], 'A source of prompts is'),
        (['dtd'], 'nothing to tune'),
    ],
)
def test_a_mistaken_flag_gets_one_line(adaprompt, small_run, flags, message):
    outcome = adaprompt('test', 'adaprompt_cifar10c', *small_run, '--prompts', *flags)
    assert message in outcome.refusal


def test_no_output_overwrites_the_file(adaprompt, small_run):
    flags = ['--prompts', write_descriptions('cupl.json'), '--out', 'cupl.json']
    assert 'would overwrite' in adaprompt('test', 'tda_cifar10c', *small_run, *flags).refusal


@pytest.mark.parametrize('method', shipped_methods())
def test_every_method_starts_from_a_file_or_says_why_not(method, fitted_clip, clip, tmp_path):
    write_coop(tmp_path / 'coop', clip)
    sources = [dict(coop=tmp_path / 'coop')]
    described = dict(descriptions=write_descriptions(tmp_path / 'cupl.json', CLASSES))
    if read_config(method, '_base_/methods').model.type in TUNE_WORDS:
        with pytest.raises(UserError, match='nothing to tune: descriptions'):
            with_source(method, fitted_clip, **described)
    else:
        sources.append(described)
    for source in sources:
        model = with_source(method, fitted_clip, **source)
        expected = with_source('zeroshot', model.backbone, **source).predict(FEATURES)
        torch.testing.assert_close(model.zero_shot(FEATURES), expected)
        inputs = torch.rand(8, 3, 32, 32) if model.tunes_image_tower else FEATURES[:8]
        assert model.step(inputs).shape == (8, 3)


def test_autos_own_template_is_the_file(fitted_clip, tmp_path):
    names = [f'{colour} {n}' for colour in ('red', 'tan', 'big', 'old') for n in CIFAR10_CATEGORIES]
    options = {'prompts.source.descriptions': write_descriptions(tmp_path / 'cupl.json', names)}
    model = build_method('auto', fitted_clip, names, broad_templates=False, **options)
    model.fit(FEATURES)
    torch.testing.assert_close(model.text_logits(FEATURES), model.zero_shot(FEATURES))


def test_a_tuned_coop_context_keeps_the_contract(fitted_clip, clip, tmp_path):
    write_coop(tmp_path / 'model.pth.tar-50', clip)
    path = tmp_path / 'model.pth.tar-50'
    check_method(load_config('adaprompt_cifar10c', backbone=fitted_clip, prompts=path).model)


def test_state_goes_by_the_files_content_and_finds_it_again(adaprompt, fitted_clip, clip):
    def predict(*flags):
        return adaprompt('predict', 'photos', '--class-folders', '--out', 'p.csv', *flags)

    write_photos('photos')
    write_coop('coop', clip)
    flags = ['--method', 'adaprompt', '--backbone', fitted_clip, '--second-pass', *EAGER]
    assert predict(*flags, '--prompts', 'coop', '--save-state', 'state.pth').status == 0
    tuned, again = confidences(read_rows('p.csv')), ['--load-state', 'state.pth', '--no-adapt']
    assert predict(*again, *EAGER).status == 0
    assert confidences(read_rows('p.csv')) == pytest.approx(tuned)
    model = AdaPromptInferencer.from_state('state.pth').model
    assert not torch.allclose(model.predict(FEATURES), model.predict_untouched(FEATURES))

    os.rename('coop', 'moved')
    assert predict(*again, *EAGER, '--prompts', 'moved').status == 0
    write_coop('coop', clip, seed=1)
    assert 'other prompts' in predict(*again).refusal
    assert 'other prompts' in predict(*again, '--templates', 'X X X X {}.').refusal
    with pytest.raises(UserError, match='other prompts'):
        with_source('adaprompt', fitted_clip, coop='coop').load_state('state.pth')


def test_a_sweep_follows_the_files_content_and_gives_it_to_the_baseline(
    adaprompt, small_run, undrawn
):
    def sweep():
        outcome = adaprompt('sweep', 'study/table.py', *small_run, '--corruptions', 'fog')
        assert outcome.status == 0, outcome.err
        return {path.parent for path in Path('work_dirs').rglob('results.json')}

    def write_table(file):
        Path('study/table.py').write_text(f"""
methods = dict(
    Own=dict(config='own.py'), Key=dict(config='tda_cifar10c', prompts='{file}'),
    Plain=dict(config='adaprompt_cifar10c'),
)
baseline = dict(config='zeroshot_cifar10c')""")

    Path('study').mkdir()
    Path('study/own.py').write_text(
        "_base_ = ['adaprompt::tda_cifar10c.py', 'adaprompt::_base_/prompts/dtd.py']"
    )
    write_descriptions('study/cupl.json')
    write_table('cupl.json')
    first = sweep()
    methods = [read_results(folder)['settings']['method'] for folder in first]
    baselines = sorted(m['prompts']['templates'][0] for m in methods if m['type'] == 'ZeroShot')
    assert baselines == ['<descriptions of {}>', 'a photo of a {}.', '{} texture.']

    os.rename('study/cupl.json', 'study/moved.json')
    write_table('moved.json')
    assert sweep() == first
    write_descriptions('study/moved.json', extra='far away')
    assert len(sweep() - first) == 2
