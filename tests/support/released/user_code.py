"""A user's components, written against the released docs. They must work without an edit."""

import signal
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.hooks import Hook
from mmpretrain.registry import DATASETS, HOOKS, MODELS, TRANSFORMS

from adaprompt_plugin import BUFFERS, Buffer, Method
from adaprompt_plugin.datasets import Domain, DomainDataset
from adaprompt_plugin.methods import AdaPrompt, AdaPromptPlus


def entropy(logits):
    return -(logits.softmax(dim=-1) * logits.log_softmax(dim=-1)).sum(dim=-1).mean()


@BUFFERS.register_module()
class Reservoir(Buffer):
    """Draws from `random`, and has state of its own."""

    def reset(self):
        super().reset()
        self.offered = 0

    def offer(self, sample):
        assert sample.feature.ndim == 1 and 0 <= sample.label < 10 and 0 < sample.confidence <= 1
        self.offered += 1
        if len(self.samples) < self.capacity:
            self.samples.append(sample)
        elif (place := self.random.randrange(self.offered)) < self.capacity:
            self.samples[place] = sample

    def state_dict(self):
        return dict(super().state_dict(), offered=self.offered)

    def load_state_dict(self, state):
        self.offered = state['offered']
        super().load_state_dict({key: state[key] for key in state if key != 'offered'})


@MODELS.register_module()
class EveryMember(Method):
    """Predicts first, and then tunes its prompts on jittered views."""

    remembered = ('optimizer', 'mean', 'generator', 'batches')
    saved_options = ('centring',)
    views, augmix = 3, True

    def __init__(self, backbone, centring=0.2, **kwargs):
        super().__init__(backbone, **kwargs)
        self.centring = centring
        self.unfreeze(self.prompts.tunable())

    def start(self):
        self.optimizer = self.build_optimizer(dict(type='SGD', lr=0.002, momentum=0.9))
        self.mean = torch.zeros_like(self.prompts.untouched[0, 0])
        self.generator = torch.Generator().manual_seed(1)
        self.batches = 0

    def adapt(self, features):
        self.batches += 1
        self.mean = self.mean + (features[:, 0].mean(dim=0) - self.mean) / self.batches
        jitter = torch.randint(-8, 9, features.shape, generator=self.generator).to(features) / 100
        logits = self.similarity((features + jitter).flatten(0, 1), self.prompts())
        self.descend(entropy(logits), self.optimizer)

    def classify(self, features):
        centred = features.mean(dim=1) - self.centring * self.mean
        return self.similarity(centred, self.prompts()).mean(dim=0)

    def adapt_and_classify(self, features):
        logits = self.classify(features).detach()
        self.adapt(features)
        return logits

    def classify_untouched(self, features):
        return self.similarity(features[:, 1], self.prompts.untouched)[0]


@MODELS.register_module()
class LastNorm(Method):
    """Tunes the image tower. It normalises for itself, since the backbone's features are raw."""

    remembered = ('optimizer',)
    tunes_image_tower = True

    def __init__(self, backbone, **kwargs):
        super().__init__(backbone, **kwargs)
        self.unfreeze(p for name, p in self.backbone.named_parameters() if 'ln_post' in name)

    def start(self):
        self.optimizer = self.build_optimizer(dict(type='SGD', lr=0.02))

    def adapt(self, pixels):
        self.descend(entropy(self.classify(pixels)), self.optimizer)

    def classify(self, pixels):
        features = F.normalize(self.backbone(pixels), dim=-1)
        return self.similarity(features, self.prompts.untouched).mean(dim=0)

    def classify_untouched(self, pixels):
        return torch.arange(len(self.classes), device=pixels.device).float().repeat(len(pixels), 1)


@MODELS.register_module()
class TwoSteps(AdaPrompt):
    def __init__(self, backbone, temperature=2.0, **kwargs):
        super().__init__(backbone, **kwargs)
        self.temperature = temperature

    def adapt(self, features):
        for half in features.chunk(2):
            super().adapt(half)

    def classify(self, features):
        return super().classify(features) / self.temperature


@MODELS.register_module()
class CoolingPlus(AdaPromptPlus):
    remembered = ('batches',)

    def __init__(self, backbone, **kwargs):
        super().__init__(backbone, interval=16, class_prior='balanced', **kwargs)

    def start(self):
        super().start()
        self.batches = 0

    def adapt(self, features):
        super().adapt(features.flip(0))

    def adapt_and_classify(self, features):
        self.batches += 1
        return super().adapt_and_classify(features) * self.batches / (self.batches + 1)


@TRANSFORMS.register_module()
class LessRed:
    """Its result tells RGB from BGR."""

    def __call__(self, results):
        results['img'] = results['img'] // np.array([2, 1, 1], dtype=np.uint8)
        return results


@DATASETS.register_module()
class FilesAndArrays(DomainDataset):
    classes = ('cat', 'dog')

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        paths = sorted(map(str, Path('photos').glob('*/*.png')))
        arrays = np.load('data/CIFAR-10-C/fog.npy')[:20]
        self.domains = [
            Domain('files', paths, np.array([int('dog' in path) for path in paths])),
            Domain('arrays', arrays, np.arange(20) % 2),
        ]


@HOOKS.register_module()
class NoteBatches(Hook):
    """Writes the size of each batch into `batches.txt`, and may ask the run to stop."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at
        Path('batches.txt').write_text('')

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        with open('batches.txt', 'a') as file:
            print(len(outputs), file=file)
        if batch_idx + 1 == self.stop_at:
            signal.raise_signal(signal.SIGTERM)
