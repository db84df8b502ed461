"""Executes an ONNX graph on the CPU during an export, for reference outputs and value ranges."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.models.spec import IMAGE_INPUT

GraphExecutor = Callable[[onnx.ModelProto, Iterable[Array]], list[list[Array]]]  # outputs per image


def execute_with_onnxruntime(model: onnx.ModelProto, images: Iterable[Array]) -> list[list[Array]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # frees each tensor early
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return [session.run(None, {IMAGE_INPUT: image}) for image in images]


def execute_with_numpy(model: onnx.ModelProto, images: Iterable[Array]) -> list[list[Array]]:
    """Use ONNX's reference implementation, which a Jetson can run without ONNX Runtime.

    Nodes run one by one, because an evaluator of the whole graph keeps every intermediate tensor.
    """
    graph = model.graph
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    evaluators = [ReferenceEvaluator(node, opsets=opsets) for node in graph.node]
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
    last_use |= {output.name: len(graph.node) for output in graph.output}

    def execute(image: Array) -> list[Array]:
        tensors: dict[str, Any] = constants | {IMAGE_INPUT: image}
        for index, (node, evaluator) in enumerate(zip(graph.node, evaluators, strict=True)):
            operands = {name: tensors[name] for name in node.input if name}
            tensors.update(zip(node.output, evaluator.run(None, operands), strict=True))
            for name in operands:
                if last_use[name] == index:
                    del tensors[name]
        return [tensors[output.name] for output in graph.output]

    with np.errstate(all="ignore"):  # callers check the outputs; Sigmoid overflows harmlessly
        return list(map(execute, images))
