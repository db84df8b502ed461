"""Simplifies a graph for its static input size."""

from pathlib import Path

import onnx
import onnxruntime
from onnx import numpy_helper
from onnxscript.optimizer import remove_unused_nodes


def write_folded_graph(model: onnx.ModelProto, path: Path) -> None:
    """Fold what the fixed input size makes constant: shapes, branches and position tables."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)  # at this level, only standard operators
    onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=["MatMulAddFusion"],  # it would prevent TensorRT's attention fusion
    )
    model = onnx.load(path)
    _remove_zero_masks(model.graph)
    remove_unused_nodes(model)
    onnx.save(model, path)


def _remove_zero_masks(graph: onnx.GraphProto) -> None:
    """transformers exports attention with a mask of zeros, whose NaN guard TensorRT cannot fuse."""
    zeros = {t.name for t in graph.initializer if not numpy_helper.to_array(t).any()}
    producers = {name: node for node in graph.node for name in node.output}
    unmasked = set()
    for node in graph.node:
        producer = producers.get(node.input[0]) if node.input else None
        if producer is None:
            continue
        if (node.op_type, producer.op_type) == ("Softmax", "Add") and producer.input[1] in zeros:
            node.input[0] = producer.input[0]
            unmasked.add(node.output[0])
        elif (node.op_type, producer.op_type) == ("Where", "IsNaN") and node.input[2] in unmasked:
            node.op_type = "Identity"
            del node.input[:2]
