from .base import Pool, Stage
from .calibration import Calibration
from .class_means import ClassMeans
from .class_prior import ClassPrior
from .class_shares import ClassShares
from .discriminant import Discriminant
from .doubt import Doubt
from .even_discriminant import EvenDiscriminant
from .local_prior import LocalPrior
from .neighbour_vote import NeighbourVote
from .restraint import Restraint
from .taught_labels import TaughtLabels

__all__ = [
    'Calibration',
    'ClassMeans',
    'ClassPrior',
    'ClassShares',
    'Discriminant',
    'Doubt',
    'EvenDiscriminant',
    'LocalPrior',
    'NeighbourVote',
    'Pool',
    'Restraint',
    'Stage',
    'TaughtLabels',
]
