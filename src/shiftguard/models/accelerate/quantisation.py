"""Rewriting a graph in 8-bit integers, so that a row's answer still depends on that row alone.

Convolutions get fixed ranges, from sample rows. The inputs of linear layers have outliers that no
fixed range suits, so each token is scaled by itself. The head stays in float32. Weights get 7
bits, since with 8 the sums would overflow, and the answers differ, on processors without VNNI.
"""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper
from onnxruntime import GraphOptimizationLevel
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from torch import Tensor

from shiftguard.errors import require
from shiftguard.models.accelerate.conversion import quiet
from shiftguard.models.accelerate.engine import session_of
from shiftguard.models.accelerate.int8 import DOMAIN, Int8

_AROUND_CONVOLUTIONS = ["Conv", "Relu", "Clip", "Add", "Concat", "MaxPool"]
_RUNTIME = "com.microsoft"
_LARGEST = 64  # weight, as `reduce_range` has it


def quantised(graph: bytes, weights: Mapping[str, Tensor], rows: Sequence[list[Tensor]]) -> bytes:
    """`graph` names its `weights`, and the result holds them. `rows` are the graph's inputs."""
    with tempfile.TemporaryDirectory() as folder:
        path, basic = str(Path(folder, "graph.onnx")), GraphOptimizationLevel.ORT_ENABLE_BASIC
        # This merges BatchNorm into the convolutions, and transposes the linear layers' weights.
        session_of(graph, weights, graph_optimization_level=basic, optimized_model_filepath=path)
        model = onnx.load(path)
        convolutions, linear = (_weights_of(model.graph, x) for x in ("Conv", "MatMul"))
        require(convolutions or linear, "it has no convolution and no transformer block")
        if _size(convolutions) > _size(linear):
            _round_convolutions(model, convolutions, rows)
            onnx.save(model, path)
            with quiet():
                quantize_static(
                    path,
                    path,
                    _Rows(model.graph, rows),
                    op_types_to_quantize=_AROUND_CONVOLUTIONS,
                    per_channel=True,
                    reduce_range=True,
                    activation_type=QuantType.QUInt8,
                )
            model = onnx.load(path)
    _scale_each_token(model)
    return bytes(model.SerializeToString())


def has_fixed_ranges(graph: bytes) -> bool:
    return any(x.op_type == "DequantizeLinear" for x in onnx.load_from_string(graph).graph.node)


class _Rows(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, graph: onnx.GraphProto, rows: Sequence[list[Tensor]]) -> None:
        names = [x.name for x in graph.input]
        self.feeds = ({k: x.numpy() for k, x in zip(names, row, strict=True)} for row in rows)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def _weights_of(graph: onnx.GraphProto, operator: str) -> dict[str, onnx.TensorProto]:
    """By the name of the node's output, for the nodes before the features."""
    constants, in_head, found = {x.name: x for x in graph.initializer}, {"features"}, {}
    for node in graph.node:
        if in_head.intersection(node.input):
            in_head.update(node.output)
        elif node.op_type == operator and node.input[1] in constants:
            found[node.output[0]] = constants[node.input[1]]
    return {k: x for k, x in found.items() if operator == "Conv" or len(x.dims) == 2}


def _size(weights: Mapping[str, onnx.TensorProto]) -> int:
    return sum(int(np.prod(x.dims)) for x in weights.values())


def _round_convolutions(
    model: onnx.ModelProto, weights: Mapping[str, onnx.TensorProto], rows: Sequence[list[Tensor]]
) -> None:
    """Puts their weights on the grid, with half the error that plain rounding leaves.

    Feature maps are smooth and mostly positive. So each kernel keeps its sum (Guo et al., "SQuant",
    arXiv 2202.07471), and the bias takes up the mean error (Nagel et al., arXiv 1906.04721).
    """
    graph, constants = model.graph, {x.name: x for x in model.graph.initializer}
    nodes = [x for x in graph.node if x.output[0] in weights and {*x.input[1:]} <= {*constants}]
    means = _channel_means(model, [x.input[0] for x in nodes], rows)
    for node, mean in zip(nodes, means, strict=True):
        exact, *bias = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
        kernels = exact.reshape(*exact.shape[:2], -1)
        step = np.abs(kernels).max((1, 2), keepdims=True).clip(1e-30) / _LARGEST
        whole = np.round(kernels / step)
        lost = kernels / step - whole
        excess = np.round(lost.sum(2, keepdims=True))
        order = (-lost * np.sign(excess)).argsort(2).argsort(2)
        whole = (whole + np.sign(excess) * (order < np.abs(excess))).clip(-_LARGEST, _LARGEST)
        groups = mean.reshape(-1, 1, exact.shape[1])
        errors = (whole * step - kernels).sum(2).reshape(len(groups), -1, exact.shape[1])
        new = (whole * step).reshape(exact.shape), sum(bias) - (errors * groups).sum(2).ravel()
        del node.input[1:]
        for kind, values in zip(("weight", "bias"), new, strict=True):
            node.input.append(name := f"{node.output[0]} {kind}")
            graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    _rebuild(graph, list(graph.node), list(graph.initializer))


def _channel_means(
    model: onnx.ModelProto, names: list[str], rows: Sequence[list[Tensor]]
) -> list[Any]:
    probed, outputs = copy.deepcopy(model), [f"mean {at}" for at in range(len(names))]
    for name, output in zip(names, outputs, strict=True):
        probed.graph.node.append(helper.make_node("GlobalAveragePool", [name], [output]))
        probed.graph.output.append(helper.make_empty_tensor_value_info(output))
    session = session_of(probed.SerializeToString(), {})
    found = (session.run(outputs, feed) for feed in _Rows(model.graph, rows).feeds)
    return [np.concatenate(x).mean(0).ravel() for x in zip(*found, strict=True)]


def _scale_each_token(model: onnx.ModelProto) -> None:
    graph, node = model.graph, helper.make_node
    weights, done = _weights_of(graph, "MatMul"), set()
    constants: dict[str, Any] = {
        "last axis": np.array([-1]),
        "least": np.float32(1e-30),
        "step": np.float32(1 / 127),
        "middle": np.uint8(128),
    }

    def product(x: str, weight: onnx.TensorProto, y: str) -> Iterator[onnx.NodeProto]:
        if x not in done:  # queries, keys and values share their input
            done.add(x)
            yield node("Abs", [x], [f"{x} sizes"])
            yield node("ReduceMax", [f"{x} sizes", "last axis"], [f"{x} largest"])
            yield node("Add", [f"{x} largest", "least"], [f"{x} scale"])
            yield node("Div", [x, f"{x} scale"], [f"{x} scaled"])
            yield node("QuantizeLinear", [f"{x} scaled", "step", "middle"], [f"{x} whole"])
        values, w = numpy_helper.to_array(weight), weight.name
        constants[f"{w} steps"] = steps = np.abs(values).max(0).clip(1e-30) / _LARGEST
        constants[f"{w} whole"] = np.round(values / steps).astype(np.int8)
        inputs = [f"{x} whole", f"{w} whole", "step", f"{w} steps", "middle"]
        yield node("MatMulIntegerToFloat", inputs, [f"{y} unscaled"], domain=_RUNTIME)
        yield node("Mul", [f"{y} unscaled", f"{x} scale"], [y])

    nodes: list[onnx.NodeProto] = []
    for old in graph.node:
        output = old.output[0]
        nodes += product(old.input[0], weights[output], output) if output in weights else [old]
    added = (numpy_helper.from_array(x, name) for name, x in constants.items())
    _rebuild(graph, nodes, [*graph.initializer, *added])
    domains = {x.domain for x in graph.node}
    versions = {_RUNTIME: 1} | {x.domain: x.version for x in model.opset_import}
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(x, versions[x]) for x in sorted(domains))


def _rebuild(
    graph: onnx.GraphProto, nodes: list[onnx.NodeProto], tensors: list[onnx.TensorProto]
) -> None:
    """With these nodes, and those of the tensors that are still read."""
    read = {name for x in nodes for name in x.input} | {x.name for x in graph.output}
    kept = [x for x in tensors if x.name in read]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))


def spliced(exported: onnx.ModelProto, graphs: Sequence[Int8]) -> onnx.ModelProto:
    """With each graph in the place of its operator. Several calls share its weights."""
    for each in graphs:
        inner = onnx.compose.add_prefix(onnx.load_from_string(each.graph), f"{each.operator} ")
        inputs, outputs, weights = (
            [x.name for x in values]
            for values in (inner.graph.input, inner.graph.output, inner.graph.initializer)
        )
        for node in exported.graph.node:
            if node.op_type == each.operator:
                node.input.extend(weights)
        body = inner.graph.node, inner.opset_import
        function = helper.make_function(DOMAIN, each.operator, inputs + weights, outputs, *body)
        exported.functions.append(function)
        exported.graph.initializer.extend(inner.graph.initializer)
    if _RUNTIME not in {x.domain for x in exported.opset_import}:
        exported.opset_import.append(helper.make_opsetid(_RUNTIME, 1))
    return onnx.inliner.inline_local_functions(exported)
