"""`check_method` on methods that are broken on purpose."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small import REPOSITORY

from adaprompt_plugin import Method, UserError, check_method
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.config.loading import read_config
from adaprompt_plugin.methods import AdaPrompt, Tent
from adaprompt_plugin.methods.core.base import Classifier
from adaprompt_plugin.methods.core.contract import CLAUSES

SEED, RESET = 'the same seed gives the same result', 'reset equals fresh'
RESUME, LABELS = 'save and resume equals uninterrupted', 'labels have no effect'
FROZEN = 'inputs and frozen weights are unchanged'
LENGTH = 'the length of the features has no effect'
FINITE, FIT = 'every image gets finite logits', 'fit gives finite logits for every row'
CLASSES, UNTOUCHED = 'new classes start afresh', 'the untouched prediction stays'
NAN = 'a value that is not finite harms no later batch'


class Centred(Method):
    """A sound method: it subtracts the mean feature so far."""

    remembered = ('total', 'count')

    def start(self):
        self.total, self.count = torch.zeros(self.backbone.dim), 0

    def adapt(self, features):
        self.total, self.count = self.total + features.sum(dim=0), self.count + len(features)
        self.updates += 1

    def classify(self, features):
        centred = features - self.total / max(1, self.count)
        return self.mean_text_logits(centred, self.prompts.untouched)


class DrawsGlobally(Centred):
    def adapt(self, features):
        super().adapt(features + np.random.rand())


class NeverForgets(Centred):
    def start(self):
        if not hasattr(self, 'total'):
            super().start()


class SavesTooLittle(Centred):
    remembered = ('total',)


class Peeks(Centred):
    def test_step(self, data, **kwargs):
        self.count += int(data['data_samples'][0].gt_label)
        return super().test_step(data, **kwargs)


class WritesWeights(Centred):
    def adapt(self, features):
        self.backbone.clip.visual.proj.data *= 0.9
        super().adapt(features)


class WritesInputs(Centred):
    def step(self, features):
        return super().step(features.mul_(2))


class FailsOnOneImage(Centred):
    def adapt(self, features):
        super().adapt(features / (features - features.mean(dim=0)).abs().mean())


class KeepsItsFirstClasses(Centred):
    def classify(self, features):
        self.text = getattr(self, 'text', self.prompts.untouched)
        return self.mean_text_logits(features, self.text)


class LearnsInPredict(Centred):
    def predict(self, features):
        logits = super().predict(features)
        self.count += 1
        return logits


class MovesItsStart(Centred):
    def classify_untouched(self, features):
        return self.classify(features)


class ClaimsToForget(Centred):
    cumulative = False


class KeepsItsOutput(Centred):
    remembered = (*Centred.remembered, 'last')

    def start(self):
        super().start()
        self.last = torch.zeros(1, 1)

    def adapt_and_classify(self, features):
        self.last = super().adapt_and_classify(features) + self.last.mean(dim=0)
        return self.last


class CountsRefusedBatches(Centred):
    def step(self, features):
        self.count += 1
        return super().step(features)


class ExportsItsStart(Centred):
    def own_classifier(self):
        return Classifier.from_text(self.backbone.logit_scale * self.prompts.untouched)


class FitsOneRow(Centred):
    def fit(self, features):
        return self.step(features[:1])


class ForgetsToNormalise(Tent):
    def classify(self, pixels):
        return self.mean_text_logits(self.backbone(pixels), self.prompts.untouched)


class NormalisesByHand(Tent):
    def classify(self, pixels):
        features = F.normalize(self.backbone(pixels), dim=-1)
        return self.mean_text_logits(features, self.prompts.untouched)


class TentWithoutMoments(Tent):
    remembered, cumulative = (), True


class AdaPromptWithoutMoments(AdaPrompt):
    def __init__(self, backbone, **kwargs):
        super().__init__(backbone, **kwargs)
        self.remembered = tuple(name for name in self.remembered if name != 'optimizer')


class KeepsPromptsAndBuffer(AdaPrompt):
    def __init__(self, backbone):
        super().__init__(backbone, reset_keeps_prompts=True)

    def reset(self):
        samples = self.buffer.samples
        super().reset()
        self.buffer.samples = samples


class ThreeFaults(SavesTooLittle, Peeks, WritesWeights):
    pass


BROKEN = {
    DrawsGlobally: {SEED},
    NeverForgets: {RESET, CLASSES},
    SavesTooLittle: {RESUME},
    Peeks: {LABELS},
    WritesWeights: {FROZEN},
    WritesInputs: {FROZEN},
    FailsOnOneImage: {FINITE},
    KeepsItsFirstClasses: {CLASSES},
    LearnsInPredict: {'predicting adapts nothing'},
    MovesItsStart: {UNTOUCHED},
    ClaimsToForget: {'only a cumulative method carries anything on'},
    KeepsItsOutput: {"the caller's tensors and modes are its own"},
    CountsRefusedBatches: {NAN},
    ExportsItsStart: {'the classifier gives the predictions'},
    FitsOneRow: {FIT},
    ForgetsToNormalise: {LENGTH},
    TentWithoutMoments: {RESUME},
    AdaPromptWithoutMoments: {RESUME},
    KeepsPromptsAndBuffer: {RESET},
    ThreeFaults: {RESUME, LABELS, FROZEN},
    Centred: set(),
    NormalisesByHand: set(),
}


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    return OpenCLIP(fitted_clip)


def named(cfg, *arguments):
    try:
        check_method(cfg, *arguments)
    except UserError as error:
        return {name for name in CLAUSES if name in str(error)}
    return set()


@pytest.mark.parametrize('method', BROKEN, ids=lambda method: method.__name__)
def test_exactly_the_broken_clauses_are_named(method, backbone):
    assert named(dict(type=method), backbone) == BROKEN[method]


def test_every_clause_has_a_broken_method_and_a_row_in_the_docs():
    assert set().union(*BROKEN.values()) == CLAUSES.keys()
    page = (REPOSITORY / 'docs/extending/reference.md').read_text()
    assert all(f'| {name} |' in page for name in CLAUSES)


def test_a_crash_breaks_its_clause_and_the_others_still_run(backbone):
    class CannotSave(Peeks):
        def save_state(self, path):
            raise KeyError('no such part')

    with pytest.raises(UserError, match='CannotSave breaks') as refusal:
        check_method(dict(type=CannotSave), backbone)
    lines = str(refusal.value).splitlines()[1:]
    assert lines[0] == f"- {RESUME}: KeyError: 'no such part'"
    assert len(lines) == 2 and lines[1].startswith(f'- {LABELS}')
    assert isinstance(refusal.value.__cause__, KeyError)


def test_chance_that_no_seed_fixes_is_named(backbone):
    class Unseeded(Centred):
        def adapt(self, features):
            super().adapt(features + random.SystemRandom().random())

    assert SEED in named(dict(type=Unseeded), backbone)


def test_the_generators_and_the_given_backbone_are_left_as_they_were(backbone):
    def states():
        weights = [(w.sum().item(), w.requires_grad) for w in backbone.parameters()]
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return weights, generators, torch.get_rng_state().tolist(), backbone.watched

    before = states()
    with torch.inference_mode():
        assert named(dict(type=ForgetsToNormalise), backbone) == {LENGTH}
    assert states() == before


def test_it_takes_a_whole_configs_model_with_any_classes(tiny_clip, warned):
    model = read_config('adaprompt_cifar10c').model
    model.backbone = dict(type='OpenCLIP', name=tiny_clip)
    check_method(model, classes=['cat', 'dog'])
    assert not warned
    with pytest.raises(UserError, match='has no backbone'):
        check_method(dict(type='AdaPrompt'))


def test_a_method_that_never_updates_gets_a_warning(backbone, warned):
    buffer = dict(type='ConfidenceBuffer', capacity=1000)
    check_method(dict(type='AdaPrompt', buffer=buffer), backbone)
    assert len(warned) == 1 and 'no update' in warned[0]


def test_the_models_that_it_made_are_freed(backbone):
    prompts = weakref.WeakSet()

    class Counted(AdaPrompt):
        def start(self):
            prompts.add(self.prompts)
            super().start()

    check_method(dict(type=Counted), backbone)
    gc.collect()
    assert not prompts
