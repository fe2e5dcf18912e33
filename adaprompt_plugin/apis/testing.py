"""One run of a config, from building its runner to the files that were asked for."""

import pickle
from pathlib import Path
from typing import Any

import mmengine
import torch.distributed as dist
from mmengine.config import Config
from mmengine.evaluator import DumpResults

from ..config.checks import check_config
from ..evaluation.record import FILE_NAME
from ..registry import RUNNERS, find_class
from ..utils.errors import UserError
from ..utils.files import refuse_overwriting, require_writable, write_bytes

LISTS = ('ann_file', 'split_file')
PICKLES = ('.pkl', '.pickle')
SUFFIXES = dict(pred=PICKLES, metrics=('.json', '.yaml', '.yml', *PICKLES))


class DumpWhole(DumpResults):
    default_prefix = 'dump'

    def compute_metrics(self, results: list[Any]) -> dict[str, Any]:
        write_bytes(self.out_file_path, pickle.dumps(results))
        return {}


def run_test(cfg: Config, out: str | None = None, out_item: str | None = None) -> dict[str, Any]:
    suffix = Path(out or '').suffix
    item = out_item or ('pred' if suffix in PICKLES else 'metrics')
    if out or out_item:
        if not out or suffix not in SUFFIXES[item]:
            raise UserError(f'Give --out a file that ends in {" or ".join(SUFFIXES[item])}.')
        own = Path(cfg.work_dir, FILE_NAME)
        data = cfg.test_dataloader.dataset
        lists = [Path(data.get('data_root') or '', data[key]) for key in LISTS if data.get(key)]
        read = [*check_config(cfg).input_files(), *(('a list of the data set', p) for p in lists)]
        refuse_overwriting({f"the run's own {FILE_NAME}": own, '--out': out}, read)
        require_writable(out)

    if 'runner_type' in cfg:
        find_class(RUNNERS, dict(type=cfg.runner_type))
    runner = RUNNERS.build(cfg)
    if out and item == 'pred':
        runner.test_evaluator.metrics.append(DumpWhole(out))
    metrics = runner.test()
    if out and item == 'metrics' and runner.rank == 0:
        # JSON and YAML cannot hold a tensor, such as a confusion matrix.
        plain = {k: v.tolist() if hasattr(v, 'tolist') else v for k, v in metrics.items()}
        dumped = mmengine.dump(plain, file_format=suffix[1:])
        write_bytes(out, dumped.encode() if isinstance(dumped, str) else dumped)
    if runner.distributed:
        dist.destroy_process_group()
    return metrics
