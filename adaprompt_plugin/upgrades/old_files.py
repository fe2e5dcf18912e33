"""Everything that is known about the files of earlier releases.

Each reader calls one function here, and from then on sees only the newest format. The constants
describe files that already exist, so they must not follow later changes to the code.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import UserError
from ..utils.files import digest, file_digest, read_checked_json
from .class_words import former_wordings

Values = dict[str, Any]

TDA_VOTES = dict(positive=1, negative=33)  # How many classes an entry of each cache votes on.
# Older files leave out these settings, and these options of a method, where they are None.
OPTIONAL_SETTINGS = ('sampler', 'collate_fn', 'data_preprocessor', 'fast')
OPTIONAL_OPTIONS = ('stages', 'memory', 'interval', 'data_preprocessor')
# `Auto` had no option `probes`, compared templates on 32 classes, and lacked two stages.
FORMER_PROBES, SAFEGUARDS = 32, ('Restraint', 'Doubt')
SYMPTOMS = 'specks', 'noise', 'faint', 'haze', 'blur', 'none'  # By which `AutoTower` now filters.
FORMER_STAGES = (
    *('ClassShares', 'ClassMeans', 'EvenDiscriminant', 'NeighbourVote', 'Calibration'),
    *('TaughtLabels', 'LocalPrior'),
)


# The settings of a method.


def upgrade_method(method: Values) -> Values:
    """Spell out what an earlier release did, where the default has changed since."""
    return dict(method, probes=FORMER_PROBES) if _is_former_auto(method) else method


def as_it_began(model: Values, then: Values) -> Values:
    """Options with which the config `model` continues a run that an earlier `auto` began."""
    if not _is_former_auto(then) or model.get('type') != 'Auto':
        return {}
    stages: Any = model.get('stages', then['stages']) or []
    return dict(probes=FORMER_PROBES, stages=[s for s in stages if s.get('type') not in SAFEGUARDS])


def former_form(model: Values, kind: str, begun: Iterable[Values]) -> Values:
    """The option with which the config `model`, of the type `kind`, continues the methods `begun`.

    Earlier releases had no `GrowingBuffer`, so it comes from today's config, and not the user's.
    """
    theirs = [
        (method.get('buffer') or {}).get('type') for method in begun if method['type'] == kind
    ]
    buffer = model.get('buffer') or {}
    if (
        'ConfidenceBuffer' in theirs
        and buffer.get('type') == 'GrowingBuffer'
        and 'growth' not in buffer
    ):
        return dict(buffer=dict(buffer, type='ConfidenceBuffer'))
    return {}


def without_safeguards(stages: Sequence[str]) -> list[str]:
    """State without these stages loads into a model with them. They act from its next fit on."""
    return [name for name in stages if name not in SAFEGUARDS]


def _is_former_auto(method: Values) -> bool:
    return method.get('type') == 'Auto' and 'probes' not in method


# Saved state and snapshots.


def upgrade_state_file(saved: Values) -> Values:
    """Add the keys that an older `adapted.pth` lacks. Its `state` still needs `upgrade_state`."""
    saved = dict(settings=None, phrases={}, prompts={}, stages=[]) | saved
    if 'words' not in saved:
        saved['words'] = former_wordings(saved['classes'], saved['phrases'])
    if _is_former_auto(settings := saved['settings'] or {}):
        if tuple(saved['stages']) == FORMER_STAGES:
            settings['stages'][5:5] = [dict(type=name) for name in SAFEGUARDS]
        else:
            saved['settings'] = upgrade_method(settings)
    saved['state'].setdefault('value_ranges', {})
    for stage in saved['state'].get('stages', {}).get('stages', {}).values():
        if {'features', 'labels'} <= stage.keys():  # Taught images were known only by features.
            stage.setdefault('fingerprints', [''] * len(stage['labels']))
    return saved


def upgrade_snapshot(snapshot: Values, model: Any) -> Values:
    state = snapshot['state'] and upgrade_state(snapshot['state'], model)
    return {'loading_seconds': None, **snapshot, 'state': state}


def upgrade_state(state: Values, model: Any) -> Values:
    """What a method had learnt, in the layout of `State.get`. `model` must have its classes."""
    remembered = dict(state['remembered'])
    for name, votes in TDA_VOTES.items():
        cache = remembered.get(name)
        if isinstance(cache, dict) and cache.keys() == {'entropies', 'keys', 'values'}:
            remembered[name] = _tda_cache(cache, votes)
    if {'probe', 'filter', 'height'} <= remembered.keys():
        remembered |= _auto_tower_treatment(remembered)
    state = {'value_ranges': {}, **state, 'remembered': remembered}
    if 'stages' not in state and model.stage_chain and hasattr(model, 'linear_text'):
        state['stages'] = _adaprompt_plus_stages(state, model)
    return state


def _auto_tower_treatment(old: Values) -> Values:
    """All images had one filter. If it has been chosen, every symptom keeps it."""
    if not old['height']:
        return {}
    treatment = dict(height=old['height'], chosen=dict.fromkeys(SYMPTOMS, old['filter']), trials={})
    return dict(treatment=treatment, probe_filters=[old['filter']] * len(old['probe']))


def _tda_cache(cache: dict[str, Tensor], votes: int) -> dict[str, Tensor]:
    """Format 1 has a 0 or 1 for every class, where format 2 lists the numbers of the classes."""
    classes = len(cache['values'])
    marked, numbers = cache['values'].float().topk(min(votes, classes))
    numbers = numbers.where(marked > 0, classes)
    return dict(entropies=cache['entropies'], keys=cache['keys'], votes=numbers)


@torch.inference_mode(False)
def _adaprompt_plus_stages(state: Values, model: Any) -> Values:
    """Format 1 folds the tuned prompts and all stages into one `weight` and `bias`."""
    present = model.tuned_parameters.values()
    model.tuned_parameters.assign(state['parameters'])
    text = model.linear_text(model.prompts()).cpu()
    model.tuned_parameters.assign(present)

    old, names = state['remembered'], model.stage_chain.named_stages()
    scale = (old['weight'] * text).sum() / text.square().sum()
    scale = scale if 'Calibration' in names else torch.ones(())
    linear = dict(weight=old['weight'] / scale - text, bias=old['bias'] / scale)
    stages = {'Discriminant' if 'Discriminant' in names else 'ClassPrior': linear}
    stages |= dict(Calibration=dict(old, scale=scale), LocalPrior=old)
    return dict(features=old['seen'], waiting=old['waiting'], stages=stages)


def guess_method(saved: Values, shipped: Iterable[Mapping[str, Any]]) -> Values:
    """For a state without `settings`: the shipped method of its type that fits its options best."""
    alike = [model for model in shipped if model['type'] == saved['method']]
    options = saved['options'].items()
    same = [model for model in alike if all(model.get(k, v) == v for k, v in options)]
    return {**next(iter(same + alike), dict(type=saved['method'])), **saved['options']}


# The outputs of a run, and of `predict`.


def is_saved_config(config: Path, records: Iterable[Path]) -> bool:
    """Whether a run wrote `config`. Older runs kept no ledger, but their records quote the file."""
    quoted = (_read(path).get('config') for path in records)
    return any(text and text.encode() == config.read_bytes() for text in quoted)


def upgrade_tree_record(path: Path, stamp: list[int]) -> Values | None:
    """Format 1 has only a file's size and date. The result is None if either has changed."""
    facts = path.lstat()
    if [facts.st_size, facts.st_mtime_ns] != stamp:
        return None
    if path.is_symlink():
        return dict(sha256='', original=os.readlink(path), link=True, stamp=stamp)
    return dict(sha256=file_digest(path), original='', link=False, stamp=stamp)


def former_sample_order(rows: Iterable[int], paths: Sequence[str]) -> list[int]:
    """The order in which a review drew its random sample before images had fingerprints."""

    def rank(row: int) -> str:
        path = Path(paths[row])
        return digest([path.resolve().parts[-2:], path.stat().st_size if path.exists() else 0])

    return sorted(rows, key=rank)


# Sweeps.


def former_methods(folder: Path, index: Mapping[str, Values]) -> list[Values]:
    """The methods that earlier releases ran in a sweep. Their protocols had no `unknown`."""
    records = map(_read, folder.glob('*/results.json'))  # The first release had no index.
    stored = [*index.values(), *(record.get('settings') for record in records)]
    runs = (run for run in stored if isinstance(run, dict) and {'method', 'protocol'} <= run.keys())
    return [run['method'] for run in runs if 'unknown' not in run['protocol']]


class FormerUnits:
    """Finds the folder that an earlier release gave a unit, so that its stream is not repeated.

    Such a folder is named by a hash of the settings as that release wrote them. It counts as made
    by the images, hooks and user code with which a sweep first finds it.

    Args:
        folder: The sweep's `units` folder.
        indexed: The folders whose settings are known. The caller adds each one that it takes.
        listed: The folders that `sweep.json` lists, which are those of the last run.
        with_defaults: Fills in the options that some settings lack.
    """

    def __init__(
        self,
        folder: Path,
        indexed: Collection[str],
        listed: Collection[str],
        with_defaults: Callable[[Values], Values],
    ) -> None:
        self._indexed, self._listed, self._with_defaults = indexed, listed, with_defaults
        self._names = {path.name for path in folder.glob('*')}
        unknown = [folder / name for name in self._names if name not in indexed]
        self._any_unknown = bool(unknown)
        claims = map(_read, folder.glob('*/code.json'))
        self._versions = sorted({claim['code'] for claim in claims if 'code' in claim})
        self._inputs = _read(folder.parent / '.adaprompt-inputs.json').get('units', {})
        # The records tell which options each type of method had at the time.
        self._outlines: dict[str, dict[str, Values]] = {}
        for path in unknown:
            with suppress(KeyError, TypeError):
                then = _read(path / 'results.json')['settings']
                outline = {key: _outline(then[key]) for key in ('method', 'dataset', 'protocol')}
                self._outlines.setdefault(then['method']['type'], {})[digest(outline)] = outline

    def find(self, settings: Values, classes: Sequence[str]) -> str | None:
        if not self._any_unknown:
            return None
        options = settings['method'].items()
        method = {k: v for k, v in options if v is not None or k not in OPTIONAL_OPTIONS}
        spellings = [dict(settings, method=method)]
        for outline in self._outlines.get(method['type'], {}).values():
            spellings.append(settings | {k: _within(settings[k], outline[k]) for k in outline})
        for then in spellings:
            key = self._key(then, classes)
            # Each later version of the user's code had a folder of its own.
            keys = [key, *(digest([key, version]) for version in self._versions)]
            found = [key for key in keys if key in self._names]
            if found and self._with_defaults(then) == self._with_defaults(settings):
                if any(key in self._indexed for key in found):
                    return None  # An earlier call took one, so the code or the inputs have changed.
                return max(found, key=lambda key: key in self._listed)
        return None

    def _key(self, settings: Values, classes: Sequence[str]) -> str:
        kept = ('method', 'backbone', 'protocol', 'batch_size', 'checkpoint', 'timed', 'seed')
        key = digest(
            dict(
                {name: settings[name] for name in kept},
                **{name: settings[name] for name in OPTIONAL_SETTINGS if settings[name]},
                dataset=dict(settings['dataset'], data=settings['fingerprints']),
                shuffle=settings['order'] == 'shuffled',
                amp=settings['precision'] != 'float32',
                classes=classes,
            )
        )
        inputs = digest([settings['contents'], settings['hooks']])
        return key if self._inputs.get(key, inputs) == inputs else digest([key, inputs])


def _outline(value: Any) -> Any:
    """The names of some nested options, without their values."""
    if isinstance(value, dict):
        return {key: _outline(item) for key, item in value.items()}
    return list(map(_outline, value)) if isinstance(value, list) else None


def _within(value: Any, outline: Any) -> Any:
    """`value` without the options that `outline` lacks."""
    if isinstance(value, dict) and isinstance(outline, dict):
        return {key: _within(value[key], outline[key]) for key in value if key in outline}
    if isinstance(value, list) and isinstance(outline, list) and len(value) == len(outline):
        return list(map(_within, value, outline))
    return value


def _read(path: Path) -> Values:
    """A JSON file of format 1. A file that is missing or damaged counts as empty."""
    with suppress(OSError, ValueError, UserError):
        return read_checked_json(path, 1)
    return {}
