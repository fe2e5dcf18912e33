"""An ONNX graph's linear layers in eight bits, written with standard operators.

onnxruntime's own dynamic quantiser takes one step for a whole batch, which a few outlier tokens
make too coarse. Here each token has its own, so an image's result does not depend on its batch.
"""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from ...backbones.fast.int8 import TINY, quantise


def quantise_layers(graph: onnx.GraphProto) -> None:
    """Change every product of tokens and weights. The classifier has no tokens, and stays."""
    weights = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    nodes, constants = [], list(graph.initializer)
    for node in graph.node:
        if node.op_type == 'MatMul' and node.input[1] in weights and ranks[node.input[0]] > 2:
            weight = torch.tensor(numpy_helper.to_array(weights[node.input[1]]))
            layer = Layer(node.output[0], node.input[0], weight)
            nodes += layer.nodes
            constants += layer.constants
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    del graph.node[:], graph.initializer[:]
    graph.node.extend(nodes)
    graph.initializer.extend(tensor for tensor in constants if tensor.name in used)


class Layer:
    """The nodes and constants that compute `tokens @ weight`, as the value `name`."""

    def __init__(self, name: str, tokens: str, weight: Tensor) -> None:
        self.name = name
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        # A layer that narrows follows an activation, whose outliers would cost most accuracy.
        narrows = weight.shape[0] > weight.shape[1]
        (self._in_float if narrows else self._in_integers)(tokens, weight)
        self.nodes[-1].output[0] = name

    def _in_float(self, tokens: str, weight: Tensor) -> None:
        """Only the file holds integers. onnxruntime turns them into floats as it loads."""
        steps = weight.abs().amax(dim=0) / 127 + TINY
        integers = self._constant((weight / steps).round().to(torch.int8))
        floats = self._node('Cast', integers, to=TensorProto.FLOAT)
        self._node('MatMul', tokens, self._node('Mul', floats, self._constant(steps)))

    def _in_integers(self, tokens: str, weight: Tensor) -> None:
        integers, steps = quantise(weight.T)
        largest = self._node('ReduceMax', self._node('Abs', tokens), self._constant([-1]))
        largest = self._node('Max', largest, self._constant(np.float32(TINY)))
        step, zero = self._constant(np.float32(1 / 127)), self._constant(np.uint8(128))
        levels = self._node('QuantizeLinear', self._node('Div', tokens, largest), step, zero)
        sums = self._node('MatMulInteger', levels, self._constant(integers.T), zero)
        sums = self._node('Cast', sums, to=TensorProto.FLOAT)
        self._node('Mul', self._node('Mul', sums, self._constant(steps / 127)), largest)

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f'{self.name}/{operator}{len(self.nodes)}'
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        name = f'{self.name}/constant{len(self.constants)}'
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
