"""Errors that the user can fix, each with a one-line message."""

import difflib
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch


class UserError(ValueError):
    """An error whose message the commands print without a traceback."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not in `known`. It suggests the closest match."""
    by_lower = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    if nearest:
        return UserError(f'Unknown {kind} {name!r}. Did you mean {by_lower[nearest[0]]!r}?')
    return UserError(f'Unknown {kind} {name!r}. Choose from: {abridge(by_lower.values(), 20)}.')


def refuse_misspelt(path: object, names: Collection[str], known: Collection[str]) -> None:
    """Refuse a config variable whose name is nearly that of a key which the config omits."""
    for name in sorted(set(names) - set(known)):
        for key in difflib.get_close_matches(name, set(known) - set(names), n=1, cutoff=0.88):
            raise UserError(f'{path} sets {name}, which nothing reads. Did you mean {key}?')


def abridge(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    rest = f' and {len(names) - most} more' if len(names) > most else ''
    return ', '.join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise UserError(f'{name} must be a whole number of at least {least}, not {value!r}.')


def require_number(name: str, value: object, least: float = 0, most: float = math.inf) -> None:
    if not isinstance(value, int | float) or not least <= value <= most or math.isinf(value):
        bounds = f'of at least {least}' if math.isinf(most) else f'from {least} to {most}'
        raise UserError(f'{name} must be a number {bounds}, not {value!r}.')


class NotFinite(UserError):
    """A batch, or a method's output for it, contains NaN or infinity."""


def require_finite(values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise NotFinite('This batch gives values that are not finite. Check images and weights.')


def require_flags(**flags: object) -> None:
    """On the command line 'no' and 'off' stay strings, which would count as true."""
    for name, value in flags.items():
        if value not in (True, False):
            raise UserError(f'{name} must be True or False, not {value!r}.')


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise unknown(name, value, choices)


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Turn the error that a bad config value causes into a UserError that names `key`."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, KeyError, AssertionError, AttributeError) as error:
        raise UserError(f'Cannot use {key}: {first_line(error)}. Check its values.') from error


@contextmanager
def memory_bounded_by(setting: str) -> Iterator[None]:
    """If memory runs out in this context, tell the user to lower `setting`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UserError(f'Out of memory. Lower {setting}.') from error
        raise
