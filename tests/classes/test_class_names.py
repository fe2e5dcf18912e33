"""The model is asked about the words that a person reads in a name. Labels stay as typed."""

import string
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.datasets.categories import CIFAR100_CATEGORIES
from photos import CLASSES, read_rows, write_photos
from small import DIM, TEXT, build_method, write_clip

from adaprompt_plugin import AdaPromptInferencer, UserError
from adaprompt_plugin.backbones.loading.weights import Weights
from adaprompt_plugin.classes.list_marks import named, read_marks
from adaprompt_plugin.classes.names import Name, prompt_words
from adaprompt_plugin.classes.phrases import warn_of_classes, wordings
from adaprompt_plugin.datasets.names import worded_classes_of
from adaprompt_plugin.datasets.opening import open_dataset
from adaprompt_plugin.datasets.wordnet import class_names, wnids
from adaprompt_plugin.predict.inputs.classes import read_classes
from adaprompt_plugin.predict.model_spec import specify_model
from adaprompt_plugin.prompts.templates import BROAD_TEMPLATES

WORDS = ['cat', 'dog', 'sea lion']


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Weights, 'load', lambda self: pytest.fail('The weights were loaded.'))


def from_file(lines):
    Path('classes.txt').write_text('\n'.join(lines), 'utf-8')
    return read_classes('classes.txt')


def words_of(classes):
    return [word for own in wordings(classes) for word in own]


@pytest.mark.parametrize(
    'form',
    [
        *('- {name}', '* {name}', '•{name}', '\u2013 {name}', '- [ ] {name}', '- **{name}**'),
        *('{m}. {name}', '{m}) {name}', '({m}) {name}', '{n},{name}', '{n}_{name}', '{n} - {name}'),
        *('00{m}.{name}', '0{m} {name}', '{m}0: {name}', '{m}. 00{m}.{name}', '{letter}) {name}'),
        *('{name},{n}', '{name}: {n}', '{name}  # a remark', "'{name}'", '“{name}”', '`{name}`'),
        *('{name}\u200b', '\u200e{name}\xad', '{name}\u200d'),
        *('n0000000{n} {name}, a synonym', 'n0000000{n}-{name}', '{m}. n0000000{n} {name}'),
    ],
    ids=ascii,
)
def test_the_marks_of_a_file_stay_out_of_the_prompt_and_that_is_said(warned, form):
    names = [form.format(name=w, n=n, m=n + 1, letter='abc'[n]) for n, w in enumerate(WORDS)]
    classes = from_file(names)
    assert classes == names
    assert words_of(classes) == WORDS
    warn_of_classes(classes)
    assert len(warned) == 1 and f"{names[0]!r} as 'cat'" in warned[0]


@pytest.mark.parametrize('form', ['{n} {name}', '{m} {name}', '{name} {n}', '{m} {m:03}.{name}'])
def test_a_long_list_that_counts_its_names_is_numbered(form):
    names = [form.format(name=name, n=n, m=n + 1) for n, name in enumerate(CIFAR100_CATEGORIES)]
    assert words_of(from_file(names)) == list(CIFAR100_CATEGORIES)


@pytest.mark.parametrize(
    'names',
    [
        ['0 defects', '1 or more defects'],
        ['1,000 yen', '5,000 won'],
        ['1. cat', '2. dog'],
        ['- cat', '- dog'],
        ['# of items', 'key # sign', '"stop"'],
        ['cat 0', 'dog 1'],
    ],
    ids=lambda names: names[0],
)
def test_a_name_in_a_flag_or_a_list_has_no_marks(tiny_clip, names):
    model = specify_model('zeroshot', names, backbone=tiny_clip, templates=['{} here']).build()
    expected = model.backbone.clip.encode_text(open_clip.tokenize([f'{n} here' for n in names]))
    torch.testing.assert_close(model.prompts.untouched[0], F.normalize(expected, dim=-1))


@pytest.mark.parametrize(
    'lines',
    [
        ['0 defects', '1 or more defects'],
        ['0_defects', '1_or_more_defects'],
        ['0 defects', '1 scratch', '2 dents', '3 holes', '4 or more faults'],
        ['1 person', '2 people'],
        ['Apollo 1', 'Soyuz 2'],
        ['1. cat', '2. dog', 'other'],
        ['- pole', 'fuse'],
        ['#pets', 'cat', 'dog'],
        ['Pets:', 'cat', 'dog'],
    ],
    ids=' '.join,
)
def test_a_file_with_two_readings_is_refused_with_the_way_out(lines):
    with pytest.raises(UserError, match=r'could be .* --classes'):
        from_file(lines)


@pytest.mark.parametrize('first', ['# my classes', '## Pets', '// pets', '#', 'Class', 'names:'])
def test_a_comment_or_a_header_is_no_class(first):
    assert words_of(from_file([first, '- cat', '# wild', '- dog'])) == ['cat', 'dog']


@pytest.mark.parametrize(
    'names',
    [
        ['7 up', 'cola', '3 musketeers'],
        ['1 star', '2 stars', '3 stars'],
        ['1,000 yen', '5,000 won'],
        ['1:24 model car', '2:1 map'],
        ['1-2 people', '3-5 people', '0 people'],
        ['+ sign', '- sign'],
        ['label, sticker', 'box'],
        ['> 5 mm', '< 5 mm'],
        ['10 mph sign', '30 mph limit', '2012 BMW X5'],
        ['1.5 litre bottle', '2.5 kg bag'],
        ['2-door coupe', '4-door saloon'],
        ['stage 0', 'stage 1', 'stage 2'],
        ['Boeing 747', 'Cessna 172', '707-320', 'F/A-18'],
        ['C#', 'pencil #2', "jack-o'-lantern", "rock 'n' roll", '-ve result', 'cat, tabby'],
        ['cafe\u0301', 'sea_lion', 'sea\xa0otter', '🐈'],
        CIFAR100_CATEGORIES,
        class_names('tiny', 'lemma'),
        class_names('imagenet_r', 'curated'),
    ],
    ids=lambda names: ascii(names[0]),
)
def test_real_names_in_a_file_stay_as_they_are_without_a_word(warned, names):
    classes = from_file(names)
    assert words_of(classes) == list(names)
    warn_of_classes(classes)
    assert not warned


def test_wordnet_ids_become_names_that_differ():
    ids = ['n02123045', 'N02690373', 'n02121620']
    assert prompt_words(ids) == ['tabby cat', 'airliner', 'cat']
    assert len({word.lower() for word in prompt_words(wnids())}) == 1000


@pytest.mark.parametrize(
    ('names', 'notice'),
    [
        (['0', '1', '10'], "no words: '0', '1', '10'"),
        (['class_0', 'class_1'], 'no words'),
        (['猫', 'dog'], "multilingual, it cannot read '猫'"),
    ],
    ids=lambda value: ascii(value[0]),
)
def test_a_name_that_tells_little_is_kept_with_a_warning(warned, names, notice):
    warn_of_classes(names)
    assert notice in '\n'.join(warned)


def test_a_grade_is_no_article():
    assert words_of(dict(good=['A grade egg'], fair=['B grade egg', 'a cracked egg'])) == [
        *('A grade egg', 'B grade egg', 'cracked egg')
    ]


@pytest.mark.parametrize(
    'classes',
    [
        ['cat', 'dog', '\ufeffcat'],
        ['café', 'Cafe\u0301'],
        ['cat', 'cat.'],
        ['jaguar', 'jaguar'],
        ['R&D lab', 'R&amp;D lab'],
        ['n02123045', 'tabby cat'],
        dict(pet=['a cat'], cat=[]),
        dict(pet=['a cat', 'a dog'], animal=['the dog', 'the cat']),
    ],
    ids=ascii,
)
def test_classes_with_the_same_words_are_refused(tiny_clip, classes):
    with pytest.raises(UserError, match='cannot tell'):
        specify_model('auto', classes, backbone=tiny_clip)
    with pytest.raises(UserError, match='cannot tell'):
        build_method('zeroshot', tiny_clip, classes)


@pytest.mark.parametrize(
    ('classes', 'cause'),
    [
        (['grade A+', 'grade A-'], "'grade A\\+' from 'grade A-'"),
        (['1.5 V', '15 V'], "'1.5 V' from '15 V'"),
        (dict(good=['grade A+', 'fine'], fair=['grade A-', 'poor']), 'cannot tell'),
        (['+', 'minus'], 'no word'),
    ],
    ids=str,
)
def test_a_tokenizer_that_drops_punctuation_is_heeded(
    tiny_clip, monkeypatch, no_weights, classes, cause
):
    specify_model('auto', classes, backbone=tiny_clip)
    tokenizer = open_clip.SimpleTokenizer(clean='canonicalize')  # As SigLIP's cleans its texts.
    monkeypatch.setattr(open_clip, 'get_tokenizer', lambda name, context_length: tokenizer)
    with pytest.raises(UserError, match=cause):
        specify_model('auto', classes, backbone=tiny_clip)


@pytest.mark.parametrize('name', ['n99999999', '/m/01yrx', 'classes.txt'])
def test_an_id_or_a_file_name_is_no_class_name(tiny_clip, no_weights, name):
    with pytest.raises(UserError, match='no word'):
        specify_model('auto', [name, 'dog'], backbone=tiny_clip)


def test_a_users_own_two_cranes_are_refused(tiny_clip, no_weights):
    with pytest.raises(UserError, match='cannot tell'):
        AdaPromptInferencer('auto', backbone=tiny_clip, classes=['crane', 'dog', 'crane'])


def test_classes_may_share_one_of_their_phrases(tiny_clip):
    build_method('zeroshot', tiny_clip, dict(pet=['a cat', 'a dog'], wild=['a cat', 'a fox']))


@pytest.mark.parametrize('style', ['lemma', 'curated'])
def test_published_names_run_though_two_are_alike(tiny_clip, warned, style):
    build_method('zeroshot', tiny_clip, class_names('imagenet', style))
    build_method('zeroshot', tiny_clip, [Name('jaguar', fixed=True)] * 2)
    assert sum('get the same prompt' in message for message in warned) == 2


def test_broad_templates_that_would_be_cut_stay_out_of_the_contest(tmp_path):
    short = write_clip(tmp_path / 'short', text_cfg=dict(TEXT, context_length=16))
    name = 'great white shark in deep water'
    model = build_method('auto', short, ['cat', name])
    tokenizer = model.backbone.text.tokenizer
    fitting = {t for t in BROAD_TEMPLATES if len(tokenizer.encode(t.replace('{}', name))) <= 14}
    assert fitting < set(BROAD_TEMPLATES)
    assert set(model.selector.templates) == fitting
    model.fit(F.normalize(torch.randn(70, DIM), dim=-1))
    assert set(model.template_weights) <= fitting
    model.set_classes(['cat', 'dog'])
    assert set(model.selector.templates) == set(BROAD_TEMPLATES)


def test_a_long_template_of_ones_own_is_refused_before_the_weights(tiny_clip, no_weights):
    with pytest.raises(UserError, match=r'The template .* is too long'):
        specify_model('auto', WORDS, backbone=tiny_clip, templates=['{} ' + string.digits * 8])


@given(st.lists(st.text('an01 -#._"\ufeff').filter(lambda name: name.strip(' _')), min_size=2))
def test_every_accepted_name_keeps_some_words(names):
    words = words_of(named(names, read_marks(names, 'strip').words))
    assert len(words) == len(names) and all(word.strip(' _') for word in words)


@pytest.mark.parametrize('method', ['adaprompt', 'auto'])
def test_a_state_keeps_the_names_and_their_words(tiny_clip, method):
    names = ['1. n02123045', '2. dog']
    inferencer = AdaPromptInferencer(method, backbone=tiny_clip, classes=from_file(names))
    inferencer.save('state.pth')
    plain = build_method(method, tiny_clip, ['tabby cat', 'dog'])
    for model in (inferencer.model, AdaPromptInferencer.from_state('state.pth').model):
        assert torch.equal(model.prompts.untouched, plain.prompts.untouched)
        assert list(model.classes) == names


@pytest.mark.parametrize('method', ['adaprompt', 'auto'])
@pytest.mark.parametrize(
    ('names', 'words'),
    [
        (['0 defects', '1 or more defects'], ['defects', 'or more defects']),
        (['- cat', 'dog', '# pets'], ['cat', 'dog', '# pets']),
        (['cat', 'cat.', 'dog'], ['cat', 'cat.', 'dog']),
    ],
)
def test_a_state_without_words_goes_on_as_it_was_adapted(tiny_clip, method, names, words):
    features = F.normalize(torch.randn(140, DIM, generator=torch.Generator().manual_seed(0)))
    classes = [Name(name, [word], fixed=True) for name, word in zip(names, words, strict=True)]
    model = build_method(method, tiny_clip, classes)
    model.fit(features[:70])
    model.save_state('state.pth')
    torch.save({k: v for k, v in torch.load('state.pth').items() if k != 'words'}, 'state.pth')
    loaded = [AdaPromptInferencer.from_state('state.pth').model]
    if 'cat.' not in names:
        loaded.append(build_method(method, tiny_clip, names))
        loaded[-1].load_state('state.pth')
    expected = model.step(features[70:])
    for other in loaded:
        torch.testing.assert_close(other.step(features[70:]), expected)


@pytest.mark.parametrize('kind', ['ClassFolders', 'CustomDataset'])
def test_the_folders_of_a_data_set_are_read_like_those_of_predict(kind):
    write_photos('birds', 4, ['001.Black_footed_Albatross', '002.Laysan_Albatross'])
    classes = worded_classes_of(open_dataset(dict(type=kind, data_root='birds')))
    assert words_of(classes) == ['Black_footed_Albatross', 'Laysan_Albatross']
    write_photos('parts', 4, ['0 defects', '1 or more defects'])
    with pytest.raises(UserError, match='could be a whole name'):
        open_dataset(dict(type=kind, data_root='parts'))
    write_photos('splits', 4, ['train', 'test'])
    with pytest.raises(UserError, match='parts of a data set'):
        open_dataset(dict(type=kind, data_root='splits'))


def test_a_data_sets_class_file_has_marks_and_its_list_has_none():
    write_photos('photos', 4, ['a', 'b'])
    Path('classes.txt').write_text('# pets\n1. cat\n2. dog\n')
    for classes, words in [('classes.txt', ['cat', 'dog']), [['1. cat', '2. dog']] * 2]:
        dataset = open_dataset(dict(type='CustomDataset', data_root='photos', classes=classes))
        assert words_of(worded_classes_of(dataset)) == words


def test_folders_and_files_give_the_predictions_of_plain_names(adaprompt, tiny_clip, warned):
    def predicted(*flags):
        outcome = adaprompt('predict', 'photos', '--backbone', tiny_clip, '--out', 'o.csv', *flags)
        assert outcome.status == 0, outcome.err
        return [(row['label'], row['confidence']) for row in read_rows('o.csv')]

    numbered = [f'{number}.{name}' for number, name in enumerate(CLASSES)]
    write_photos('photos', 6, numbered)
    Path('classes.txt').write_text('\n'.join(numbered))
    typed = dict(zip(CLASSES, numbered, strict=True))
    expected = [(typed[name], score) for name, score in predicted('--classes', *CLASSES)]
    assert predicted('--class-folders') == predicted('--classes-file', 'classes.txt') == expected
    assert len(warned) == 2


def test_an_id_tells_a_shared_lemma_apart_and_a_class_number_after_it_is_dropped():
    words = prompt_words(['n02012849 crane', 'n03126707 crane', 'n01440764 449 tench'])
    assert words == ['crane bird', 'construction crane', 'tench']
