"""`model.prompts.source`: prompts that take the place of a method's own templates."""

from collections.abc import Mapping
from typing import Any

from ...registry import arguments
from ...utils.errors import UserError
from .base import PromptFile, Texts
from .coop import CoOpContext
from .descriptions import Descriptions

__all__ = ['PromptFile', 'Texts', 'describe_prompts', 'open_source']

FILES: dict[str, type[PromptFile]] = dict(descriptions=Descriptions, coop=CoOpContext)


def open_source(source: Any, templates: Any) -> tuple[Any, PromptFile | None]:
    """The templates to use, and the prompt file that they come from, if any."""
    if source is None:
        return templates, None
    keys = set(source) if isinstance(source, Mapping) else set()
    if keys == {'templates'}:
        return source['templates'], None
    if keys == {'by_dataset'}:
        raise UserError('Only adaprompt test and sweep choose prompts by data set. Name others.')
    if len(kinds := keys & {'templates', *FILES}) != 1 or 'templates' in kinds:
        raise UserError(
            'A source of prompts is dict(templates=[...]), dict(descriptions=FILE) or '
            f'dict(coop=FILE), not {source!r:.120}.'
        )
    cls = FILES[kinds.pop()]
    file = cls(**arguments(cls, source, 'option of the prompts'))
    return file.templates, file


def describe_prompts(options: Mapping[str, Any]) -> dict[str, Any]:
    """Describe `model.prompts` by its content, and not by the path that it came from."""
    described = {key: value for key, value in options.items() if key != 'source'}
    if options.get('source') is not None:
        described['templates'], file = open_source(options['source'], None)
        described |= dict(source=file.identity) if file else {}
    return described
