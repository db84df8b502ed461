"""Export assertions that every architecture must pass."""

from importlib.util import find_spec

import numpy as np
import onnx
import torch

from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.backends.cpu_backend import CpuBackend
from dinodepth_ros.inference.backends.tensorrt_engine import get_or_build_engine
from dinodepth_ros.inference.validation import validate_backend
from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.models.model import OnnxSource
from dinodepth_ros.models.spec import IMAGE_INPUT, INVERSE_DEPTH, PREDICTION_OUTPUT
from dinodepth_ros.tools.export.exporter import export_artifacts
from dinodepth_ros.tools.export.sdt_search import render_scoring_image


def assert_explicit_attention(graph):
    """Each attention is softmax((q * scale) @ k^T) @ v, with no factor on k or on the scores."""
    producers = {name: node for node in graph.node for name in node.output}

    def get_producer(name):
        node = producers[name]
        return get_producer(node.input[0]) if node.op_type == "Cast" else node

    attention_count = 0
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[0] not in producers:
            continue
        if (softmax := get_producer(node.input[0])).op_type == "Softmax":
            scores = get_producer(softmax.input[0])
            if scores.op_type == "Add":  # a relative position bias
                scores = get_producer(scores.input[0])
            assert scores.op_type == "MatMul"
            assert [get_producer(name).op_type for name in scores.input] == ["Mul", "Transpose"]
            attention_count += 1
    assert attention_count


def assert_portable(model, size_px, *, uses_sdpa=True):
    """`model` exports with static shapes, matches torch on ONNX Runtime, and builds an engine."""
    export_artifacts(model, size_px, "fp16")
    cache = ArtifactCache(model, size_px)
    graph = onnx.load(cache.get_or_export_graph("fp16")).graph
    assert not {node.op_type for node in graph.node} & {"If", "Loop", "Shape", "Sin", "Cos", "Tile"}
    constants = {tensor.name for tensor in graph.initializer}
    assert not [n for n in graph.node if n.op_type == "Resize" and n.input[0] in constants]
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer)
    validate_backend(CpuBackend(cache, "fp16"), cache.load_reference(), "fp16")
    if not isinstance(model.source, OnnxSource):
        if uses_sdpa and any(node.op_type == "Softmax" for node in graph.node):
            assert_explicit_attention(graph)
        image = render_scoring_image(1, size_px)  # differs from the traced image
        expected = load_network(model, size_px)(torch.from_numpy(image))[0].numpy()
        name = INVERSE_DEPTH if model.spec.has_maps else PREDICTION_OUTPUT
        actual = CpuBackend(cache, "fp32").run({IMAGE_INPUT: image})[name]
        assert np.abs(actual - expected).max() < 1e-3 * np.ptp(expected)
    if find_spec("tensorrt_rtx"):
        assert get_or_build_engine(cache, "fp16", gpu_name=None).stat().st_size > 1000
