"""Finding a config, and the short forms of the commonest overrides."""

import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from ..backbones.loading.metadata import USUAL_TAGS, usual_tag
from ..registry import DATASETS, find_class, parameters
from ..utils.errors import UserError, blaming, first_line, refuse_misspelt, unknown
from ..utils.files import PathLike

# Keys that mean something even when a config leaves them out.
OPTIONAL_KEYS = (
    *('protocol', 'work_dir', 'load_from', 'resume', 'launcher', 'experiment_name', 'env_cfg'),
    *('custom_hooks', 'custom_imports', 'log_level', 'log_processor', 'randomness', 'visualizer'),
    *('data_preprocessor', 'test_evaluator'),
)
PACKAGES = dict(
    adaprompt=('adaprompt_plugin.configs', ''), mmpretrain=('mmpretrain', '.mim/configs')
)

_read_files: set[str] = set()


def config_files() -> list[str]:
    """List every config that this process has read, and the files that they inherit from."""
    return sorted(_read_files)


def _configs_of(package: str) -> Path:
    module, folder = PACKAGES[package]
    return Path(str(resources.files(module)), folder)


def _find_base(path: str, filename: str, stock: Any = Config._get_cfg_path) -> tuple[str, Any]:
    package, _, name = path.partition('::')
    if name and package in PACKAGES:
        return str(_configs_of(package) / name), package if package == 'mmpretrain' else None
    base, scope = stock(path, filename)
    _read_files.add(os.path.abspath(base))
    return base, scope


# mmengine reads `_base_ = 'package::file.py'` only for a fixed list of packages, and through
# pkg_resources, which setuptools has dropped. It has no public place to add one.
Config._get_cfg_path = staticmethod(_find_base)


def shipped(folder: str = '') -> dict[str, Path]:
    """The configs that come with the package, by name."""
    paths = sorted((_configs_of('adaprompt') / folder).glob('*.py'))
    return {path.stem: path for path in paths if path.stem != '__init__'}


def read_config(name: PathLike, folder: str = '', kind: str = 'config') -> Config:
    """Read a config file, or a shipped config by its name."""
    path, known = Path(name), shipped(folder)
    if not path.is_file():
        if path.stem not in known or path.parent != Path():
            raise unknown(kind, str(name), known)
        path = known[path.stem]
    _read_files.add(os.path.abspath(path))
    try:
        cfg = Config.fromfile(path)
        # A base file cannot write into `model`: mmengine refuses a key that two bases share.
        if 'prompt_source' in cfg and 'model' in cfg:
            set_prompt_source(cfg, cfg.pop('prompt_source'))
        return cfg
    except Exception as error:  # A config is Python code, and may raise anything.
        raise UserError(
            f'Cannot read {path}: {type(error).__name__}: {first_line(error.__cause__ or error)}'
        ) from error


def load_config(
    config: PathLike,
    *,
    dataset: str | None = None,
    protocol: str | Sequence[str] | None = None,
    backbone: str | None = None,
    pretrained: str | None = None,
    data_root: str | None = None,
    corruptions: Sequence[str] | None = None,
    severity: int | None = None,
    download: bool | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    amp: bool | None = None,
    store_features: bool | None = None,
    domains: Sequence[str] | None = None,
    prompts: PathLike | None = None,
    fast: bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """Read `config`, and apply the flags of `adaprompt test`. `overrides` is `--cfg-options`."""
    cfg = read_config(config)
    known = [*OPTIONAL_KEYS, 'model', 'test_dataloader', 'prompt_source']
    refuse_misspelt(config, cfg.keys(), known)
    if missing := {'model', 'test_dataloader'} - cfg.keys():
        raise UserError(f'{config} has no {min(missing)}, so it is not a config to test.')
    if not dataset and 'dataset' not in (cfg.test_dataloader or {}):
        raise UserError(f'{config} has no test_dataloader.dataset. Choose one with --dataset.')
    if dataset:
        piece = read_config(dataset, '_base_/datasets', 'data set')
        cfg.test_dataloader.dataset = piece.test_dataloader.dataset
    _add_protocols(cfg, [protocol] if isinstance(protocol, str) else protocol or [])
    choose_backbone(cfg, backbone, pretrained)
    if prompts is not None:
        set_prompt_source(cfg, read_prompts(prompts))
    if batch_size is not None and (cfg.get('protocol') or {}).get('batch_size'):
        cfg.protocol.batch_size = batch_size

    short_forms = {
        'test_dataloader.dataset.data_root': data_root,
        'test_dataloader.dataset.corruptions': corruptions,
        'test_dataloader.dataset.domains': domains,
        'test_dataloader.dataset.severity': severity,
        'test_dataloader.dataset.download': download,
        'test_dataloader.batch_size': batch_size,
        'protocol.limit': limit,
        'randomness.seed': seed,
        'test_cfg.fp16': amp,
        'default_hooks.adaptation.fast': fast,
        'default_hooks.adaptation.store_features': store_features,
    }
    override(cfg, {key: value for key, value in short_forms.items() if value is not None})
    override(cfg, overrides or {})
    flags = dict(data_root=data_root, corruptions=corruptions, severity=severity, download=download)
    flags['domains'] = domains
    with blaming('test_dataloader'):
        _check_data_flags(cfg, [name for name, value in flags.items() if value is not None])
        _choose_prompts_by_dataset(cfg)
    refuse_idle_templates(cfg, overrides or {})
    return cfg


def _add_protocols(cfg: Config, names: Sequence[str]) -> None:
    orders = set()
    for name in names:
        if not (piece := read_config(name, '_base_/protocols', 'protocol').get('protocol')):
            raise UserError(f'{name} is not a protocol. Write protocol = dict(...) in it.')
        cfg.merge_from_dict(dict(protocol=piece))
        if 'order' in piece:
            orders.add(piece['order'])
    if len(orders) > 1:
        raise UserError(f'A stream has one order. Choose {" or ".join(sorted(orders))}.')


def _check_data_flags(cfg: Config, given: Sequence[str]) -> None:
    for name in given:
        dataset = cfg.test_dataloader.dataset
        cls = find_class(DATASETS, dataset)
        if name in parameters(cls):
            continue
        if name != 'download':
            flag = name.replace('_', '-')
            raise UserError(f'{cls.__name__} has no {name}. Leave out --{flag}.')
        del dataset[name]  # --yes does no harm to a data set that has no download.


def choose_backbone(cfg: Config, name: str | None, pretrained: str | None) -> None:
    if name is not None:
        name = str(name)
        if 'name' not in cfg.model.backbone:
            cfg.model.backbone = dict(type='OpenCLIP', pretrained='openai')
        cfg.model.backbone.name = name
        if name.startswith(('local-dir:', 'hf-hub:')):
            cfg.model.backbone.pretrained = None
        elif cfg.model.backbone.get('pretrained') in USUAL_TAGS:
            cfg.model.backbone.pretrained = usual_tag(name)
    if pretrained is not None:
        random = str(pretrained).lower() == 'none'
        cfg.model.backbone.pretrained = None if random else str(pretrained)


def read_prompts(name: PathLike) -> Any:
    """Return the prompt source for a config file, a JSON of descriptions or a CoOp checkpoint."""
    path = Path(name := str(name))
    if path.suffix.lower() == '.json':
        return dict(descriptions=name)
    if path.suffix != '.py' and (path.is_file() or path.suffix or path.parent != Path()):
        return dict(coop=name)
    if not (source := read_config(name, '_base_/prompts', 'prompts').get('prompt_source')):
        raise UserError(f'{name} is not a piece of prompts. Write prompt_source = dict(...) in it.')
    return source


def prompt_source(cfg: Config) -> Any:
    prompts = cfg.model.get('prompts') if isinstance(cfg.model, Mapping) else None
    return prompts.get('source') if isinstance(prompts, Mapping) else None


def set_prompt_source(cfg: Config, source: Any) -> None:
    with blaming('model.prompts'):
        cfg.model.prompts = dict(cfg.model.get('prompts') or {}, source=source)


def refuse_idle_templates(cfg: Config, overrides: Mapping[str, Any]) -> None:
    if 'model.prompts.templates' in overrides and prompt_source(cfg):
        raise UserError(
            'The chosen prompts take the place of model.prompts.templates. Give only one.'
        )


def _choose_prompts_by_dataset(cfg: Config) -> None:
    source = prompt_source(cfg)
    if not isinstance(source, Mapping) or set(source) != {'by_dataset'}:
        return
    dataset = cfg.test_dataloader.dataset
    name = Path(dataset.get('split_file', '')).stem or find_class(DATASETS, dataset).__name__
    if name not in source['by_dataset']:
        raise UserError(f'{name} has no customary template. Name one, as in --prompts photo.')
    set_prompt_source(cfg, read_prompts(source['by_dataset'][name]))


def override(cfg: Config, options: Mapping[str, Any]) -> None:
    """`Config.merge_from_dict`, except that a key which nothing would read is refused."""
    known = {*cfg.keys(), *OPTIONAL_KEYS}
    for key in options:
        if (top := key.split('.')[0]) not in known:
            raise unknown('config key', top, sorted(known))
    try:
        cfg.merge_from_dict(dict(options))
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(f'Cannot apply {", ".join(options)}: {first_line(error)}') from error
    if any(key.startswith('custom_imports') for key in options):  # mmengine imports only on read.
        try:
            import_modules_from_strings(**(cfg.custom_imports or dict(imports=None)))
        except (ImportError, TypeError) as error:
            raise UserError(f'Cannot use custom_imports: {first_line(error)}') from error
