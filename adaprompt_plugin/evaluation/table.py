"""What the terminal shows at the end of a run."""

import math
from collections.abc import Sequence

from tabulate import tabulate

from .record import Record


def text_table(rows: Sequence[Sequence[object]], header: Sequence[str]) -> str:
    """Align names to the left and numbers to the right, without reformatting them."""
    alignment = ['left'] + ['right'] * (len(header) - 1)
    return tabulate(rows, header, disable_numparse=True, colalign=alignment)


def results_table(record: Record) -> str:
    open_set = ['auroc'] if 'auroc' in record else []
    rows = [
        (
            name,
            f'{scores["accuracy_before"]:.2f}',
            f'{scores["accuracy"]:.2f}',
            f'{scores["accuracy"] - scores["accuracy_before"]:+.2f}',
            f'{scores["calibration_error"]:.2f}',
            *(f'{scores.get(key, math.nan):.2f}' for key in open_set),
            scores['images'],
            scores['updates'],
        )
        for name, scores in [*record['domains'].items(), ('mean', record)]
    ]
    rows[-1] = (*rows[-1][:-2], '', '')
    settings = record['settings']
    dataset = settings['dataset']
    severity = '' if settings['protocol']['gradual'] else dataset.get('severity', '')
    header = ['domain', 'before', 'after', 'gain', 'ECE', *map(str.upper, open_set)]
    return (
        f'{settings["method"].get("type")} on {dataset["type"]}'
        f'{severity and f", severity {severity}"}, protocol {settings["protocol"]["name"]}, '
        f'seed {settings["seed"]}. Accuracy in percent.\n'
        f'Backbone: {settings["backbone"]["name"]}\n\n'
        + text_table(rows, [*header, 'images', 'updates'])
        + f'\n\nMean per-class accuracy {record["mean_class_accuracy"]:.2f}. '
        f'Worst domain: {record["worst_domain"]}.'
    )
