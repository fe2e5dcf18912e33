"""The benchmark runs and reports. How fast anything is, no test decides."""

import re
from types import SimpleNamespace

import pytest
import torch
from processes import FORKS

from adaprompt_plugin.experiments.benchmark import fitting, suite, timing

RATIO = r'(\d+\.\d+) \((\d+\.\d+) to (\d+\.\d+)\)'


@pytest.mark.slow
def test_it_prints_ratios_with_their_spread(adaprompt, tiny_clip, monkeypatch):
    monkeypatch.setattr(timing, 'PROCESSES', FORKS)  # The next test starts them as a user does.
    flags = ['--classes', 10, '--rounds', 2, '--batches', 2, '--only', 'classes', 'stored']
    methods = ['--methods', 'adaprompt', 'adaprompt_plus']
    outcome = adaprompt('benchmark', '--backbone', tiny_clip, *methods, *flags, 'workers')

    assert outcome.status == 0, outcome.err
    ratios = [tuple(map(float, found)) for found in re.findall(RATIO, outcome.out)]
    assert len(ratios) == 4
    assert all(0 < lowest <= median <= highest for median, lowest, highest in ratios)
    (row,) = [line for line in outcome.out.splitlines() if line.startswith('adaprompt ')]
    assert sum(map(float, re.findall(r'(\S+)%', row))) == pytest.approx(100, abs=0.2)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason='the peer runs on a CPU')
def test_fast_stands_beside_a_peer_and_a_plain_script(adaprompt, tiny_clip, monkeypatch):
    def only_the_rounds_in_a_new_process(function, *args):
        if function is timing.time_rounds:  # It takes what the other steps give.
            return timing.in_new_process(function, *args)
        return function(*args)

    monkeypatch.setattr(suite, 'in_new_process', only_the_rounds_in_a_new_process)
    flags = ['--classes', 10, '--rounds', 1, '--photos', 2, '--only', 'fast', 'photos']
    outcome = adaprompt('benchmark', '--backbone', tiny_clip, '--methods', 'auto', *flags)

    assert outcome.status == 0, outcome.err
    assert len(re.findall(RATIO, outcome.out)) == 3
    assert re.search(r'^auto +10 +ONNX Runtime (int8|float32)', outcome.out, re.MULTILINE)
    assert 'Our tower: ' in outcome.out and '2 JPEGs of 12 megapixels' in outcome.out


@pytest.mark.slow
def test_a_review_and_a_fit_are_timed_on_cached_features(adaprompt, tiny_clip, monkeypatch):
    monkeypatch.setattr(timing, 'PROCESSES', FORKS)
    monkeypatch.setattr(fitting, 'SIZES', [(2, 10)])
    flags = '--only', 'review', 'fit', '--images', 400
    outcome = adaprompt('benchmark', '--backbone', tiny_clip, *flags)

    assert outcome.status == 0, outcome.err
    assert 'A review of 400 encoded images of 100 classes' in outcome.out
    assert re.search(f'fits of {RATIO} s', outcome.out)
    assert re.search(r'^800 +10 +\d+ +[\d.]+% +\d\.\d\d$', outcome.out, re.MULTILINE)


@pytest.mark.skipif(torch.cuda.is_available(), reason='the benchmark would time the GPU')
@pytest.mark.parametrize('capable', [True, False])
def test_amp_is_set_against_both_precisions_or_not_timed(
    adaprompt, tiny_clip, monkeypatch, capable
):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: capable)
    monkeypatch.setattr(suite, 'in_new_process', lambda f, *a: f(*a))
    outcome = adaprompt('benchmark', '--backbone', tiny_clip, '--only', 'amp', '--rounds', 2)

    assert outcome.status == 0, outcome.err
    rivals = re.findall(r'^adaprompt +10 +(\w+), \d+ +\d', outcome.out, re.MULTILINE)
    assert rivals == (['float32', 'bfloat16'] if capable else [])
    assert ('was not timed' in outcome.out) != capable


def test_timers_see_the_work_that_a_gpu_has_only_been_handed(monkeypatch):
    """On a made-up clock: a batch takes the GPU 3 seconds to encode, and the host 1 to adapt on."""
    clock = SimpleNamespace(now=0, queued=0)

    def synchronize(_device):
        clock.now, clock.queued = clock.now + clock.queued, 0

    class Backbone(torch.nn.Module):
        device = torch.device('cuda')

        def forward(self):
            clock.queued += 3

    monkeypatch.setattr(torch.cuda, 'synchronize', synchronize)
    monkeypatch.setattr(timing, 'time', SimpleNamespace(perf_counter=lambda: clock.now))
    loader = SimpleNamespace(seconds=dict(data=0, encode=0))
    model = SimpleNamespace(backbone=Backbone(), stage_chain=None)
    runner = SimpleNamespace(model=model, test_loop=SimpleNamespace(dataloader=loader))
    watch = timing.Stopwatch(rounds=2, batches=5, lead_in=1, chunks={}, bare_images=0)
    for batch in range(1 + 3 * 6):
        started = clock.now
        model.backbone()
        loader.seconds['encode'] += clock.now - started
        clock.now += 1
        watch.after_test_iter(runner, batch)

    assert watch.ours == [4 / timing.BATCH] * 2
    assert watch.spent.tolist() == [20, 0, 15]


@pytest.mark.parametrize(
    ('flags', 'expected'),
    [
        (['--classes', 5000], '2 to 1000 classes'),
        (['--methods', 'adapromt'], "Did you mean 'adaprompt_cifar10c'?"),
        (['--backbone', 'ViT-B-17'], 'Unknown backbone'),
        (['--rounds', 0], '--rounds must be'),
    ],
)
def test_a_mistake_is_refused_before_any_timing(adaprompt, flags, expected):
    assert expected in adaprompt('benchmark', *flags).refusal
