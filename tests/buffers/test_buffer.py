"""ConfidenceBuffer against the paper's Algorithm 1, written out line by line."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adaprompt_plugin import BUFFERS, UserError

# Few values, each exact in float32, so that ties and the threshold itself come up often.
LEVELS = st.sampled_from([0.25, 0.5, 0.625, 0.75, 0.875])
STREAMS = st.lists(st.tuples(st.integers(0, 3), LEVELS), min_size=10, max_size=60)
CAPACITIES = st.integers(1, 8)


def make(**options):
    return BUFFERS.build(dict(type='ConfidenceBuffer', **options))


def feed(buffer, stream, batch_size=1, start=0):
    """Each sample's feature is its place in the stream."""
    for first in range(start, len(stream), batch_size):
        labels, confidences = zip(*stream[first : first + batch_size], strict=True)
        places = torch.arange(first, first + len(labels)).float()[:, None]
        buffer.add(places, torch.tensor(labels), torch.tensor(confidences))
    return [(int(s.feature), s.label, s.confidence) for s in buffer.samples]


def algorithm_1(stream, capacity, tau, replace_ties):
    buffer, draw = [], random.Random(1)
    for x, (y, c) in enumerate(stream):
        if c > tau:
            if len(buffer) < capacity:
                buffer.append((x, y, c))
            else:
                labels = [label for _, label, _ in buffer]
                most = max(map(labels.count, labels))
                majority = [k for k in range(4) if labels.count(k) == most]
                k = y if y in majority else draw.choice(majority)
                c_j, x_j = min((conf, place) for place, label, conf in buffer if label == k)
                if y not in majority or c_j < c or (replace_ties and c_j == c):
                    buffer.remove((x_j, k, c_j))
                    buffer.append((x, y, c))
    return buffer


@settings(max_examples=200)
@given(STREAMS, CAPACITIES, LEVELS, st.booleans(), st.integers(1, 20))
def test_it_is_algorithm_1_at_any_batch_size(stream, capacity, tau, replace_ties, batch_size):
    buffer = make(capacity=capacity, threshold=tau, replace_ties=replace_ties)
    assert feed(buffer, stream, batch_size) == algorithm_1(stream, capacity, tau, replace_ties)


@given(STREAMS, CAPACITIES)
def test_it_fills_and_then_never_grows_less_balanced(stream, capacity):
    buffer, largest = make(capacity=capacity, threshold=0.5), capacity
    for seen in range(1, len(stream) + 1):
        kept = feed(buffer, stream[:seen], start=seen - 1)
        assert len(kept) == min(capacity, sum(c > 0.5 for _, c in stream[:seen]))
        if buffer.full:
            now = max(Counter(label for _, label, _ in kept).values())
            assert now <= largest
            largest = now


@given(STREAMS, CAPACITIES, st.integers(0, 10))
def test_saving_and_resetting_cover_the_generator(stream, capacity, cut):
    first, second = (make(capacity=capacity, threshold=0.25) for _ in range(2))
    expected = feed(first, stream)
    first.reset()
    feed(first, stream[:cut])
    second.load_state_dict(first.state_dict())
    assert feed(second, stream, start=cut) == feed(first, stream, start=cut) == expected


def test_a_smaller_buffer_takes_the_newest_of_a_saved_one():
    large, small = make(capacity=4), make(capacity=2)
    kept = feed(large, [(0, 0.75), (1, 0.75), (2, 0.75), (3, 0.75)])
    small.load_state_dict(large.state_dict())
    assert feed(small, []) == kept[2:]


def test_it_leaves_the_global_generator_alone():
    before = random.getstate()
    feed(make(capacity=2), [(0, 0.75), (1, 0.75), (2, 0.75), (3, 0.75)])
    assert random.getstate() == before


def test_values_that_are_not_finite_stay_out():
    buffer = make()
    features = torch.tensor([[torch.nan], [torch.inf], [2.0], [3.0], [4.0]])
    buffer.add(features, torch.arange(5), torch.tensor([0.9, 0.9, torch.nan, torch.inf, 0.9]))
    assert buffer.contents()[1].tolist() == [4]


def test_it_keeps_copies_without_gradients():
    buffer, features = make(), torch.ones(1, 2, requires_grad=True)
    buffer.add(features, torch.tensor([0]), torch.tensor([0.9]))
    features.data.zero_()
    stored, _ = buffer.contents()
    assert stored.tolist() == [[1, 1]] and not stored.requires_grad


@pytest.mark.parametrize(
    ('key', 'value'), [('capacity', 0), ('capacity', 2.5), ('threshold', 70), ('threshold', 'high')]
)
def test_impossible_settings_are_refused(key, value):
    with pytest.raises(UserError, match=key):
        make(**{key: value})
