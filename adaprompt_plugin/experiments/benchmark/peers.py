"""The same image tower in ONNX Runtime, without adapting: what `--fast` has to beat."""

import importlib.util
import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.utils import to_2tuple

from ...registry import MODELS, build

CHUNK = 4


@dataclass(frozen=True)
class Peer:
    name: str
    path: Path

    def seconds(self, images: int) -> float:
        """The seconds per image, on arrays that are already preprocessed."""
        session, inputs = _session(self.path)
        calls, started = math.ceil(images / CHUNK), time.perf_counter()
        for _ in range(calls):
            session.run(None, inputs)
        return (time.perf_counter() - started) / (calls * CHUNK)


def installed() -> bool:
    return all(map(importlib.util.find_spec, ['onnxruntime', 'onnxscript']))


def fastest_peer(backbone_cfg: Mapping[str, Any], folder: Path) -> Peer:
    """The faster of ONNX Runtime in float32 and in int8. We do not check the accuracy."""
    from onnxruntime.quantization import quantize_dynamic

    backbone = build(MODELS, backbone_cfg)
    example = torch.zeros(CHUNK, 3, *to_2tuple(backbone.preprocess_cfg['size']))
    exact, int8 = (Peer(f'ONNX Runtime {kind}', folder / kind) for kind in ('float32', 'int8'))
    with warnings.catch_warnings(action='ignore'):
        program = torch.onnx.export(backbone.clip.visual, (example,), dynamo=True, verbose=False)
        assert program
        program.save(exact.path)
        graph = program.model_proto
        del graph.graph.value_info[:]  # The quantiser trips over the exporter's notes on shapes.
        quantize_dynamic(graph, int8.path, ['MatMul'], per_channel=True, reduce_range=True)
    return min(exact, int8, key=lambda peer: min(peer.seconds(CHUNK) for _ in range(3)))


@cache
def _session(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry('session.force_spinning_stop', '1')  # Free the cores.
    session = onnxruntime.InferenceSession(path, options, ['CPUExecutionProvider'])
    (pixels,) = session.get_inputs()
    inputs = {pixels.name: np.random.default_rng(0).standard_normal(pixels.shape, np.float32)}
    session.run(None, inputs)  # A warm-up.
    return session, inputs
