"""Made-up results, from a real record."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path


def write_run(folder, template, accuracies, changes=None, **fields):
    """`template` with other accuracies, and with `changes` to its dotted settings."""
    record = json.loads(json.dumps(template)) | fields
    del record['checksum']
    (scores,) = record['domains'].values()
    record['domains'] = {name: dict(scores, accuracy=value) for name, value in accuracies.items()}
    record['settings']['data'] = dict.fromkeys(accuracies, 'same')
    for key, value in (changes or {}).items():
        *path, last = key.split('.')
        reduce(getitem, path, record['settings'])[last] = value
    Path(folder).mkdir(parents=True)
    Path(folder, 'results.json').write_text(json.dumps(record))
