"""A report, as the terminal shows it."""

from typing import Any

from scipy.stats import binomtest

from ...evaluation.table import text_table
from .report import Report

MOST_ROWS, MOST_COLUMNS = 30, 15
FEWEST_CHECKED = 10
ENDINGS = {
    None: '',
    'budget': ', until the budget was spent',
    'no gain': ', until that changed little',
    'harm': ', until that did harm and was taken back',
}


def summarise(report: Report) -> str:
    images, predicted = report['images'], report['predicted']
    if len(predicted) > MOST_ROWS:
        predicted = sorted(predicted, key=lambda entry: -entry['adapted'])
    rows = [(entry['label'], entry['zero_shot'], entry['adapted']) for entry in predicted]
    parts = [
        _table('Images per predicted class', rows, ['class', 'zero-shot', 'adapted']),
        f'Adapting changed {report["changed"]:,} of {images:,} predictions '
        f'({report["changed"] / images:.1%}).',
    ]
    if templates := report.get('templates'):
        best = [f'{weight:.0%} "{text}"' for text, weight in list(templates.items())[:3]]
        parts.append(f'The templates that won: {", ".join(best)}')
    if tower := report.get('tower'):
        parts.append(_tower(tower))
    if taught := report.get('taught'):
        parts.append(f'Images taught: {taught:,}. They keep their labels, and count in no score.')
    if 'rejected' in report:
        parts.append(f'Rejected as belonging to no class: {report["rejected"]:,} of {images:,}.')
    if sample := report.get('sample'):
        parts.append(_sample(sample))
    if scores := report.get('accuracy'):
        classes = [entry['label'] for entry in report['predicted']]
        parts += [_accuracies(scores), _confusion(scores, classes), _verdict(scores)]
    return '\n\n'.join(parts)


def _tower(tower: dict[str, Any]) -> str:
    tuned = f'tuned on {tower["tuned_on"]:,} images{ENDINGS[tower["outcome"]]}'
    changes = f' The images changed in kind {tower["changes"]:,} times.' if tower['changes'] else ''
    return (
        f'Filter: {tower["filter"] or "none"}. The tower ran at {tower["side"]} pixels and '
        f'was {tuned if tower["tuned_on"] else "not tuned"}.{changes}'
    )


def _sample(sample: dict[str, Any]) -> str:
    if sample['images'] < FEWEST_CHECKED:
        return f'For the accuracy, check at least the first {FEWEST_CHECKED} of the random sample.'
    return (
        f'Accuracy, from the random sample of {sample["images"]:,} that you checked: '
        f'{sample["right"] / sample["images"]:.1%} ({_interval(sample)}). '
        f'Zero-shot has {sample["right_zero_shot"] / sample["images"]:.1%} of them right.'
    )


def _interval(scores: dict[str, Any]) -> str:
    return '95% interval: {:.1f} to {:.1f}'.format(*scores['interval'])


def _accuracies(scores: dict[str, Any]) -> str:
    entries = scores['classes']
    if len(entries) > MOST_ROWS:
        entries = sorted(entries, key=lambda entry: -abs(entry['adapted'] - entry['zero_shot']))
    rows = [
        (
            entry['label'],
            entry['images'],
            f'{entry["zero_shot"]:.1f}',
            f'{entry["adapted"]:.1f}',
            f'{entry["adapted"] - entry["zero_shot"]:+.1f}',
        )
        for entry in entries
    ]
    return _table('Accuracy in percent', rows, ['class', 'images', 'zero-shot', 'adapted', 'gain'])


def _confusion(scores: dict[str, Any], classes: list[str]) -> str:
    counts = {(e['label'], e['predicted']): e['images'] for e in scores['confusion']}
    if len(classes) > MOST_COLUMNS:
        mistakes = [(*pair, images) for pair, images in counts.items() if pair[0] != pair[1]]
        mistakes.sort(key=lambda mistake: -mistake[2])
        return _table('Commonest confusions', mistakes, ['class', 'predicted as', 'images'])
    rows = [
        (f'{number} {true}', *(counts.get((true, predicted), 0) for predicted in classes))
        for number, true in enumerate(classes, 1)
    ]
    numbers = [str(number) for number in range(1, len(classes) + 1)]
    return _table('Confusion matrix (columns are predictions)', rows, ['true class', *numbers])


def _verdict(scores: dict[str, Any]) -> str:
    corrected, spoilt = scores['corrected'], scores['spoilt']
    # This is McNemar's exact test, at the 5% level.
    if corrected == spoilt or binomtest(corrected, corrected + spoilt).pvalue > 0.05:
        verdict = 'These labels show no difference beyond chance'
    else:
        verdict = f'Adapting {"helps" if corrected > spoilt else "hurts"} here'
    return (
        f'On {scores["images"]:,} labelled images: zero-shot {scores["zero_shot"]:.2f}%, '
        f'adapted {scores["adapted"]:.2f}%.\n'
        f'{verdict}: of the predictions, {corrected:,} became right and {spoilt:,} wrong.\n'
        f'If they are a random sample, the adapted accuracy has the {_interval(scores)}.'
    )


def _table(title: str, rows: list[Any], header: list[str]) -> str:
    if not rows:
        return f'{title}: none.'
    hidden = len(rows) - MOST_ROWS
    rest = f'\nand {hidden:,} more, which --report writes out.' if hidden > 0 else ''
    return f'{title}:\n{text_table(rows[:MOST_ROWS], header)}{rest}'
