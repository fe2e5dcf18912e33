"""Building a data set from its config, with a one-line error if that fails."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.registry import DefaultScope
from mmpretrain.datasets import CustomDataset

from ..classes.lists import listed_names
from ..images.finding import is_image_name
from ..registry import DATASETS, find_class
from ..utils.errors import UserError, first_line
from ..utils.text_files import read_lines
from .names import without_marks, worded_classes_of
from .samples import extra_steps

ANNOTATION = re.compile(r'"?(.*?)"?[\s,;]+(-?\d+)[,;]*')


def open_dataset(cfg: Mapping[str, Any]) -> Any:
    with (
        tempfile.TemporaryDirectory() as scratch,
        DefaultScope.overwrite_default_scope('mmpretrain'),
    ):
        try:
            dataset = DATASETS.build(_with_clean_annotations(cfg, Path(scratch)))
            getattr(dataset, 'full_init', list)()
        except UserError:
            raise
        except Exception as error:  # Each of mmpretrain's data sets has errors of its own.
            raise UserError(
                f'Cannot open the data set: {first_line(error)}. Check --data-root and its options.'
            ) from error
    worded_classes_of(dataset), extra_steps(dataset)  # Both calls may refuse the data set.
    return dataset


def _with_clean_annotations(cfg: Any, scratch: Path) -> Any:
    """Rewrite `ann_file` and `classes` in the plain form, which is all that mmpretrain reads."""
    if not isinstance(cfg, Mapping):
        return cfg
    cfg, cls = dict(cfg), find_class(DATASETS, cfg)
    if 'dataset' in cfg:
        cfg['dataset'] = _with_clean_annotations(cfg['dataset'], scratch)
    if 'datasets' in cfg:
        cfg['datasets'] = [_with_clean_annotations(part, scratch) for part in cfg['datasets']]
    if isinstance(names := cfg.get('classes'), str) and Path(names).is_file():
        advice = f'Write every line of {names} like "1. cat", or give `classes` as a list'
        cfg['classes'] = without_marks(listed_names(names), advice)
    path = Path(cfg.get('data_root') or '', cfg.get('ann_file') or '')
    stock = getattr(cls, 'load_data_list', None) is CustomDataset.load_data_list
    if stock and cfg.get('with_label', True) and path.is_file():
        cfg['ann_file'] = tempfile.mkdtemp(dir=scratch) + '/annotations.txt'
        Path(cfg['ann_file']).write_text('\n'.join(_annotations(path)), 'utf-8')
    return cfg


def _annotations(path: Path) -> list[str]:
    rows: list[str] = []
    for line in read_lines(path):
        row = ANNOTATION.fullmatch(line)
        names_image = any(is_image_name(Path(word).name) for word in re.split(r'[\s,;"]+', line))
        if not line.strip(',; \t') or not (rows or names_image or (row and ' ' not in row[1])):
            continue  # An empty row, or a title or header above the first image.
        if line.startswith('#') and not (row and names_image):
            continue
        if not row:
            raise UserError(f'{path} has the line {line!r:.80}. Write a path and a class number.')
        rows.append(f'{row[1]} {row[2]}')
    return rows
