"""A one-node Slurm on loopback, from Debian's slurmctld, slurmd, slurm-client and munge.

PYTEST_DONT_REWRITE: tests import this module before pytest loads it as a plugin.
"""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from processes import free_port
from trouble import wait_for

PARTITION = 'main'
SEARCH_PATH = os.pathsep.join([os.environ.get('PATH', os.defpath), '/usr/sbin'])


def obstacle():
    """Why Slurm cannot be started here, if it cannot."""
    programs = ('munged', 'slurmctld', 'slurmd', 'sbatch')
    if missing := [name for name in programs if not shutil.which(name, path=SEARCH_PATH)]:
        return f'needs Slurm (no {missing[0]}): apt install slurmctld slurmd slurm-client munge'
    if os.geteuid() != 0:
        return 'needs root, to start Slurm'
    try:
        address = socket.gethostbyname(socket.gethostname())
    except OSError:
        address = 'nothing'
    if not address.startswith('127.'):  # Slurm's daemons listen on the host name's address.
        return f'needs a host name that resolves to loopback, not to {address}'
    return None


def configuration(folder):
    host = socket.gethostname().split('.')[0]
    address = socket.gethostbyname(socket.gethostname())
    controller_port = node_port = free_port()
    while node_port == controller_port:
        node_port = free_port()
    settings = dict(
        ClusterName='tests',
        SlurmUser='root',
        AuthInfo=f'socket={folder}/munge',
        CommunicationParameters='NoInAddrAny,NoCtldInAddrAny',
        SlurmctldHost=f'{host}({address})',
        SlurmctldPort=controller_port,
        SlurmctldPidFile=folder / 'controller.pid',
        StateSaveLocation=folder,
        SlurmdPort=node_port,
        SlurmdPidFile=folder / 'node.pid',
        SlurmdSpoolDir=folder / 'node',
        SlurmdParameters='config_overrides',  # The node claims more than a small machine has.
        ProctrackType='proctrack/linuxproc',  # No cgroups are needed.
        SelectType='select/cons_tres',
        SelectTypeParameters='CR_CPU',
        SchedulerParameters='batch_sched_delay=0,sched_interval=1',
        MessageTimeout=60,  # For a loaded machine.
        NodeName=f'{host} NodeAddr={address} CPUs=16 RealMemory=65536',
        PartitionName=f'{PARTITION} Nodes={host} Default=YES',
    )
    return ''.join(f'{key}={value}\n' for key, value in settings.items())


class LocalSlurm:
    def __init__(self, folder):
        self.folder = folder
        # Inside a real job, these would point the commands at the real cluster.
        foreign = ('SLURM', 'SBATCH_', 'SRUN_', 'SQUEUE_', 'SINFO_', 'SCANCEL_')
        self.foreign = [name for name in os.environ if name.startswith(foreign)]
        self.env = {name: value for name, value in os.environ.items() if name not in self.foreign}
        self.env.update(PATH=SEARCH_PATH, SLURM_CONF=str(folder / 'slurm.conf'))
        self._daemons = {}

    def run(self, *command):
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, f'{command}: {done.stderr}'
        return done.stdout.strip()

    def queue(self):
        """The state of each job or array task that has not ended."""
        lines = self.run('squeue', '--noheader', '--array', '--format=%i %T').splitlines()
        return dict(map(str.split, lines))

    def job(self, job_id):
        words = self.run('scontrol', '--oneliner', 'show', 'job', job_id).split()
        return dict(word.split('=', 1) for word in words if '=' in word)

    def wait_until_empty(self):
        wait_for(lambda: not self.queue(), 'the queue to empty')

    def wait_until_requeued(self, job_id):
        wait_for(lambda: self.queue().get(job_id) in ('PENDING', None), f'{job_id} to stop')
        assert job_id in self.queue(), f'{job_id} ended, and was not requeued.'

    def start_soon(self, job_id):
        """Slurm holds a requeued job back for two minutes."""
        self.run('scontrol', 'update', f'JobId={job_id}', 'StartTime=now+2')

    def cancel_all(self):
        self.run('scancel', f'--partition={PARTITION}')
        self.wait_until_empty()

    @contextmanager
    def running(self):
        folder = self.folder
        folder.chmod(0o755)  # munged refuses a socket that others cannot reach.
        (folder / 'node').mkdir()
        (folder / 'slurm.conf').write_text(configuration(folder))
        (folder / 'key').touch(0o600)
        (folder / 'key').write_bytes(os.urandom(128))
        files = {'socket': 'munge', 'key-file': 'key', 'pid-file': 'pid', 'seed-file': 'seed'}
        options = [f'--{option}={folder / name}' for option, name in files.items()]
        with ExitStack() as stack:
            stack.enter_context(self._daemon('munged', '--foreground', *options))
            self._wait_for((folder / 'munge').exists, 'munged')
            stack.enter_context(self._daemon('slurmctld', '-D'))
            stack.enter_context(self._daemon('slurmd', '-D'))
            self._wait_for(self._node_is_idle, 'the node')
            yield self

    def _node_is_idle(self):
        command = ['sinfo', '--noheader', '--format=%T']
        return subprocess.run(command, env=self.env, capture_output=True).stdout == b'idle\n'

    def _wait_for(self, condition, what):
        def ready():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, (self.folder / f'{name}.log').read_text()
            return condition()

        wait_for(ready, what)

    @contextmanager
    def _daemon(self, name, *options):
        with (self.folder / f'{name}.log').open('w') as log:
            daemon = self._daemons[name] = subprocess.Popen(
                [name, *options], env=self.env, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield
        finally:
            daemon.terminate()
            try:
                daemon.wait(30)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()


def require_slurm():
    if reason := obstacle():
        if os.environ.get('ADAPROMPT_REQUIRE_SLURM'):
            pytest.fail(f'ADAPROMPT_REQUIRE_SLURM is set, and this test {reason}', pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope='session')
def _cluster():
    require_slurm()
    # Not pytest's folder: a socket needs a short path, with every parent open to all.
    with (
        tempfile.TemporaryDirectory(prefix='slurm', dir='/tmp') as folder,
        LocalSlurm(Path(folder)).running() as cluster,
    ):
        yield cluster


@pytest.fixture
def slurm(_cluster, monkeypatch):
    """Slurm's commands, here and in child processes, go to the local cluster. It is left empty."""
    for name in _cluster.foreign:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv('SLURM_CONF', _cluster.env['SLURM_CONF'])
    yield _cluster
    _cluster.cancel_all()
