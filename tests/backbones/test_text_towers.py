"""Each kind of text tower against open_clip's own pass. CI repeats this on the oldest open_clip."""

from functools import cache

import open_clip
import pytest
import torch
import torch.nn.functional as F
from hooks import HOOKS, input_shapes, seen_by_hooks
from hypothesis import given, settings
from hypothesis import strategies as st
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from piece_tokenizer import write_piece_tokenizer
from small import DIM, TEXT, VISION, build_method, write_clip

from adaprompt_plugin import AdaPromptInferencer, UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.utils.files import features_dir

MINILM = 'sentence-transformers/all-MiniLM-L6-v2'
BEGINNINGS = ['an image of a', 'my pic:']
TEMPLATES = ['an image of a {}.', 'my pic: {}, a kind of thing']
NAMES = ['cat', 'sea lion', 'great white shark', 'sea']
SHORT = dict(TEXT, context_length=24)
PIECES = dict(TEXT, context_length=64, vocab_size=200, hf_tokenizer_name='in the folder')
COCA = dict(
    custom_text=True,
    vision_cfg=dict(VISION, attentional_pool=True, attn_pooler_heads=2, output_tokens=True),
    text_cfg=dict(SHORT, embed_cls=True, output_tokens=True),
    multimodal_cfg=dict(SHORT, attn_pooler_heads=2),
)
SIGLIP = dict(no_causal_mask=True, pool_type='last', proj_bias=True)
TOWERS = dict(
    clip={},
    quick_gelu=dict(quick_gelu=True, text_cfg=dict(SHORT, ls_init_value=0.5)),
    custom_text=dict(custom_text=True, text_cfg=dict(SHORT, proj_bias=True)),
    custom_blocks=dict(text_cfg=dict(SHORT, qk_norm=True, scale_heads=True, proj_type='none')),
    bidirectional=dict(custom_text=True, text_cfg=dict(SHORT, no_causal_mask=True)),
    siglip=dict(custom_text=True, init_logit_bias=-10, text_cfg=PIECES | SIGLIP),
    end_token_by_id=dict(text_cfg=dict(PIECES, pool_type='eos', eos_id=1)),
    coca=COCA,
    mammut=dict(
        text_cfg=None,
        vision_cfg=dict(VISION, output_tokens=True, pool_type='avg'),
        multimodal_cfg=dict(SHORT, cross_attn_ratio=2),
    ),
    modern=dict(custom_text=True, text_cfg=dict(SHORT, text_arch='modern', eos_id=49407)),
)
HF_CONFIGS = dict(
    roberta=dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64),
    mt5=dict(d_model=32, num_layers=2, num_heads=2, d_kv=16, d_ff=64),
)
KINDS = [*TOWERS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in [*HF_CONFIGS, 'minilm'])]


def write_tower(folder, kind):
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    if kind in ('mammut', 'modern') and open_clip.__version__.startswith('3.'):
        pytest.skip(f'open_clip 3 has no {kind} text tower')
    if kind == 'minilm':
        try:
            AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
            text = dict(context_length=32, hf_model_name=MINILM, hf_tokenizer_name=MINILM)
            return write_clip(folder, text_cfg=text)
        except OSError as error:
            pytest.skip(f'cannot fetch {MINILM}: {error}')
    cfg = TOWERS.get(kind)
    if kind in HF_CONFIGS:
        config = AutoConfig.for_model(kind, vocab_size=200, pad_token_id=0, **HF_CONFIGS[kind])
        torch.manual_seed(0)
        AutoModel.from_config(config).save_pretrained(folder / 'hf')
        cfg = dict(text_cfg=dict(PIECES, hf_model_name=str(folder / 'hf')))
    if 'hf_tokenizer_name' in (cfg.get('text_cfg') or {}):
        write_piece_tokenizer(folder)
    return write_clip(folder, **cfg)


@pytest.fixture(scope='module')
def tower(tmp_path_factory):
    return cache(lambda kind: OpenCLIP(write_tower(tmp_path_factory.mktemp(kind), kind)))


def tuner(backbone, names, **options):
    return build_method('adaprompt', backbone, names, **{'prompts.templates': TEMPLATES, **options})


def encode_text(backbone, template, names):
    tokens = backbone.text.tokenizer([template.format(name) for name in names])
    return F.normalize(backbone.clip.encode_text(tokens), dim=-1)


def places_of(backbone, words):
    """By the tokenizer's own account, and not by ours."""
    tokenizer = backbone.text.tokenizer
    if isinstance(tokenizer, open_clip.SimpleTokenizer):
        return slice(1, 1 + len(tokenizer.encode(words)))
    special = tokenizer.tokenizer(words, return_special_tokens_mask=True).special_tokens_mask
    return slice(special.index(0), len(special) - 1)


def full_length_pass(backbone, context, names):
    """open_clip's `encode_text`, padding and all, with `context` over the prompts' words."""
    spans = [places_of(backbone, words) for words in BEGINNINGS]
    parts = context.split([span.stop - span.start for span in spans])
    features = []
    for template, span, part in zip(TEMPLATES, spans, parts, strict=True):

        def overwrite(module, tokens, embeddings, span=span, part=part):
            embeddings = embeddings.clone()
            embeddings[:, span] = part
            return embeddings

        with backbone.text.embedding.register_forward_hook(overwrite):
            features.append(encode_text(backbone, template, names))
    return torch.stack(features)


def gradient_of(features, context):
    direction = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad((features * direction).sum(), context)[0]


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize('kind', KINDS)
def test_untouched_prompts_equal_encode_text(tower, kind):
    model = tuner(tower(kind), NAMES)
    expected = torch.stack([encode_text(tower(kind), template, NAMES) for template in TEMPLATES])
    torch.testing.assert_close(model.prompts.untouched, expected, atol=2e-6, rtol=0)
    torch.testing.assert_close(model.prompts(), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize('count', [1, 4, 77])
@pytest.mark.parametrize('kind', ['clip', 'custom_text'])
def test_no_axis_is_swapped_at_any_number_of_texts(tower, kind, count):
    """With as many texts as the context is long, a swapped axis raises no error."""
    text = tower(kind).text
    tokens = text.tokenize([f'a {name}.' for name in IMAGENET_CLASSNAMES[:count]])
    ours = text.encoder(tokens, torch.full_like(tokens, -1), 6144)(torch.zeros(0, TEXT['width']))
    torch.testing.assert_close(ours, tower(kind).clip.encode_text(tokens), atol=1e-5, rtol=0)


@settings(max_examples=20)
@given(
    st.lists(st.lists(st.sampled_from('abc'), max_size=70).map(' '.join), min_size=1, max_size=30),
    st.sampled_from([1, 40, 6144]),
)
def test_any_texts_in_any_order_equal_encode_text(tower, texts, max_tokens):
    text = tower('clip').text
    tokens = text.tokenize(texts)
    ours = text.encoder(tokens, torch.full_like(tokens, -1), max_tokens)(text.locate('')[1])
    torch.testing.assert_close(ours, tower('clip').clip.encode_text(tokens), atol=1e-5, rtol=0)


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


EDITS = dict(
    out_proj=lambda block: setattr(block.attn.out_proj, '__class__', Adapted),
    c_fc=lambda block: setattr(block.mlp.c_fc, '__class__', Adapted),
    forward=lambda block: setattr(block.mlp.c_proj, 'forward', lambda x: x[..., :32]),
    no_bias=lambda block: setattr(block.mlp.c_fc, 'bias', None),
    no_attention_bias=lambda block: setattr(block.attn, 'in_proj_bias', None),
    qk_norm=lambda block: setattr(block.attn, 'ln_q', torch.nn.LayerNorm(16)),
)


@pytest.mark.parametrize('edit', EDITS)
def test_a_block_that_a_user_has_changed_runs_as_it_is_in_both_towers(tmp_path, edit):
    backbone = OpenCLIP(write_clip(tmp_path, quick_gelu=True))
    for transformer in (backbone.clip.visual.transformer, backbone.clip.transformer):
        EDITS[edit](transformer.resblocks[-1])
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    tokens = backbone.text.tokenize(NAMES)
    encoder = backbone.text.encoder(tokens, torch.full_like(tokens, -1), 6144)

    torch.testing.assert_close(backbone(images), backbone.clip.encode_image(images))
    ours = encoder(backbone.text.locate('')[1])
    torch.testing.assert_close(ours, backbone.clip.encode_text(tokens), atol=1e-5, rtol=0)


@pytest.mark.parametrize('max_tokens', [6144, 16])
@pytest.mark.parametrize('kind', KINDS)
def test_tuned_features_and_gradient_equal_a_full_length_pass(tower, kind, max_tokens):
    prompts = tuner(tower(kind), NAMES, **{'prompts.max_tokens': max_tokens}).prompts
    context = prompts.context
    context.data += 0.01 * torch.randn(context.shape, generator=torch.Generator().manual_seed(1))
    ours, theirs = prompts(), full_length_pass(tower(kind), context, NAMES)
    assert not torch.allclose(ours, prompts.untouched, atol=1e-4)
    torch.testing.assert_close(ours, theirs, atol=2e-6, rtol=0)
    assert relative_error(gradient_of(ours, context), gradient_of(theirs, context)) < 1e-4


@pytest.mark.parametrize('kind', KINDS)
def test_tuning_lowers_the_loss_on_the_buffer(tower, kind):
    options = {'buffer.capacity': 16, 'buffer.threshold': 0, 'optimizer.lr': 1e-3}
    model = tuner(tower(kind), NAMES, **options)
    model.step(torch.randn(16, DIM, generator=torch.Generator().manual_seed(0)))
    features, labels = model.buffer.contents()
    assert model.updates == 1
    after, before = model.predict(features), model.predict_untouched(features)
    assert F.cross_entropy(after, labels) < F.cross_entropy(before, labels)


@pytest.mark.parametrize('kind', KINDS)
def test_predictions_equal_open_clips_own(tower, kind):
    backbone = tower(kind)
    model = build_method('zeroshot', backbone, NAMES)
    assert backbone.dim == model.prompts.untouched.shape[-1]
    images = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    image = F.normalize(backbone.clip.encode_image(images), dim=-1)
    text = encode_text(backbone, 'a photo of a {}.', NAMES)
    logits = backbone.clip.logit_scale.exp() * image @ text.T + (backbone.clip.logit_bias or 0)
    torch.testing.assert_close(model.step(backbone(images)).softmax(-1), logits.softmax(-1))


@pytest.mark.parametrize('kind', KINDS)
def test_bfloat16_stays_near_float32_and_keeps_the_prompts_in_float32(tower, kind, monkeypatch):
    exact = tuner(tower(kind), NAMES).prompts.untouched
    monkeypatch.setattr(tower(kind).text, 'bfloat16', True)
    prompts = tuner(tower(kind), NAMES, **{'prompts.max_tokens': 16}).prompts
    assert 0 < relative_error(prompts.untouched, exact) < 0.05
    gradient = gradient_of(prompts(), prompts.context)
    assert gradient.dtype == prompts.context.dtype == torch.float32
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize('kind', ['clip', 'siglip'])
@pytest.mark.parametrize('template', ['{}', 'a "{}"', 'a  {}!', 'x {}', 'itap_of_a_{}'])
def test_odd_templates_equal_encode_text(tower, kind, template):
    model = build_method('zeroshot', tower(kind), NAMES, **{'prompts.templates': [template]})
    expected = encode_text(tower(kind), template.replace('_', ' '), NAMES)
    torch.testing.assert_close(model.prompts.untouched[0], expected, atol=2e-6, rtol=0)


def test_a_tower_that_never_sees_the_prompt_is_refused_by_name(tmp_path):
    name = write_clip(tmp_path, custom_text=True, text_cfg=dict(SHORT, pool_type='first'))
    backbone = OpenCLIP(name)
    with pytest.raises(UserError, match=r'CustomTextCLIP \(TextTransformer\) cannot be tuned'):
        tuner(backbone, NAMES)
    assert tuner(backbone, NAMES, tune=False).step(torch.ones(1, DIM)).shape == (1, 4)


@pytest.mark.parametrize('kind', ['clip', 'siglip'])
def test_a_name_is_refused_exactly_when_it_would_be_cut(tower, kind):
    # With "of" before it, and the special tokens.
    room = tower(kind).text.tokenizer.context_length - (3 if kind == 'clip' else 2)
    model = build_method('zeroshot', tower(kind), **{'prompts.templates': ['of {}']})
    model.set_classes(['sea', ' '.join(['cat'] * room)])
    with pytest.raises(UserError, match=r"'cat cat .* is too long"):
        model.set_classes(['sea', ' '.join(['cat'] * (room + 1))])
    with pytest.raises(UserError, match=r'template starting .* is too long'):
        tuner(tower(kind), NAMES, **{'prompts.templates': ['of ' * 80 + '{}']})


def test_an_unmasked_tower_encodes_a_fixed_text_once_across_runs(tmp_path, adaprompt):
    name = write_tower(tmp_path / 'model', 'siglip')

    def encoded(names, edit=lambda tower: None, **options):
        """How many texts a new run encodes. It must get open_clip's own features."""
        options = dict(options, classes=['a', 'b'], backbone=name, device='cpu')
        model = AdaPromptInferencer('zeroshot', **options).model
        edit(tower := model.backbone.text.tower)
        with torch.profiler.profile(record_shapes=True) as profile:
            model.set_classes(names)
        expected = encode_text(model.backbone, 'a photo of a {}.', names)
        torch.testing.assert_close(model.prompts.untouched[0], expected, atol=2e-6, rtol=0)
        events = [e for e in profile.events() if e.name == 'aten::scaled_dot_product_attention']
        return sum(e.input_shapes[0][0] for e in events) / (len(tower.transformer.resblocks) - 1)

    assert encoded(NAMES, store_features=False) == 4 and not features_dir().exists()
    assert [encoded(NAMES[:3]), encoded(NAMES), encoded(NAMES[::-1])] == [3, 1, 0]
    assert encoded(NAMES, store_features=False) == 4
    assert encoded(NAMES, lambda tower: tower.ln_final.bias.data.add_(1)) == 4
    assert encoded(NAMES, lambda tower: tower.token_embedding.weight.data[0].neg_()) == 4
    adaprompt('store', '--clear')
    assert encoded(NAMES) == 4


def test_tuned_prompts_of_an_unmasked_tower_stay_out_of_the_cache(tower, monkeypatch):
    prompts = tuner(tower('siglip'), NAMES).prompts
    monkeypatch.setattr(tower('siglip').text, 'stores_features', True)
    prompts.context.data *= 2
    with torch.no_grad():
        expected = full_length_pass(tower('siglip'), prompts.context, NAMES)
        torch.testing.assert_close(prompts.encode(), expected, atol=2e-6, rtol=0)
    assert not features_dir().exists()


MANY_NAMES = [*IMAGENET_CLASSNAMES, *(f'toy {name}' for name in IMAGENET_CLASSNAMES)]


def held_bytes_and_gradient(backbone, classes, **options):
    prompts = tuner(backbone, MANY_NAMES[:classes], **options).prompts
    prompts.context.data *= 2  # Or the features of the start would be served again.
    held = {}

    def note(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        features = prompts()
    return sum(held.values()), gradient_of(features, prompts.context)


def test_memory_is_bounded_in_the_classes_with_the_same_gradient(tower):
    whole, exact = held_bytes_and_gradient(tower('clip'), 1200, **{'prompts.max_tokens': 10**6})
    default, gradient = held_bytes_and_gradient(tower('clip'), 1200)
    tight, same = held_bytes_and_gradient(tower('clip'), 1200, **{'prompts.max_tokens': 512})
    assert default < 1.2 * held_bytes_and_gradient(tower('clip'), 600)[0]
    assert 5 * tight < default < whole / 2
    assert max(relative_error(gradient, exact), relative_error(same, exact)) < 1e-4


def test_a_long_template_holds_no_more_than_a_short_one(tower):
    short, long = (
        held_bytes_and_gradient(tower('clip'), 1200, **{'prompts.templates': templates})[0]
        for templates in (TEMPLATES, ['a ' * 55 + '{}.'])
    )
    assert long < 1.2 * short


def test_the_causal_tower_runs_over_no_padding_and_each_prompt_once(tower):
    norm = tower('clip').clip.transformer.resblocks[0].ln_1
    model = build_method('zeroshot', tower('clip'))
    # A hook on the image tower costs the text tower nothing.
    with tower('clip').clip.visual.register_forward_hook(lambda *_: None):
        shapes = input_shapes([norm], lambda: model.set_classes(['sea lion', 'cat', 'sea']))
    # The start token and "a photo of a", then "sea lion . END", "cat . END" and ". END".
    assert shapes == [(1, 5 + 4 + 3 + 2, TEXT['width'])]


@pytest.mark.filterwarnings('ignore:.*[bB]ackward hook')
@pytest.mark.parametrize('hook', HOOKS)
@pytest.mark.parametrize('kind', ['quick_gelu', 'custom_text'])
def test_a_hook_on_any_module_gets_the_tensors_of_open_clips_own_pass(tower, kind, hook):
    backbone, fired = tower(kind), set()
    tokens = backbone.text.tokenize([f'a {name}.' for name in NAMES])
    slots = torch.full_like(tokens, -1).index_fill(1, torch.tensor(1), 0)
    context = backbone.text.locate('a')[1].requires_grad_()
    encoder = backbone.text.encoder(tokens, slots, 6144)  # Made before there is any hook.

    def own_pass():
        with backbone.text.embedding.register_forward_hook(lambda *io: io[-1] + 0 * context):
            backbone.clip.encode_text(tokens).sum().backward()

    for name, module in backbone.clip.named_modules():
        if not name.startswith('visual'):
            ours = seen_by_hooks(module, hook, lambda: encoder(context).sum().backward())
            torch.testing.assert_close(ours, seen_by_hooks(module, hook, own_pass), atol=0, rtol=0)
            fired |= {name.removeprefix('text.')} if ours else set()
    assert {'transformer', 'transformer.resblocks.1', 'transformer.resblocks.1.mlp'} < fired
