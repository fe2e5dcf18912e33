"""The code of a user's components, so that a sweep can tell when it has changed.

It is read, never run: a class, the definitions that it names, theirs in turn, and so on through
the user's other modules. Comments, docstrings and layout do not count.
"""

import ast
import copy
import importlib.util
import inspect
import re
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
NOT_THE_USERS = {
    *('adaprompt_plugin', 'mmengine', 'mmcv', 'mmpretrain', 'torch', 'torchvision'),
    *('open_clip', 'timm', 'transformers', *sys.stdlib_module_names),
}
PLAIN_DECORATOR = re.compile(r'register_module|dataclass|^torch\.')
EVERYTHING = '*'
Name = tuple[str, str]  # A module, and a name at its top level.


class Code(NamedTuple):
    components: list[Name]
    digest: str

    def has_changed(self) -> bool:
        return CodeReader().follow(self.components, {}).digest != self.digest


class _Statement(NamedTuple):
    """One at the top level of a module."""

    text: str
    defines: set[str]  # If empty, it may affect anything in the module.
    words: set[str]  # The names and the strings in it.
    imports: set[Name]


class CodeReader:
    """Reads each module once."""

    def __init__(self) -> None:
        self._statements = cache(_read_module)

    def used_by(self, settings: Any) -> Code | None:
        """Of the components that `settings` name. None if they are all ours or a library's."""
        registered = _registered()
        components = {name for value in _leaves(settings) for name in _names(value, registered)}
        if not components:
            return None
        # Then once more as a worker will, in which other components may be registered.
        return self.follow(self.follow(components, registered).components, {})

    def follow(self, start: Iterable[Name], registered: Mapping[str, set[Name]]) -> Code:
        components = set(start)
        todo, seen = list(components), set()
        used: set[tuple[str, int]] = set()
        while todo:
            module, name = wanted = todo.pop()
            if wanted in seen or not _is_followed(module, components):
                continue
            seen.add(wanted)
            for number, statement in enumerate(self._statements(module)):
                if name == EVERYTHING or name in statement.defines or not statement.defines:
                    used.add((module, number))
                    # Code may build a component by its name, as in dict(type='RecentBuffer').
                    built = {n for word in statement.words for n in registered.get(word, ())}
                    components |= built
                    todo += [*built, *statement.imports, *((module, w) for w in statement.words)]
        texts: dict[str, list[str]] = {}
        for module, number in sorted(used):
            texts.setdefault(module, []).append(self._statements(module)[number].text)
        return Code(sorted(components), digest(sorted(texts.values())))


def _registered() -> dict[str, set[Name]]:
    """The user's components, by their type in a config."""
    found: dict[str, set[Name]] = {}
    for registry in REGISTRIES:
        for kind, component in {**registry.root.module_dict, **registry.module_dict}.items():
            if names := _names(component, {}):
                found.setdefault(kind, set()).update(names)
    return found


def _names(value: Any, registered: Mapping[str, set[Name]]) -> set[Name]:
    """Where a type, class or function is defined, with its base classes, if by the user."""
    if isinstance(value, str):
        return registered.get(value.rpartition('.')[2], set())
    if not inspect.isclass(value) and not inspect.isfunction(value):
        return set()
    return {
        (own.__module__, own.__qualname__.partition('.')[0])
        for own in getattr(value, '__mro__', [value])
        if _package(own.__module__) not in NOT_THE_USERS
    }


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _package(module: str) -> str:
    return module.partition('.')[0]


def _is_followed(module: str, components: set[Name]) -> bool:
    """An installed package is a library, unless a component comes from it."""
    if (package := _package(module)) in NOT_THE_USERS:
        return False
    if package in {_package(own) for own, _ in components}:
        return True
    return not any({'site-packages', 'dist-packages'} & set(p.parts) for p in _places(package))


def _places(module: str) -> list[Path]:
    """Where its source may be. Asking Python for a package's module would run the package."""
    package, *inner = module.split('.')
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        stems = [Path(folder, *inner) for folder in spec.submodule_search_locations]
        return [path for stem in stems for path in (stem / '__init__.py', Path(f'{stem}.py'))]
    return [Path(spec.origin)] if spec and spec.origin and not inner else []


def _read_module(module: str) -> list[_Statement]:
    if not (path := first_true(_places(module), pred=lambda p: p.suffix == '.py' and p.is_file())):
        return []
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:  # It is being edited, or is never imported.
        return [_Statement(error.msg, set(), set(), set())]
    for node in ast.walk(tree):
        documented = ast.Module | ast.ClassDef | ast.FunctionDef
        if isinstance(node, documented) and ast.get_docstring(node) is not None:
            del node.body[0]
    package = module if path.stem == '__init__' else module.rpartition('.')[0]
    return [_describe(part, package) for node in tree.body for part in _separate(node)]


def _separate(node: ast.stmt) -> Iterator[ast.stmt]:
    """Each imported name stands alone, so that one added for another method changes nothing."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            (alone := copy.copy(node)).names = [alias]
            yield alone
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"):
        yield node


def _describe(statement: ast.stmt, package: str) -> _Statement:
    nodes = list(ast.walk(statement))
    words = {node.id for node in nodes if isinstance(node, ast.Name)}
    words |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    imports = {name for node in nodes for name in _imported(node, package)}
    return _Statement(ast.unparse(statement), _defined(statement), words - {EVERYTHING}, imports)


def _defined(statement: ast.stmt) -> set[str]:
    """Nothing for one that may do more than define, as a decorator that fills a table does."""
    match statement:
        case ast.ClassDef() | ast.FunctionDef():
            plain = all(PLAIN_DECORATOR.search(ast.unparse(d)) for d in statement.decorator_list)
            return {statement.name} if plain else set()
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return {alias.asname or _package(alias.name)} - {EVERYTHING}
    return set()


def _imported(node: ast.AST, package: str) -> Iterator[Name]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from {(alias.name, EVERYTHING), (_package(alias.name), EVERYTHING)}
    elif isinstance(node, ast.ImportFrom):
        anchor = package.rsplit('.', node.level - 1)[0] if node.level else None
        module = '.'.join(filter(None, [anchor, node.module]))
        for alias in node.names:  # Each is a name in that module, or a module in that package.
            yield from [(module, alias.name), (f'{module}.{alias.name}', EVERYTHING)]
