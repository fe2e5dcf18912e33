"""The loop of TransCLIP, StatA and MOON: assign the images to a mixture, and then refit it."""

from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from ...ops.neighbours import nearest, undirected
from ..core.base import Method

NEIGHBOURS, REFITS = 3, 10
TEMPERATURE = 50  # The temperature of the mixture's log-likelihoods.
LEAST = 1e-12  # The lower limit of a variance, and of a class's weight.


class Mixture(Protocol):
    def log_likelihood(self, features: Tensor) -> Tensor:
        """The log-likelihood of each image under each class, up to a constant."""


M = TypeVar('M', bound=Mixture)


class Gaussians(NamedTuple):
    means: Tensor  # (classes, dim)
    variances: Tensor  # The same, or anything that broadcasts to it.

    def log_likelihood(self, features: Tensor) -> Tensor:
        variances = self.variances.clamp(min=LEAST).expand_as(self.means)
        squares = features.square() @ (1 / variances).T - 2 * features @ (self.means / variances).T
        return -0.5 * (squares + (self.means.square() / variances + variances.log()).sum(dim=-1))


def scatter(features: Tensor, membership: Tensor, means: Tensor) -> Tensor:
    """Each class's weighted sum of squared distances from its mean, for each dimension."""
    squares = membership.T @ features.square() - 2 * means * (membership.T @ features)
    return squares + membership.sum(dim=0)[:, None] * means.square()


class Transduction(Method, Generic[M]):
    """Fits each batch or set independently of all others. A subclass defines the mixture."""

    fits_at_once = True
    #: A smaller batch gets the zero-shot prediction.
    fewest = NEIGHBOURS + 1
    #: How often the assignment is updated after each fit.
    rounds = 5

    def first_mixture(self, features: Tensor, zero_shot: Tensor) -> M:
        raise NotImplementedError

    def refit(self, features: Tensor, membership: Tensor, first: M) -> M:
        raise NotImplementedError

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        prompted = logits = self.zero_shot(features)
        if len(features) < self.fewest:
            return logits
        cosines, rows = nearest(features, NEIGHBOURS)
        # In float32 the expanded squares would cancel badly.
        graph = undirected(cosines, rows).double() / (2 * rows.shape[1])
        features, logits = features.double(), logits.double()
        mixture = first = self.first_mixture(features, logits.softmax(dim=-1))
        for refits in range(REFITS + 1):
            if refits:
                mixture = self.refit(features, logits.softmax(dim=-1), first)
            evidence = prompted + mixture.log_likelihood(features) / TEMPERATURE
            for _ in range(self.rounds):
                logits = evidence + graph @ logits.softmax(dim=-1)
        self.updates += 1
        return logits.log_softmax(dim=-1).float()

    def fit(self, features: Tensor, batch_size: int = 64, seed: int = 0) -> Tensor:
        """The whole set is one batch."""
        return self.step(features)

    def idle_advice(self) -> str:
        return f'no batch had the {self.fewest} images that it takes.'
