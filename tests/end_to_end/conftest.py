"""What the tests that follow the docs share."""

import pytest
from processes import FORKS


@pytest.fixture(autouse=True)
def _benchmark_in_forks(monkeypatch):
    """A fork has torch imported already. test_benchmark.py starts a process as a user does."""
    monkeypatch.setattr('adaprompt_plugin.experiments.benchmark.timing.PROCESSES', FORKS)
