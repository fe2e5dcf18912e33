"""The image tower and the adapted classifier as one ONNX file, which needs only onnxruntime."""

import importlib.util
import json
import logging
import warnings

import torch
import torch.nn.functional as F
from mmengine.model import BaseDataPreprocessor
from mmengine.utils import to_2tuple
from torch import Tensor, nn

from ...methods import Method
from ...methods.core.classifier import Classifier
from ...ops.familiarity import Familiarity
from ...utils.errors import UserError, first_line

MOST_BYTES = 2 * 10**9  # This is the most that one protobuf message holds.
# torch 2.6 fixes the batch size unless the trace has a bound for it. The file itself has none.
TRACED_BATCHES = 2**15
RESIZING = dict(
    shortest='Resize it so that it just covers {size}, and crop the centre to that size',
    longest='Resize it so that it just fits {size}, and pad it evenly to that size',
    squash='Resize it to {size}',
)


def require_exporter() -> None:
    if not importlib.util.find_spec('onnxscript'):
        raise UserError('Writing ONNX needs one more package: pip install onnxscript')


def check_model(model: Method, int8: bool) -> None:
    weights = list(model.backbone.clip.visual.parameters())
    if type(model.data_preprocessor) is not BaseDataPreprocessor:
        raise UserError('An ONNX file cannot hold a data_preprocessor. Export to .safetensors.')
    if (size := sum(p.nbytes for p in weights)) > MOST_BYTES:
        raise UserError(
            'This image tower is past the 2 GB of an ONNX file. Export to .safetensors.'
        )
    if int8 and sum(p.nbytes for p in weights if p.ndim == 2) < size / 2:
        raise UserError('int8 is for linear layers, and this image tower has few. Leave it out.')


class Pipeline(nn.Module):
    """From uint8 RGB (batch, height, width, 3) to probabilities, and perhaps unfamiliarity."""

    def __init__(
        self, model: Method, classifier: Classifier, familiarity: Familiarity | None
    ) -> None:
        super().__init__()
        self.backbone = model.backbone
        self.text, self.weight, self.bias = (part.detach().clone() for part in classifier)
        self.examples = familiarity.examples.clone() if familiarity else None
        self.threshold = familiarity.threshold if familiarity else 0

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = self.backbone.normalize(pixels.permute(0, 3, 1, 2))
        z = F.normalize(self.backbone.encode(images), dim=-1)
        each = (z @ self.text.mT).log_softmax(dim=-1)
        logits = each.logsumexp(dim=0) + z @ self.weight.T + self.bias
        if self.examples is None:
            return (logits.softmax(dim=-1),)
        return logits.softmax(dim=-1), (z @ self.examples.T).amax(dim=-1) < self.threshold


def as_onnx(
    model: Method,
    classifier: Classifier,
    familiarity: Familiarity | None,
    metadata: dict[str, str],
    int8: bool,
) -> bytes:
    cfg = model.backbone.preprocess_cfg
    height, width = to_2tuple(cfg['size'])
    example = torch.zeros(2, height, width, 3, dtype=torch.uint8, device=model.backbone.device)
    for library in ('torch.onnx', 'onnxscript'):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action='ignore'):
            program = torch.onnx.export(
                Pipeline(model, classifier, familiarity).eval(),
                (example,),
                input_names=['pixels'],
                output_names=['probabilities', 'unfamiliar'] if familiarity else ['probabilities'],
                dynamic_shapes=[{0: torch.export.Dim('batch', max=TRACED_BATCHES)}],
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # onnxscript's own errors pass through torch as they are.
        cause = first_line(error.__cause__ or error)
        raise UserError(
            f'torch cannot write this tower as ONNX ({cause}). Try pip install -U onnxscript, or '
            'use .safetensors.'
        ) from error
    assert program
    graph = program.model.graph
    if any(
        value.shape and isinstance(value.shape[0], int) for value in (*graph.inputs, *graph.outputs)
    ):
        raise UserError(
            f'torch {torch.__version__} can write this tower as ONNX only for one batch size. '
            'Upgrade torch, or use .safetensors.'
        )
    resizing = RESIZING[cfg.get('resize_mode', 'shortest')].format(size=f'{width} x {height}')
    program.model.doc_string = (
        f"Take an upright sRGB image. {resizing}, with Pillow's "
        f'{cfg.get("interpolation", "bicubic")} filter. Give it as uint8 (batch, height, width, '
        '3): the graph normalises. The probabilities are those of the classes in the metadata.'
    )
    program.model.metadata_props.update(metadata, size=json.dumps([height, width]))
    if int8:
        program.optimize()  # Older releases of torch leave the weights to be transposed.
    for node in graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    proto = program.model_proto
    if int8:
        from .onnx_int8 import quantise_layers  # It needs onnx, which comes with onnxscript.

        quantise_layers(proto.graph)
    return proto.SerializeToString()
