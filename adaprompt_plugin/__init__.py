"""AdaPrompt for MMPretrain. Importing the package registers its components."""

import warnings
from typing import Any

# mmcv-lite announces a detection layer that it lacks and that nothing here uses.
warnings.filterwarnings('ignore', message='Fail to import ``MultiScaleDeformableAttention``')

from . import datasets, demo, engine, methods  # noqa: E402, F401
from .apis import AdaPromptInferencer, Review  # noqa: E402
from .buffers import Buffer  # noqa: E402
from .methods import Method  # noqa: E402
from .methods.core.contract import check_method  # noqa: E402
from .registry import BUFFERS, STAGES  # noqa: E402
from .stages import Stage  # noqa: E402
from .utils.errors import UserError  # noqa: E402
from .version import __version__  # noqa: E402

__all__ = [
    'BUFFERS',
    'STAGES',
    'AdaPromptInferencer',
    'Buffer',
    'Method',
    'Review',
    'Stage',
    'UserError',
    '__version__',
    'check_method',
    'load_results',
]


def __getattr__(name: str) -> Any:
    if name == 'load_results':  # On demand, since it loads all that reports need.
        from .experiments.reports.frame import load_results

        return load_results
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
