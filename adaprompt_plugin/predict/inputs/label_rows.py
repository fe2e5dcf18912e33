"""One row of a user's labels, whichever kind of file it came from."""

from typing import NamedTuple


class LabelRow(NamedTuple):
    place: str  # Where it stands, for a message: 'labels.csv, line 3'.
    path: str
    label: str  # Empty if the image has no label yet.
    fingerprint: str = ''  # The SHA-256 of the labelled file, if the table has it.
    sample_order: int | None = None  # The image's position in the random sample.
