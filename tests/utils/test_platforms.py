"""Other systems and processors, as far as Linux on x86 can stand in for them."""

import subprocess
import sys

import pytest
import torch
from photos import write_photos

from adaprompt_plugin.experiments.sweeps import local
from adaprompt_plugin.utils import devices

# The libraries are imported first, since each has its own way on the real system.
AS_ON_WINDOWS = """
import ctypes, importlib, os, pkgutil, platform, signal, sys, types
import filelock, matplotlib.figure, mmpretrain.models, open_clip, pandas, scipy.stats, submitit
import flask, waitress

def no_library(name, *args, load=ctypes.CDLL, **kwargs):
    if name is None:
        raise TypeError("argument of type 'NoneType' is not iterable")
    return load(name, *args, **kwargs)

ctypes.CDLL = no_library
memory = types.SimpleNamespace(memory_info=lambda: types.SimpleNamespace(peak_wset=123))
sys.modules.update(dict.fromkeys(['fcntl', 'grp', 'pwd', 'resource']))
del signal.SIGHUP, signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2
del os.chown, os.fchmod, os.fork, os.getegid, os.geteuid, os.getuid, os.sched_getaffinity
platform.system = lambda: 'Windows'
real, sys.platform = sys.platform, 'win32'
import adaprompt_plugin
for module in pkgutil.walk_packages(adaprompt_plugin.__path__, 'adaprompt_plugin.'):
    if '.configs' not in module.name:
        importlib.import_module(module.name)
sys.platform = real
for name, module in list(sys.modules.items()):
    if name.startswith('adaprompt_') and hasattr(module, 'sys'):
        module.sys = types.SimpleNamespace(**dict(vars(sys), platform='win32'))
sys.modules['psutil'] = types.SimpleNamespace(Process=lambda: memory)

from adaprompt_cli import main
backbone, data = sys.argv[1:]
assert not main(['predict', 'photos', '--class-folders', '--backbone', backbone, '--out', 'p.csv'])
assert not main(['test', 'tda_cifar10c', '--backbone', backbone, '--data-root', data,
                 '--corruptions', 'fog', '--work-dir', 'run'])
assert '"peak_memory": 123' in open('run/results.json').read()
"""


def test_the_commands_run_without_what_windows_lacks(tmp_path, tiny_clip, data_root):
    write_photos(tmp_path / 'photos')
    command = [sys.executable, '-c', AS_ON_WINDOWS, tiny_clip, data_root]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_workers_are_spawned_where_they_cannot_be_forked(monkeypatch):
    monkeypatch.setattr('multiprocessing.get_all_start_methods', lambda: ['spawn'])
    assert local._context().get_start_method() == 'spawn'


@pytest.mark.parametrize(
    ('machine', 'onednn_says', 'expected'),
    [('aarch64', True, True), ('aarch64', False, False), ('x86_64', True, False)],
)
def test_bfloat16_is_found_on_arm_and_not_emulated_on_x86(
    monkeypatch, machine, onednn_says, expected
):
    monkeypatch.setattr('platform.machine', lambda: machine)
    monkeypatch.setattr(torch.ops.mkldnn, '_is_mkldnn_bf16_supported', lambda: onednn_says)
    for name in ('_is_avx512_bf16_supported', '_is_amx_tile_supported'):
        monkeypatch.setattr(torch.cpu, name, lambda: False)
    assert devices.cpu_has_bfloat16() is expected


@pytest.mark.skipif(sys.platform != 'linux', reason='only Linux can reset the peak')
def test_an_earlier_runs_peak_memory_can_be_forgotten():
    cpu = torch.device('cpu')
    devices.forget_peak_memory()
    before = devices.peak_memory(cpu)
    torch.ones(2**27).sum()
    assert devices.peak_memory(cpu) > before + 2**28
    devices.forget_peak_memory()
    assert devices.peak_memory(cpu) < before + 2**28
