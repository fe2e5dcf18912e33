"""One run of `adaprompt export`."""

from typing import Any

from ..predict.export import check_export, export_classifier
from ..predict.recipe import make_recipe


def run_export(method: str, state: str, out: str, **model_options: Any) -> None:
    recipe = make_recipe(method, classes=None, state=state, **model_options)
    check_export(recipe.method, out)
    export_classifier(recipe.build(), out)
