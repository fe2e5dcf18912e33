"""The results of a review as the files that `adaprompt predict` writes."""

from ...utils.files import PathLike
from ...utils.privacy import Privacy
from ..inputs.true_labels import NO_CLASS
from ..outputs.export import export_classifier, familiarity_of
from ..outputs.irreplaceable import refuse_replacing
from ..outputs.table import check_output, write_predictions
from ..outputs.tree import check_tree, write_tree
from ..predictions import Predictions
from .loop import ReviewLoop


def write_labels(review: ReviewLoop, path: PathLike) -> None:
    """Write every image's label, and whether it is checked, as .csv or .jsonl."""
    refuse_replacing({'The table': path})
    check_output(path, sum(map(len, review.paths)))
    with Privacy(review.paths).applied():
        write_predictions(path, _predictions(review))


def sort_images(review: ReviewLoop, folder: PathLike, copy: bool = False) -> list[str]:
    """Make a folder for each class. Returns the copies in it that are none of these images."""
    check_tree(folder, review.paths, [])
    with Privacy(review.paths).applied():
        return write_tree(folder, _predictions(review), copy)


def export_model(review: ReviewLoop, path: PathLike, int8: bool = False) -> None:
    """Export a model that is fitted to the images and to all the answers."""
    model = review.taught_model()
    with Privacy(review.paths).applied():
        export_classifier(model, path, int8, flag_unfamiliar=bool(familiarity_of(model)))


def _predictions(review: ReviewLoop) -> Predictions:
    items = review.items()
    # Another thread may have undone the only answer that named a class.
    names = [*review.classes, *(item.label for item in items if item.label is not None)]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    predictions = Predictions(review.paths, list(numbers), 1, review.catalog)
    for row, item in enumerate(items):
        label = NO_CLASS if item.label is None else numbers[item.label]
        if item.source == 'checked':
            predictions.overrule(row, label)
        else:
            predictions.labels[row], predictions.confidences[row] = label, item.confidence
    predictions.done[:] = True
    return predictions
