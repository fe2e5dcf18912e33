"""Signatures and flags as plain values, to be recorded and compared."""

import argparse
import inspect
import json
from unittest import mock

from mmengine.registry import RUNNERS
from mmpretrain.registry import DATASETS, HOOKS, MODELS

from adaprompt_cli import main
from adaprompt_plugin import BUFFERS

REGISTRIES = dict(BUFFERS=BUFFERS, DATASETS=DATASETS, HOOKS=HOOKS, MODELS=MODELS, RUNNERS=RUNNERS)
REQUIRED = '<required>'


def plain(value):
    return json.loads(json.dumps(value, default=str))


def signature(*functions):
    """The arguments of the first, and of each next one for as long as `**kwargs` passes them on."""
    defaults, positional = {}, []
    for function in functions:
        own = [p for p in inspect.signature(function).parameters.values() if p.name != 'self']
        for p in own:
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                defaults.setdefault(p.name, REQUIRED if p.default is p.empty else plain(p.default))
            if p.kind is p.POSITIONAL_OR_KEYWORD and function is functions[0]:
                positional.append(p.name)
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return dict(positional=positional, defaults=defaults)


def constructor(cls):
    return signature(*(base.__init__ for base in cls.__mro__ if '__init__' in vars(base)))


def flags():
    """For each command, its flags by name and its other arguments by position."""
    with mock.patch.object(argparse.ArgumentParser, 'parse_args', autospec=True) as parse_args:
        parse_args.side_effect = InterruptedError
        try:
            main([])
        except InterruptedError:
            parser = parse_args.call_args.args[0]
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return {name: _arguments(command._actions) for name, command in commands.choices.items()}


def _arguments(actions):
    named = {flag: action for action in actions for flag in action.option_strings}
    placed = (action for action in actions if not action.option_strings)
    named |= {f'argument {place}': action for place, action in enumerate(placed, 1)}
    keys = ('default', 'nargs', 'required', 'choices')
    return {name: plain({key: getattr(a, key) for key in keys}) for name, a in named.items()}
