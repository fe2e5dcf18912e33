"""The shipped experiments run to their end, cut down to fit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import opened, picture_widths
from trees import write_imagenet_r, write_tiny_imagenet_c

pytestmark = pytest.mark.slow


def write_low_contrast(yardstick, root, classes):
    source = np.load(yardstick / f'cifar{classes}_test.npz')
    images, labels = source['images'][:16].astype(float), source['labels'][:16]
    faded = [128 + (images - 128) * strength for strength in (0.9, 0.8, 0.7, 0.6, 0.5)]
    (folder := root / f'CIFAR-{classes}-C').mkdir(parents=True)
    np.save(folder / 'contrast.npy', np.concatenate(faded).astype(np.uint8))
    np.save(folder / 'labels.npy', np.tile(labels, 5))


def test_the_paper_draws_every_table_and_figure(adaprompt, yardstick, tmp_path):
    data = tmp_path / 'data'
    write_low_contrast(yardstick, data, 10)
    write_low_contrast(yardstick, data, 100)
    write_tiny_imagenet_c(data, ['contrast'])
    write_imagenet_r(data)
    command = [
        *('sweep', 'paper', '--backbone', f'local-dir:{yardstick}/model', '--seeds', 0),
        *('--corruptions', 'contrast', '--limit', 4, '--cfg-options', 'model.views=4'),
    ]

    outcome = adaprompt(*command, '--workers', 2)

    assert outcome.status == 0, outcome.err
    report = Path('work_dirs/paper/report')
    for part in ('table1', 'table3', 'table4', 'table5', 'table6', 'rq2'):
        for suffix in ('md', 'csv', 'tex'):
            assert list(report.glob(f'{part}*.{suffix}')), (part, suffix)
    for number in (1, 2, 4, 5, 6):
        (pdf,) = report.glob(f'figure{number}*.pdf')
        assert pdf.read_bytes().startswith(b'%PDF') and pdf.with_suffix('.png').exists()
    assert 'feature cache' not in (report / 'table6-1.md').read_text()
    with opened(report / 'index.html') as page:
        assert page.locator('section').count() == 11
        assert [width > 0 for width in picture_widths(page)] == [True] * 5
        text = page.inner_text('body')
        assert 'missing' not in text and 'published' not in text
    assert '[1/' in outcome.out and '[1/' not in adaprompt(*command).out


def test_the_leaderboard_holds_every_method_under_every_protocol(adaprompt, tiny_clip, data_root):
    small = ['--backbone', tiny_clip, '--data-root', data_root, '--corruptions', 'fog']
    fewer = ['--limit', 3, '--cfg-options', 'model.views=4', 'model.steps=1']

    outcome = adaprompt('sweep', 'leaderboard', *small, *fewer, '--workers', 2)

    assert outcome.status == 0, outcome.err
    report = Path('work_dirs/leaderboard/report')
    gains = pd.read_csv(report / 'protocols-gain.csv', index_col=0)
    assert gains.shape == (10, 9) and gains.notna().all(axis=None)
    assert (gains.loc['Zero-shot'] == 0).all()
    cost = pd.read_csv(report / 'cost-cost.csv', index_col=0)
    assert (cost[['ms an image', 'Peak GiB']] > 0).all(axis=None)
    assert (report / 'cost-tradeoff.png').exists() and (report / 'cost-reliability.png').exists()
