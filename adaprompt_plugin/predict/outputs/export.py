"""The adapted classifier as safetensors or ONNX, for use without this package."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from open_clip.transform import PreprocessCfg

from ...methods import Method
from ...methods.core.classifier import Classifier
from ...ops.familiarity import FEWEST_EXAMPLES, Familiarity
from ...utils.errors import UserError, require_finite
from ...utils.files import PathLike, require_writable, write_bytes
from . import onnx_export
from .irreplaceable import refuse_replacing

KIND, FORMAT = 'adaprompt classifier', 1


def check_export(method: type[Method], path: PathLike, int8: bool = False) -> None:
    """Refuse an export that is known to fail before the model is built."""
    if Path(path).suffix.lower() not in ('.safetensors', '.onnx'):
        raise UserError(f'Export into a file that ends in .safetensors or .onnx, not {path}.')
    if method.tunes_image_tower or method.own_classifier is Method.own_classifier:
        raise _has_no_classifier(method)
    if _is_onnx(path):
        onnx_export.require_exporter()
    elif int8:
        raise UserError(f'int8 is for the image tower, which {path} lacks. Export to .onnx.')
    refuse_replacing({'The export': path})
    require_writable(path)


def classifier_of(model: Method, path: PathLike, int8: bool = False) -> Classifier:
    if _is_onnx(path):
        onnx_export.check_model(model, int8)
    if (classifier := Classifier.of(model)) is None:
        raise _has_no_classifier(type(model))
    return classifier


def familiarity_of(model: Method) -> Familiarity | None:
    return Familiarity.of(model.stage_chain.features) if model.stage_chain else None


def knows_too_few_images() -> UserError:
    return UserError(
        'To flag unfamiliar images, a model must remember some. Fit a method such as auto on at '
        f'least {FEWEST_EXAMPLES} different images.'
    )


def export_classifier(
    model: Method, path: PathLike, int8: bool = False, flag_unfamiliar: bool = False
) -> None:
    """Flagging is left to choice, since the file then holds features of the user's images."""
    check_export(type(model), path, int8)
    classifier = classifier_of(model, path, int8)
    familiarity, parts = familiarity_of(model) if flag_unfamiliar else None, classifier._asdict()
    if familiarity:
        parts |= dict(examples=familiarity.examples, threshold=torch.tensor(familiarity.threshold))
    elif flag_unfamiliar:
        raise knows_too_few_images()
    tensors = {
        name: part.detach().float().cpu().contiguous().clone() for name, part in parts.items()
    }
    for tensor in tensors.values():
        require_finite(tensor)
    metadata = dict(
        kind=KIND,
        format=str(FORMAT),
        method=type(model).__name__,
        classes=json.dumps(list(model.classes)),
        backbone=json.dumps(model.backbone.identity),
        preprocess=json.dumps(preprocessing(model)),
    )
    if _is_onnx(path):
        write_bytes(path, onnx_export.as_onnx(model, classifier, familiarity, metadata, int8))
    else:
        write_bytes(path, safetensors.torch.save(tensors, metadata))


def preprocessing(model: Method) -> dict[str, Any]:
    """Every step's setting, also those that the backbone leaves at open_clip's defaults."""
    return asdict(PreprocessCfg(**model.backbone.preprocess_cfg))


def _is_onnx(path: PathLike) -> bool:
    return Path(path).suffix.lower() == '.onnx'


def _has_no_classifier(method: type[Method]) -> UserError:
    return UserError(
        f'What {method.__name__} learns is not a fixed classifier on image features, so it cannot '
        'be exported. Choose a method such as auto.'
    )
