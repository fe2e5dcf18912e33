"""The names that a part's `show` can hold."""

from collections.abc import Callable, Iterable

from . import figures, tables
from .cells import Section

View = Callable[[Section], Iterable[tables.Table | figures.Picture]]

VIEWS: dict[str, View] = dict(
    summary=tables.summary,
    domains=tables.domains,
    gain=tables.gain,
    calibration=tables.metric('calibration_error', 'Expected calibration error (%)'),
    class_accuracy=tables.metric('mean_class_accuracy', 'Mean per-class accuracy (%)'),
    worst_domain=tables.metric('worst_domain_accuracy', 'Accuracy on the worst domain (%)'),
    cost=tables.cost,
    against_mean=figures.against_mean,
    against_baseline=figures.against_baseline,
    curve=figures.curve,
    running=figures.running,
    reliability=figures.reliability,
    tradeoff=figures.tradeoff,
)
