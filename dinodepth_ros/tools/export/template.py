"""Builds a `lite` model's ONNX graph without torch, from the shipped graph template.

The template has a dynamic image size and no weights: each tensor of the backbone's and the head's
checkpoints is a graph input. `template_generation` writes it.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxscript import optimizer

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.checkpoints import BACKBONE_FILE, read_tensors
from dinodepth_ros.models.hub import fetch_file
from dinodepth_ros.models.model import (
    LITE,
    MAX_WEIGHT_BYTES,
    SHIPPED_MODELS_DIRECTORY,
    BackboneSource,
    TrainedHeadSource,
)
from dinodepth_ros.models.spec import IMAGE_INPUT

TEMPLATE_PATH = SHIPPED_MODELS_DIRECTORY / "lite" / "graph.onnx"
BACKBONE_PREFIX, HEAD_PREFIX = "backbone/", "head/"  # an input's name is a prefix and a tensor key


def matches_template(source: object) -> bool:
    """Whether `source` is a `lite` head on the default backbone and taps."""
    if not isinstance(source, TrainedHeadSource):
        return False
    return source.head_type == LITE and source.backbone == BackboneSource()


def fetch_checkpoints(source: TrainedHeadSource) -> dict[str, Path]:
    """Return the checkpoint file for each input name prefix."""
    backbone_path = fetch_file(source.backbone.name, BACKBONE_FILE, source.backbone.revision)
    return {HEAD_PREFIX: source.head_path, BACKBONE_PREFIX: backbone_path}


def instantiate_template(source: TrainedHeadSource, size_px: Size) -> onnx.ModelProto:
    """Return the FP32 graph for `size_px`, with the weights bound and all constants folded."""
    model = onnx.load(TEMPLATE_PATH)
    graph = model.graph
    for prefix, path in fetch_checkpoints(source).items():
        graph.initializer.extend(_read_initializers(path, prefix, graph.input))
    del graph.input[:]
    shape = (1, size_px[1], size_px[0], 3)
    graph.input.append(helper.make_tensor_value_info(IMAGE_INPUT, TensorProto.UINT8, shape))
    folded: onnx.ModelProto = optimizer.optimize(
        model, input_size_limit=MAX_WEIGHT_BYTES, output_size_limit=MAX_WEIGHT_BYTES
    )
    return folded


def _read_initializers(
    path: Path, prefix: str, inputs: Sequence[onnx.ValueInfoProto]
) -> Iterator[TensorProto]:
    """Yield a checkpoint's tensors, which must match the `inputs` that start with `prefix`."""
    tensors = read_tensors(path, framework="numpy")
    expected_shapes = {
        v.name.removeprefix(prefix): tuple(d.dim_value for d in v.type.tensor_type.shape.dim)
        for v in inputs
        if v.name.startswith(prefix)
    }
    for key in sorted(tensors.keys() | expected_shapes.keys()):
        shape = tensors[key].shape if key in tensors else None
        if shape != expected_shapes.get(key):
            raise DinoDepthError(
                f"{path} is corrupt: tensor {key} has shape {shape}, "
                f"expected {expected_shapes.get(key)}"
            )
        yield numpy_helper.from_array(tensors[key].astype(np.float32), prefix + key)
