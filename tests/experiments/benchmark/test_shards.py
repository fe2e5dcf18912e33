"""The benchmark of archives runs and reports."""

import re

from adaprompt_plugin.experiments.benchmark import shards


def test_each_kind_of_archive_gets_a_ratio_for_both_tasks(tiny_clip, monkeypatch):
    monkeypatch.setattr(shards, 'SHARDS', 2)
    monkeypatch.setattr(shards, 'SHARD', 2)
    report = shards.report(dict(type='OpenCLIP', name=tiny_clip), rounds=1)
    assert len(re.findall(r'\d\.\d\d \(', report)) == 2 * 3
