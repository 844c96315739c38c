"""Rewriting an ONNX graph to give the same result for less work.

A U-Net's decoder doubles a map, joins it to another and convolves both. Three of every four values of the doubled map
are copies, so its part of the convolution can be done at half the size, in 4 of 9 multiplications.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from engine.prediction.network import INPUT

# Over a doubled map, the three taps of a kernel fall on two original values. Which share one depends on the parity.
_MERGED_TAPS = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]], np.float32)


def streamlined(model: onnx.ModelProto, example: np.ndarray) -> onnx.ModelProto:
    """A rewritten copy. Sizes are learnt from one example, so the caller must check the result on another."""
    model = copy.deepcopy(model)
    _Rewriter(model, example).rewrite()
    return model


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, example: np.ndarray) -> None:
        self.graph = model.graph
        self.makers = {name: node for node in self.graph.node for name in node.output}
        self.weights = {tensor.name: tensor for tensor in self.graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"streamlined_{number}" for number in itertools.count())
        self.parts = {node.output[0]: self._parts(node) for node in self.graph.node if self._is_plain_conv(node)}
        resizes = [self.makers[name] for names in self.parts.values() for name in names if self._is_nearest(name)]
        joined = [name for names in self.parts.values() if len(names) > 1 for name in names]
        wanted = {*joined, *(name for node in resizes for name in (node.input[0], node.output[0]))}
        self.shapes = _shapes(model, sorted(wanted), example) if wanted else {}

    def rewrite(self) -> None:
        for node in self.graph.node:
            parts = self.parts.get(node.output[0], ())
            # The runtime's quick kernels also refuse a count of channels, such as 16 + 3, that is not divisible by 4.
            is_uneven = len(parts) > 1 and sum(self.shapes[name][1] for name in parts) % 4
            if is_uneven or any(map(self._is_doubled, parts)):
                self._convolve_apart(node, parts)
            else:
                self.nodes.append(node)
        self._keep_what_is_used()

    def _is_plain_conv(self, node: onnx.NodeProto) -> bool:
        plain = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [1, 1], "dilations": [1, 1], "group": 1}
        return node.op_type == "Conv" and node.input[1] in self.weights and plain.items() <= _attributes(node).items()

    def _parts(self, conv: onnx.NodeProto) -> list[str]:
        maker = self.makers.get(conv.input[0])
        is_joined = maker is not None and maker.op_type == "Concat" and _attributes(maker)["axis"] == 1
        return list(maker.input) if maker and is_joined else [conv.input[0]]

    def _is_nearest(self, name: str) -> bool:
        node = self.makers.get(name)
        nearest = {"mode": b"nearest", "nearest_mode": b"floor", "coordinate_transformation_mode": b"asymmetric"}
        return node is not None and node.op_type == "Resize" and nearest.items() <= _attributes(node).items()

    def _is_doubled(self, name: str) -> bool:
        if not self._is_nearest(name):
            return False
        return np.array_equal(self.shapes[name], np.multiply(self.shapes[self.makers[name].input[0]], (1, 1, 2, 2)))

    def _convolve_apart(self, conv: onnx.NodeProto, parts: Sequence[str]) -> None:
        """The convolution of joined maps is the sum of those of each."""
        ends = np.cumsum([self.shapes[name][1] for name in parts])
        kernels = np.split(numpy_helper.to_array(self.weights[conv.input[1]]), ends[:-1], axis=1)
        bias, total = list(conv.input[2:]), None
        for name, kernel in sorted(zip(parts, kernels, strict=True), key=lambda part: not self._is_doubled(part[0])):
            if self._is_doubled(name):
                term = self._convolve_doubled(self.makers[name].input[0], kernel, bias)
            else:
                term = self._add("Conv", name, kernel, *bias, pads=[1] * 4)
            bias, total = [], term if total is None else self._add("Add", term, total)
        self.nodes[-1].output[0] = conv.output[0]

    def _convolve_doubled(self, small: str, kernel: np.ndarray, bias: Sequence[str]) -> str:
        """A 2×2 kernel for each parity of row and column; the results interleave, with a pixel to spare all round."""
        merged = np.einsum("pak,qbl,oikl->pqoiab", _MERGED_TAPS, _MERGED_TAPS, kernel, optimize=True)
        biases = [self._add("Concat", *list(bias) * 4, axis=0)] if bias else []
        phases = self._add("Conv", small, merged.reshape(-1, *merged.shape[3:]), *biases, pads=[1] * 4)
        whole = self._add("DepthToSpace", phases, blocksize=2)
        return self._add("Slice", whole, np.array([1, 1]), np.array([-1, -1]), np.array([2, 3]))

    def _add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, next(self._names)))
        return self.graph.initializer[-1].name

    def _keep_what_is_used(self) -> None:
        used, kept = {output.name for output in self.graph.output}, []
        for node in reversed(self.nodes):
            if used.intersection(node.output):
                used.update(node.input)
                kept.append(node)
        del self.graph.node[:]
        self.graph.node.extend(reversed(kept))
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in used:
                del self.graph.initializer[index]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _shapes(model: onnx.ModelProto, names: Sequence[str], example: np.ndarray) -> Mapping[str, tuple[int, ...]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    outputs = model.graph.output
    outputs.extend(map(helper.make_empty_tensor_value_info, names))
    content = model.SerializeToString()
    del outputs[-len(names) :]
    values = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"]).run(names, {INPUT: example})
    return {name: value.shape for name, value in zip(names, values, strict=True)}
