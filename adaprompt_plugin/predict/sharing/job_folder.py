"""The folder beside `--out` in which a run on Slurm keeps its logs and its outcome."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from ...cluster.slurm import check_log_folder, in_queue
from ...utils.errors import UserError
from ...utils.files import write_json


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @classmethod
    def beside(cls, out: str) -> Self:
        """Refuses a folder that holds something else, or whose jobs have not ended."""
        check_log_folder((folder := cls(Path(f'{out}.slurm').absolute())).path, '--out')
        jobs = folder.read('jobs')
        if jobs is None and folder.path.exists():
            raise UserError(f'{folder.path} is needed for the logs. Move it, or change --out.')
        if queued := ' '.join(filter(in_queue, jobs or ())):
            raise UserError(
                f'Slurm is still working on {out}. Wait for it, or stop it with: scancel {queued}'
            )
        return folder

    def start(self) -> None:
        """Only its owner may enter, since it holds the images' names and what the tasks run."""
        if self.path.exists():
            shutil.rmtree(self.path)
        self.path.mkdir(0o700)
        self.write('jobs', [])

    def open_summary(self, mode: str) -> IO[str]:
        """What the fit would print to a terminal."""
        return open(self.path / 'summary.txt', mode, encoding='utf-8', errors='backslashreplace')

    def write(self, name: str, value: Any) -> None:
        write_json(self.path / f'{name}.json', value)

    def read(self, name: str) -> Any:
        path = self.path / f'{name}.json'
        return json.loads(path.read_bytes()) if path.is_file() else None
