"""Converts an FP32 graph to mixed precision.

ALLOW_OPS run in FP16, and so do the INFER_OPS that lie entirely between them. Norms, the residual
stream, sampling grids and outputs stay in FP32, as does any node whose values on the calibration
images approach the limits of FP16's range.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.tools.export.execution import GraphExecutor

ALLOW_OPS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
INFER_OPS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Clip", "Relu", "Erf", "Gelu", "Sigmoid", "Tanh"),
    *("Softmax", "Resize", "Pad", "DepthToSpace", "Concat", "Split", "Slice", "Gather", "Expand"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity"),
}
MIN_PEAK, MAX_PEAK = 1e-3, 65504 / 8  # of a tensor's magnitude, with a margin for other images

logger = logging.getLogger(__name__)


def convert_to_fp16(
    model: onnx.ModelProto, images: Iterable[Array], execute: GraphExecutor
) -> onnx.ModelProto:
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    weights = {t.name: t for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    values = [*graph.value_info, *graph.output]
    float_names = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    float_names |= weights.keys()
    nodes = list(graph.node)
    operands = {
        index: [name for name in _get_data_inputs(node) if name in float_names]
        for index, node in enumerate(nodes)
        if node.op_type in ALLOW_OPS | INFER_OPS
        and not node.domain
        and float_names.issuperset(node.output)
    }
    tensors = {i: {*names, *nodes[i].output} for i, names in operands.items()}
    peaks = _measure_peaks(model, set().union(*tensors.values()) - weights.keys(), images, execute)
    peaks |= {name: np.abs(numpy_helper.to_array(t)).max(initial=0) for name, t in weights.items()}
    in_range = {name for name, peak in peaks.items() if peak == 0 or MIN_PEAK < peak < MAX_PEAK}
    safe = {index: operands[index] for index in operands if in_range.issuperset(tensors[index])}
    if count := sum(nodes[index].op_type in ALLOW_OPS for index in operands.keys() - safe.keys()):
        logger.info("%d matrix products and convolutions are out of FP16 range: using FP32", count)
    _convert_nodes(graph, _select_fp16_nodes(graph, safe, set(weights)), weights)
    remove_unused_nodes(model)
    return model


def _get_data_inputs(node: NodeProto) -> list[str]:
    return list(node.input[:1] if node.op_type == "Resize" else node.input)  # its scales stay FP32


def _measure_peaks(
    model: onnx.ModelProto, names: set[str], images: Iterable[Array], execute: GraphExecutor
) -> dict[str, float]:
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    del probed.graph.node[:], probed.graph.output[:]
    measured = []
    for node in model.graph.node:
        probed.graph.node.append(node)
        for name in names.intersection(node.output):
            measured.append(name)
            absolute, peak = f"{name}/abs", f"{name}/peak"
            probed.graph.node.append(helper.make_node("Abs", [name], [absolute]))
            probed.graph.node.append(helper.make_node("ReduceMax", [absolute], [peak]))
            probed.graph.output.append(helper.make_empty_tensor_value_info(peak))
    if not measured:
        return {}
    runs = [[array.max(initial=0) for array in run] for run in execute(probed, images)]
    return dict(zip(measured, np.max(runs, axis=0), strict=True))


def _select_fp16_nodes(
    graph: onnx.GraphProto, operands: Mapping[int, list[str]], constants: set[str]
) -> dict[int, list[str]]:
    """Iteratively remove from `operands` each of the INFER_OPS that is adjacent to an FP32 node."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    consumers: defaultdict[str, set[int]] = defaultdict(set, {v.name: {-1} for v in graph.output})
    for index, node in enumerate(graph.node):
        for name in node.input:
            consumers[name].add(index)
    neighbors = {
        index: {producers[name] for name in names if name not in constants}.union(
            *(consumers[name] for name in graph.node[index].output)
        )
        for index, names in operands.items()
        if graph.node[index].op_type in INFER_OPS
    }
    selected = set(operands)
    while removed := {
        index for index in selected & neighbors.keys() if neighbors[index] - selected
    }:
        selected -= removed
    return {index: operands[index] for index in selected}


def _convert_nodes(
    graph: onnx.GraphProto, operands: Mapping[int, list[str]], weights: Mapping[str, TensorProto]
) -> None:
    """Convert the nodes in `operands` to FP16. The caller removes the unused casts."""
    nodes: list[NodeProto] = []
    fp16_names: set[str] = set()
    for index, node in enumerate(graph.node):
        if index not in operands:
            nodes.append(node)
            continue
        for slot, name in enumerate(_get_data_inputs(node)):
            if name not in operands[index]:
                continue
            node.input[slot] = fp16_name = f"{name}/half"
            if fp16_name not in fp16_names and name in weights:
                fp16_weight = numpy_helper.to_array(weights[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(fp16_weight, fp16_name))
            elif fp16_name not in fp16_names:
                nodes.append(helper.make_node("Cast", [name], [fp16_name], to=TensorProto.FLOAT16))
            fp16_names.add(fp16_name)
        nodes.append(node)
        for slot, name in enumerate(node.output):
            node.output[slot] = fp16_name = f"{name}/half"
            nodes.append(helper.make_node("Cast", [fp16_name], [name], to=TensorProto.FLOAT))
            fp16_names.add(fp16_name)
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)
