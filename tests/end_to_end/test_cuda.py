"""A real GPU gives what the CPU gives. Without one, test_simulated_cuda.py runs."""

import pytest
import torch

from adaprompt_plugin.experiments.benchmark.gpu.checks import CHECKS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA device')


@pytest.mark.parametrize('check', CHECKS.values(), ids=lambda check: check.__name__)
def test_each_check_of_the_gpu_report_passes(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check()
