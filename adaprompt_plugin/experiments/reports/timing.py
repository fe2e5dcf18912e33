"""Comparable times for runs of which some encoded the images and others used the cache."""

from collections.abc import Sequence
from statistics import median

from more_itertools import map_reduce

from ...evaluation.record import Record
from ...utils.files import digest

LOADING = 'loading_seconds'  # Only a run that could use the feature cache records this.


class Timing:
    """Charges every run that could use the cache the same time for reading and encoding.

    Args:
        records: The runs that are shown together.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        spared = {_encoder(record) for record in records if record['stored_images']}
        paid = [
            record
            for record in records
            if record.get(LOADING) and not record['stored_images'] and _encoder(record) in spared
        ]
        self._rates = map_reduce(paid, _encoder, lambda r: r[LOADING] / r['images'], median)
        self._all_spared = all(record['stored_images'] == record['images'] for record in records)

    def is_charged(self, record: Record) -> bool:
        return bool(record.get(LOADING)) and _encoder(record) in self._rates

    def seconds(self, record: Record) -> float | None:
        """The run's comparable time, or None if the cache saved it an unknown amount."""
        measured = sum(scores['seconds'] for scores in record['domains'].values())
        if self.is_charged(record):
            own = max(measured - record[LOADING], 0)
            return own + self._rates[_encoder(record)] * record['images']
        return measured if self._all_spared or not record['stored_images'] else None


def _encoder(record: Record) -> str:
    """All that the time to read and encode an image depends on."""
    settings = record['settings']
    tower = [settings.get(key) for key in ('backbone', 'precision', 'fast')]
    return digest([record['hardware'], tower, settings['dataset']['type'], settings['classes']])
