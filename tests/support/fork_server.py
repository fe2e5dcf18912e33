"""The fork server imports this, and so does once what each of its forks would do again."""

import copyreg
import importlib

import open_clip
import shortcuts

MODULES = [
    *('adaprompt_plugin.apis.testing', 'adaprompt_plugin.experiments.sweeps.local'),
    *('mmpretrain.engine', 'mmpretrain.evaluation', 'mmpretrain.models'),
    *('mmpretrain.visualization', 'matplotlib.backends.backend_agg', 'matplotlib.figure', 'pytest'),
]


def usual_tokenizer():
    return open_clip.factory.SimpleTokenizer(context_length=77)


def _by_reference_if_usual(tokenizer):
    """A worker unpickles a backbone for each stream, and a small one is nearly all vocabulary."""
    return (usual_tokenizer, ()) if tokenizer is usual_tokenizer() else tokenizer.__reduce_ex__(2)


for name in MODULES:
    importlib.import_module(name)
shortcuts.take()
shortcuts.take_in_forks()  # A fork that runs a sweep starts a server of its own.
usual_tokenizer()
copyreg.pickle(open_clip.SimpleTokenizer, _by_reference_if_usual)
shortcuts.forget_survivors()
