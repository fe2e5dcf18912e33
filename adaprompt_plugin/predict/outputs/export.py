"""The adapted classifier as safetensors or ONNX, for use without this package."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from open_clip.transform import PreprocessCfg

from ...methods import Method
from ...methods.core.classifier import Classifier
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


def export_classifier(model: Method, path: PathLike, int8: bool = False) -> None:
    check_export(type(model), path, int8)
    classifier = classifier_of(model, path, int8)
    tensors = {
        name: tensor.detach().float().cpu().contiguous().clone()
        for name, tensor in classifier._asdict().items()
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
        write_bytes(path, onnx_export.as_onnx(model, classifier, metadata, int8))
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
