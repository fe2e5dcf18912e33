"""A report, as the terminal shows it."""

import math
from typing import Any

from scipy.stats import binomtest

from ...evaluation.table import text_table
from ...utils.errors import abridge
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
    if clips := report.get('clips'):
        parts.append(_clips(clips))
    if templates := report.get('templates'):
        best = [f'{weight:.0%} "{text}"' for text, weight in list(templates.items())[:3]]
        parts.append(f'The templates that won: {", ".join(best)}')
    if tower := report.get('tower'):
        parts.append(_tower(tower))
    if taught := report.get('taught'):
        parts.append(f'Images taught: {taught:,}. They keep their labels, and count in no score.')
    if names := report.get('new_classes'):
        parts.append(f'Classes that the table of labels added: {abridge(map(repr, names))}.')
    if 'rejected' in report:
        parts.append(f'Rejected as belonging to no class: {report["rejected"]:,} of {images:,}.')
    if sample := report.get('sample'):
        parts += _sample(sample)
    if uncounted := report.get('sample_after_gap'):
        parts.append(
            f'Answers to the random sample that follow a skipped image: {uncounted:,}. '
            'They count once you answer that image.'
        )
    if review := report.get('review'):
        parts += _review(review)
    if scores := report.get('accuracy'):
        classes = [entry['label'] for entry in report['predicted']]
        parts += [_accuracies(scores), _confusion(scores, classes), _verdict(scores)]
    return '\n\n'.join(parts)


def _clips(clips: list[dict[str, Any]]) -> str:
    rows = [(c['path'], c['label'] or '-', c['frames'], f'{c["share"]:.0%}') for c in clips]
    return _table('Videos', rows, ['video', 'label', 'frames', 'with that label'])


def _tower(tower: dict[str, Any]) -> str:
    tuned = f'tuned on {tower["tuned_on"]:,} images{ENDINGS[tower["outcome"]]}'
    changes = f' The images changed in kind {tower["changes"]:,} times.' if tower['changes'] else ''
    filters = ', '.join(sorted(set(tower['filters'].values())))
    return (
        f'Filters: {filters or "none"}. The tower ran at {tower["side"]} pixels and '
        f'was {tuned if tower["tuned_on"] else "not tuned"}.{changes}'
    )


def _sample(sample: dict[str, Any]) -> list[str]:
    if (images := sample['images']) < FEWEST_CHECKED:
        return [
            f'For the accuracy, check at least the first {FEWEST_CHECKED} of the random sample.'
        ]
    lines = (
        f'Accuracy, from the random sample of {images:,} that you checked: '
        f'{sample["right"] / images:.1%} ({_interval(sample)}).\n'
        f'Zero-shot has {sample["right_zero_shot"] / images:.1%} of them right.'
    )
    if others := sample['without_class']:
        lines += f'\nAnswered with "none of these" or "cannot tell", and so wrong: {others:,}.'
    rows = [
        (entry['label'], entry['checked'], _share(entry['precision']), _share(entry['recall']))
        for entry in sample['classes']
    ]
    title = 'Each class in that sample, in percent with 95% intervals'
    table = _table(title, rows, ['class', 'images', 'precision', 'recall'])
    return [table, lines + _commonest(sample)]


def _share(share: dict[str, float] | None) -> str:
    return '{estimate:.0f} ({low:.0f} to {high:.0f})'.format(**share) if share else '-'


def _review(review: dict[str, Any]) -> list[str]:
    lines = (
        f'With 95% confidence, at least {_at_least(review["bound"], 2)}% of these labels are '
        f'right. The target of {review["target"]:g}% is '
        f'{"reached." if review["reached"] else "not reached: go on with the review."}'
    )
    if unreviewed := review['unreviewed']:
        lines += f'\nImages that the review has not seen, which count as wrong: {unreviewed:,}.'
    rows = [
        (e['label'], e['images'], e['checked'], _at_least(e['precision']), _at_least(e['recall']))
        for e in review['classes']
    ]
    title = 'Lower bounds for each class, in percent'
    table = _table(title, rows, ['class', 'images', 'checked', 'precision', 'recall'])
    return [table, lines + (_commonest(review) if review['reached'] else '')]


def _at_least(bound: float | None, digits: int = 0) -> str:
    """A lower bound is rounded down, so that it stays true."""
    if bound is None:
        return '-'
    return f'{math.floor(round(bound * 10**digits, 6)) / 10**digits:.{digits}f}'


def _commonest(scores: dict[str, Any]) -> str:
    if not (commonest := scores['commonest']) or not commonest['does_as_well']:
        return ''
    return (
        f'\nThat accuracy says little: calling every image {commonest["label"]!r}, the commonest '
        f'class, would score {commonest["share"]:.1f}%.'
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
        f'{_commonest(scores)}'
    )


def _table(title: str, rows: list[Any], header: list[str]) -> str:
    if not rows:
        return f'{title}: none.'
    hidden = len(rows) - MOST_ROWS
    rest = f'\nand {hidden:,} more, which --report writes out.' if hidden > 0 else ''
    return f'{title}:\n{text_table(rows[:MOST_ROWS], header)}{rest}'
