"""Prints a pin for the lowest version of each dependency that setup.py allows users."""

from pathlib import Path
from runpy import run_path
from unittest.mock import patch

from packaging.requirements import Requirement

FOR_DEVELOPERS = ('test', 'lint')


def requirements() -> list[Requirement]:
    with patch('setuptools.setup') as setup:
        run_path(str(Path(__file__).parents[1] / 'setup.py'))
    declared = setup.call_args.kwargs
    lines = list(declared['install_requires'])
    for extra, more in declared['extras_require'].items():
        if extra not in FOR_DEVELOPERS:
            lines += more
    return [Requirement(line) for line in lines]


def pin(requirement: Requirement) -> str:
    bounds = [part.version for part in requirement.specifier if part.operator == '>=']
    if len(bounds) != 1:
        raise SystemExit(f'Give {requirement.name} one lower bound (>=) in setup.py.')
    marker = f'; {requirement.marker}' if requirement.marker else ''
    return f'{requirement.name}=={bounds[0]}{marker}'


if __name__ == '__main__':
    print(*map(pin, requirements()), sep='\n')
