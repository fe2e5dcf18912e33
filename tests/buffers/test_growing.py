"""The buffer of the config `adaprompt`, which goes on growing once it is full."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaprompt_plugin.buffers import ConfidenceBuffer, GrowingBuffer


def fed(buffer, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (count,), generator=generator)
    buffer.add(torch.zeros(count, 2), labels, torch.rand(count, generator=generator))
    return [(sample.label, sample.confidence) for sample in buffer.samples]


@given(st.integers(0, 1000), st.integers(1, 8))
def test_without_growth_it_is_the_papers_buffer(seed, capacity):
    assert fed(GrowingBuffer(capacity, growth=0), 99, seed) == fed(
        ConfidenceBuffer(capacity), 99, seed
    )


def test_it_is_full_as_early_and_then_keeps_a_quarter_of_the_confident_samples():
    assert fed(GrowingBuffer(64, 0), 64) == fed(ConfidenceBuffer(64, 0), 64)
    held = fed(buffer := GrowingBuffer(64, 0.5), 4128)
    assert buffer.full and len(held) == pytest.approx(64 + 2000 / 4, rel=0.1)
    assert min(confidence for _, confidence in held) > 0.5


def test_it_stops_at_sixteen_times_its_capacity():
    assert len(fed(GrowingBuffer(4, 0), 2000)) == 64
