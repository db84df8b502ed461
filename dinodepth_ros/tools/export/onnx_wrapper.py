"""Wraps a user's ONNX graph with preprocessing, and the standard input and output names."""

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.model import OnnxSource
from dinodepth_ros.models.spec import IMAGE_INPUT, PREDICTION_OUTPUT

_PREFIX = "model/"


def wrap_onnx_graph(source: OnnxSource, size_px: Size) -> onnx.ModelProto:
    model = compose.add_prefix(onnx.load(source.files[0]), _PREFIX, rename_functions=False)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    (graph_input,) = (value for value in graph.input if value.name not in constants)
    graph.initializer.extend(
        [
            numpy_helper.from_array(np.array([2, 1, 0], np.int64), "reversed"),
            numpy_helper.from_array(np.array(source.mean, np.float32), "mean"),
            numpy_helper.from_array(np.array(source.std, np.float32), "std"),
        ]
    )
    # TensorRT has no uint8 inside a graph, and a graph that casts its input also accepts floats.
    input_type = graph_input.type.tensor_type.elem_type
    consumers = {node.op_type for node in graph.node if graph_input.name in node.input}
    if input_type == TensorProto.UINT8 and consumers <= {"Cast", "Transpose"}:
        input_type = TensorProto.FLOAT
    permutation = (0, 3, 1, 2) if source.channels_first else (0, 1, 2, 3)
    nodes = onnx.GraphProto(
        node=[
            helper.make_node("Cast", [IMAGE_INPUT], ["rgb"], to=TensorProto.FLOAT),
            *[helper.make_node("Gather", ["rgb", "reversed"], ["bgr"], axis=3)] * source.bgr,
            helper.make_node("Sub", ["bgr" if source.bgr else "rgb", "mean"], ["centered"]),
            helper.make_node("Div", ["centered", "std"], ["normalized"]),
            helper.make_node("Transpose", ["normalized"], ["transposed"], perm=permutation),
            helper.make_node("Cast", ["transposed"], [graph_input.name], to=input_type),
            *graph.node,
            helper.make_node(
                "Cast", [_PREFIX + source.output_name], [PREDICTION_OUTPUT], to=TensorProto.FLOAT
            ),
        ]
    )
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes.node)
    shape = (1, size_px[1], size_px[0], 3)
    graph.input.append(helper.make_tensor_value_info(IMAGE_INPUT, TensorProto.UINT8, shape))
    graph.output.append(helper.make_tensor_value_info(PREDICTION_OUTPUT, TensorProto.FLOAT, None))
    model.ir_version = max(model.ir_version, 4)  # version 3 requires initializers to be inputs
    return model
