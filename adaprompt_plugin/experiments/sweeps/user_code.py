"""A hash of the user's modules behind a unit, by which a sweep notices that they were edited.

The hash covers the modules that define the unit's components, and the user's modules that those
import. The modules are read and never run. Comments, docstrings and layout do not count.
"""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.registry import FUNCTIONS
from mmpretrain.registry import DATA_SAMPLERS, TRANSFORMS
from more_itertools import first_true

from ...registry import BUFFERS, DATASETS, MODELS, OPTIMIZERS, STAGES
from ...utils.files import digest

REGISTRIES = (MODELS, BUFFERS, STAGES, OPTIMIZERS, DATASETS, TRANSFORMS, DATA_SAMPLERS, FUNCTIONS)
LIBRARIES = {
    *('adaprompt_plugin', 'mmengine', 'mmcv', 'mmpretrain', 'torch', 'torchvision'),
    *('open_clip', 'timm', 'transformers', *sys.stdlib_module_names),
}


class Code(NamedTuple):
    modules: list[str]
    digest: str

    def has_changed(self) -> bool:
        return _digest(map(_read_module, self.modules)) != self.digest


class _Module(NamedTuple):
    text: str
    imports: set[str]
    strings: set[str]  # Code may build a component by its name, as in dict(type='RecentBuffer').


class CodeReader:
    """Reads each module once."""

    def __init__(self) -> None:
        self._read = cache(_read_module)

    def used_by(self, settings: Any) -> Code | None:
        """Return the user's code that `settings` name, or None if they name none."""
        registered = _registered()
        todo = {module for value in _leaves(settings) for module in _modules_of(value, registered)}
        packages, found = set(map(_package, todo)), set()
        while todo:
            found.add(name := todo.pop())
            module = self._read(name)
            # An installed package is a library, unless one of the components comes from it.
            todo |= {m for m in module.imports if _package(m) in packages or not _is_library(m)}
            todo |= {m for string in module.strings for m in registered.get(string, ())}
            todo -= found
        return Code(sorted(found), _digest(map(self._read, found))) if found else None


def _digest(modules: Iterable[_Module]) -> str:
    return digest(sorted(module.text for module in modules if module.text))


def _registered() -> dict[str, set[str]]:
    """The modules of the user's components, by their type in a config."""
    found: dict[str, set[str]] = {}
    for registry in REGISTRIES:
        for kind, component in {**registry.root.module_dict, **registry.module_dict}.items():
            found.setdefault(kind, set()).update(_modules_of(component, {}))
    return found


def _modules_of(value: Any, registered: Mapping[str, set[str]]) -> set[str]:
    """The user's modules that define a type name, a function, or a class and its bases."""
    if isinstance(value, str):
        return registered.get(value.rpartition('.')[2], set())
    if not inspect.isclass(value) and not inspect.isfunction(value):
        return set()
    modules = (own.__module__ for own in getattr(value, '__mro__', [value]))
    return {module for module in modules if _package(module) not in LIBRARIES}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _package(module: str) -> str:
    return module.partition('.')[0]


def _is_library(module: str) -> bool:
    if (package := _package(module)) in LIBRARIES:
        return True
    return any({'site-packages', 'dist-packages'} & set(path.parts) for path in _paths(package))


def _paths(module: str) -> list[Path]:
    """Where the source of `module` may be. `find_spec` on a submodule would run its package."""
    package, *inner = module.split('.')
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        stems = [Path(folder, *inner) for folder in spec.submodule_search_locations]
        return [path for stem in stems for path in (stem / '__init__.py', Path(f'{stem}.py'))]
    return [Path(spec.origin)] if spec and spec.origin and not inner else []


def _read_module(name: str) -> _Module:
    if not (path := first_true(_paths(name), pred=lambda p: p.suffix == '.py' and p.is_file())):
        return _Module('', set(), set())
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:  # The file is being edited, or is never imported.
        return _Module(error.msg, set(), set())
    package = name if path.stem == '__init__' else name.rpartition('.')[0]
    imports, strings = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Module() | ast.ClassDef() | ast.FunctionDef() if ast.get_docstring(node):
                del node.body[0]
            case ast.Constant(value=str(value)):
                strings.add(value)
            case ast.Import():
                imports |= {m for alias in node.names for m in (alias.name, _package(alias.name))}
            case ast.ImportFrom():
                anchor = package.rsplit('.', node.level - 1)[0] if node.level else None
                module = '.'.join(filter(None, [anchor, node.module]))
                # Each imported name may be a module of its own.
                imports |= {module, *(f'{module}.{alias.name}' for alias in node.names)}
    return _Module(ast.unparse(tree), imports, strings)
