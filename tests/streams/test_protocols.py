"""Which images a protocol plays, and in which order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small import EAGER

from adaprompt_plugin import UserError
from adaprompt_plugin.config.loading import read_config, shipped
from adaprompt_plugin.datasets import CIFAR10C, Domain
from adaprompt_plugin.datasets.base import DomainDataset
from adaprompt_plugin.streams import StreamSampler
from adaprompt_plugin.streams.protocol import Protocol

CLASSES = list('abcde')
LABELS = st.lists(st.integers(0, 4), min_size=1, max_size=40)
SEEDS = st.integers(0, 2**32 - 1)
LIMITS = st.none() | st.integers(1, 50)


def domains_of(*label_lists):
    return [Domain(f'd{i}', None, np.array(labels)) for i, labels in enumerate(label_lists)]


def play(domains, seed=0, shuffle=True, classes_=CLASSES, **options):
    order = StreamSampler(None, shuffle, seed).order(domains)
    segments = Protocol(**options).segments(domains, classes_, seed, order)
    return {name: list(map(tuple, rows.tolist())) for name, rows in segments.items()}


@given(
    st.lists(LABELS, min_size=1, max_size=3),
    SEEDS,
    st.booleans(),
    st.sampled_from(['as_is', 'class_sorted', 'dirichlet']),
    st.sampled_from([1e-4, 0.1, 100]),
)
def test_each_image_comes_once_with_its_label_and_the_seed_repeats_it(
    labels, seed, mixed, order, concentration
):
    options = dict(mixed=mixed, order=order, concentration=concentration)
    segments = play(domains_of(*labels), seed, **options)
    expected = [(d, row, label) for d, own in enumerate(labels) for row, label in enumerate(own)]
    assert sorted(sample for rows in segments.values() for sample in rows) == expected
    assert len(segments) == (1 if mixed else len(labels))
    assert segments == play(domains_of(*labels), seed, **options)


@given(LABELS, LABELS, SEEDS, LIMITS)
def test_a_domains_order_ignores_the_others_and_a_limit_takes_its_start(one, other, seed, limit):
    domains = domains_of(one, other)
    alone, together = play(domains[1:], seed)['d1'], play(domains, seed, limit=limit)['d1']
    assert [sample[1:] for sample in together] == [sample[1:] for sample in alone][:limit]


def test_the_seed_shuffles_unless_file_order_is_chosen():
    domains = domains_of([0] * 30)
    in_order = [(0, row, 0) for row in range(30)]
    assert play(domains, 1, shuffle=False)['d0'] == in_order
    assert in_order != play(domains, 0)['d0'] != play(domains, 1)['d0']


@given(LABELS, SEEDS, LIMITS)
def test_class_sorted_is_a_stable_sort_of_the_same_images(labels, seed, limit):
    shuffled = play(domains_of(labels), seed, limit=limit)['d0']
    expected = sorted(shuffled, key=lambda sample: sample[2])
    assert play(domains_of(labels), seed, limit=limit, order='class_sorted')['d0'] == expected


@given(SEEDS, st.integers(1, 5))
def test_few_classes_are_the_same_in_every_domain_and_fill_the_limit(seed, count):
    segments = play(domains_of(*[list(range(5)) * 6] * 2), seed, classes=count)
    one, other = ({label for *_, label in rows} for rows in segments.values())
    assert one == other and len(one) == count
    assert len(play(domains_of(list(range(5)) * 6), seed, classes=count, limit=6)['d0']) == 6


def test_classes_may_be_named():
    assert play(domains_of([0, 1, 2, 1]), shuffle=False, classes=['c', 'a'])['d0'] == [
        (0, 0, 0),
        (0, 2, 2),
    ]


def test_mixed_interleaves_the_domains_even_in_file_order():
    domain = np.array(play(domains_of([0] * 100, [0] * 100), shuffle=False, mixed=True)['mixed'])[
        :, 0
    ]
    assert 70 < np.count_nonzero(np.diff(domain)) < 130


def test_a_lower_concentration_skews_each_stretch_of_the_stream_more():
    def share_of_the_commonest(**options):
        labels = np.array(play(domains_of(list(range(5)) * 400), **options)['d0'])[:, 2]
        return np.mean([np.bincount(stretch).max() / 200 for stretch in labels.reshape(-1, 200)])

    low, high = (share_of_the_commonest(order='dirichlet', concentration=c) for c in (0.01, 100))
    assert low > 0.7 > 0.5 > high > share_of_the_commonest()


def test_gradual_goes_up_and_down_the_severities(data_root):
    domains = Protocol(gradual=True).domains(CIFAR10C(data_root, ['fog', 'snow']))
    assert len({domain.name for domain in domains}) == 18
    snow = np.load(data_root / 'CIFAR-10-C/snow.npy').reshape(5, 40, 32, 32, 3)
    for domain, severity in zip(domains[9:], [1, 2, 3, 4, 5, 4, 3, 2, 1], strict=True):
        assert np.array_equal(domain.images, snow[severity - 1])


@pytest.mark.parametrize('name', shipped('_base_/protocols'))
def test_a_shipped_protocol_goes_by_the_name_of_its_file(name):
    assert Protocol(**read_config(name, '_base_/protocols').protocol).name == name


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(order='sorted'), "Did you mean 'class_sorted'"),
        (dict(limit=0), 'limit must be'),
        (dict(batch_size=-1), 'batch_size must be'),
        (dict(concentration=0), 'concentration must be'),
        (dict(concentration='low'), 'concentration must be'),
        (dict(reset='never'), 'reset must be True or False'),
        (dict(classes=0), 'classes must be'),
        (dict(classes=2.5), 'classes must be'),
        (dict(classes=6), 'there are only 5'),
        (dict(classes=['z']), "Unknown class 'z'"),
        (dict(classes=['e']), 'd0 has no image of the chosen classes'),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        play(domains_of([0, 1]), **options)


def test_a_label_without_a_class_is_refused_rather_than_dropped():
    dataset = DomainDataset()
    dataset.classes, dataset.domains = CLASSES, domains_of([0, 5])
    with pytest.raises(UserError, match='d0 has the label 5, but there are 5 class names'):
        Protocol().domains(dataset)


def test_after_a_reset_a_domain_scores_as_it_does_alone_and_the_record_tells(run):
    def snow(*flags):
        results = run('adaprompt_cifar10c', '--limit', 20, *flags, *EAGER)
        return results['settings']['protocol'], results['predictions']['confidence'][-20:].tolist()

    _, alone = snow('--corruptions', 'snow')
    reset, after_reset = snow('--corruptions', 'fog', 'snow')
    continual, carried_on = snow('--corruptions', 'fog', 'snow', '--protocol', 'continual')
    assert alone == after_reset != carried_on
    assert (reset['name'], reset['reset']) == ('reset', True)
    assert (continual['name'], continual['reset']) == ('continual', False)


def test_protocols_combine_in_a_run_and_each_domain_is_still_scored(run):
    protocols = ['--protocol', 'mixed', 'class_sorted', 'few_classes', 'batch_size_1']
    flags = ['--corruptions', 'fog', 'snow', '--batch-size', 1, *EAGER, 'model.buffer.capacity=1']
    results = run('adaprompt_cifar10c', *protocols, *flags)
    assert results['settings']['protocol']['name'] == 'mixed+class_sorted+few_classes+batch_size_1'
    assert [scores['images'] for scores in results['domains'].values()] == [12, 12]
    assert results['updates'] == 24
    assert (np.diff(results['predictions']['label']) >= 0).all()
    assert len(results['settings']['classes']) == 10


def test_a_gradual_run_scores_every_step(run):
    results = run('zeroshot_cifar10c', '--protocol', 'gradual', '--limit', 4)
    assert list(results['domains'])[3:6] == ['fog@4', 'fog@5', 'fog@4_down']
    assert results['images'] == 36 and 'severity' not in results['out']
