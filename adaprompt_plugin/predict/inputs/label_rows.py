"""One row of a user's labels, whichever kind of file it came from."""

from typing import NamedTuple

NONE_OF_THESE_LABEL, CANNOT_TELL_LABEL = '(none of these)', '(cannot tell)'


class LabelRow(NamedTuple):
    place: str  # Where it stands, for a message: 'labels.csv, line 3'.
    path: str
    label: str  # Empty if the image has no label yet.
    fingerprint: str = ''  # The SHA-256 of the labelled file, if the table has it.
    sample_order: int | None = None  # The image's position in the random sample.
    new_class: bool = False  # Whether the user added the label's class while reviewing.
