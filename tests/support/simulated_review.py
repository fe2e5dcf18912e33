"""Reviews of made-up folders, with a model that costs nothing and is as wrong as a test likes."""

import numpy as np

from adaprompt_plugin.predict.review.answers import Pictures
from adaprompt_plugin.predict.review.learner import Fit
from adaprompt_plugin.predict.review.loop import ReviewLoop

CLASSES = ['cat', 'dog', 'fox']


class MadeUpLearner:
    """While it is `fickle`, each fit errs on other pictures than the last.

    Args:
        error: The share of wrong labels, given the number of answers.
        claimed: The share that the model believes to be wrong, if it is not honest.
    """

    classes, fickle = CLASSES, True

    def __init__(self, truth, error, claimed=None, seed=0):
        self.truth, self.error, self.claimed, self.seed, self.fits = truth, error, claimed, seed, 0

    def check(self, classes):
        pass

    def glance(self):
        return self._guess(self.classes, 0)

    def fit(self, classes, sheet, suggestions):
        self.fits += 1
        return self._guess(classes, len(sheet.named))

    def _guess(self, classes, taught):
        generator, rows = (
            np.random.default_rng([self.seed, taught * self.fickle]),
            np.arange(len(self.truth)),
        )
        hardness = generator.exponential(size=len(rows))
        wrong = generator.random(len(rows)) < hardness * self.error(taught)
        doubts = (hardness * (self.claimed or self.error(taught))).clip(0, 0.49)
        labels = (self.truth + wrong) % len(CLASSES)
        probabilities = np.zeros((len(rows), len(classes)), np.float32)
        probabilities[rows, (labels - 1) % len(CLASSES)] = doubts
        probabilities[rows, labels] = 1 - doubts
        return Fit(classes, probabilities)


class MadeUpFolder:
    """`files` gives the number of the picture in each file."""

    def __init__(self, files, error=0.02, claimed=None, seed=0):
        files = list(range(files) if isinstance(files, int) else files)
        self.paths = [f'{place}_of_{number}.jpg' for place, number in enumerate(files)]
        self.fingerprints = [f'{number:064x}' for number in files]
        self.truth = {path: CLASSES[n % 3] for path, n in zip(self.paths, files, strict=True)}
        numbers = np.array(list(dict.fromkeys(files)))
        curve = error if callable(error) else lambda taught: error
        self.learner = MadeUpLearner(numbers % 3, curve, claimed, seed)

    def review(self, target=None, seed=0, **options):
        pictures = Pictures(self.fingerprints)
        return ReviewLoop(self.learner, self.paths, pictures, target, seed, **options)

    def answer(self, review, paths):
        review.answer({path: self.truth[path] for path in paths})

    def finish(self, review, count=10):
        while not review.done:
            self.answer(review, review.ask(count))
        return review

    def accuracy(self, review):
        labels = review.labels()
        return 100 * sum(labels[path] == self.truth[path] for path in labels) / len(labels)
