"""A caption that says what was measured, on which data and with which weights."""

from collections.abc import Iterable, Sequence

from ...utils.errors import abridge
from .results import Entry
from .titles import backbone_title, data_title, dataset_title, weights_title

# These options of a condition name the data or the weights, or do not change the result.
SAID_OTHERWISE = ('data_root ', 'pretrained ', 'download ', 'store_features ')


def caption(subject: str, condition: str, entries: Sequence[Entry]) -> str:
    """Such as 'Accuracy (%) on CIFAR-10-C with ViT-B-16 (openai): severity 5'."""
    records = [record for entry in entries for record in entry.records]
    if not records:
        return ': '.join(filter(None, [subject, condition]))
    settings = [record['settings'] for record in records]
    data = _listed(map(data_title, records))
    weights = _listed(weights_title(own['backbone']) for own in settings)
    named = {_letters(dataset_title(own['dataset']['type'])) for own in settings}
    named |= {_letters(backbone_title(own['backbone']['name'])) for own in settings}
    rest = [
        phrase.replace('batch_size ', 'batch size ')
        for phrase in condition.split(', ')
        if _letters(phrase) not in named and not phrase.startswith(SAID_OTHERWISE)
    ]
    return ': '.join(filter(None, [f'{subject} on {data} with {weights}', ', '.join(rest)]))


def _listed(titles: Iterable[str]) -> str:
    return abridge(dict.fromkeys(titles), 4)


def _letters(name: str) -> str:
    """The config `domain_folders` and the type `DomainFolders` are the same."""
    return name.replace('_', '').lower()
