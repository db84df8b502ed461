"""Exports a model's reference outputs and its ONNX graphs, for one input size."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.geometry.rectification import compute_aspect_ratio_mismatch, get_image_size
from dinodepth_ros.models.artifact_paths import (
    Precision,
    get_graph_file_name,
    get_reference_file_name,
    needs_sdt_preparation,
)
from dinodepth_ros.models.cache import get_or_create_file
from dinodepth_ros.models.model import Model, OnnxSource, TrainedHeadSource, TransformersSource
from dinodepth_ros.models.spec import (
    DISPARITY,
    IMAGE_INPUT,
    MAP_OUTPUTS,
    PREDICTION_OUTPUT,
    format_size,
)
from dinodepth_ros.tools.export.execution import execute_with_numpy, execute_with_onnxruntime
from dinodepth_ros.tools.export.fp16_conversion import convert_to_fp16
from dinodepth_ros.tools.export.onnx_wrapper import wrap_onnx_graph
from dinodepth_ros.tools.export.reference_image import load_calibration_images, load_reference_image
from dinodepth_ros.tools.export.template import instantiate_template, matches_template

MIN_OUTPUT_PX = 16
MAX_OUTPUT_MISMATCH = 1.1  # between the aspect ratios of output and input

logger = logging.getLogger(__name__)


def export_artifacts(model: Model, size_px: Size, precision: Precision | None) -> None:
    """Cache the reference outputs and, unless `precision` is None, the graph in that precision."""
    exporter = _Exporter(model, size_px)
    reference_path = model.cache_directory / get_reference_file_name(size_px)
    get_or_create_file(reference_path, exporter.write_reference)
    if precision:
        exporter.get_or_export_graph(precision)


class _Exporter:
    """Imports torch only for a model that has neither an ONNX file nor the graph template."""

    def __init__(self, model: Model, size_px: Size) -> None:
        self._model, self._size_px = model, size_px
        self._output_names = MAP_OUTPUTS if model.spec.has_maps else (PREDICTION_OUTPUT,)
        self._image = load_reference_image(size_px)
        self._has_template = matches_template(model.source)
        self._execute = execute_with_numpy if self._has_template else execute_with_onnxruntime

    def get_or_export_graph(self, precision: Precision) -> Path:
        writers = {"fp32": self._write_fp32, "fp16": self._write_fp16, "int8": self._write_int8}
        path = self._model.cache_directory / get_graph_file_name(self._size_px, precision)
        return get_or_create_file(path, writers[precision])

    def write_reference(self, path: Path) -> None:
        if self._has_template or isinstance(self._model.source, OnnxSource):
            (outputs,) = self._execute(self._source_graph, [self._image])
        else:
            outputs = [output.numpy() for output in self._network(self._image_tensor)]
        name, depth = self._model.name, np.squeeze(outputs[0])
        if depth.ndim != 2 or min(depth.shape) < MIN_OUTPUT_PX:
            raise DinoDepthError(f"{name} outputs shape {outputs[0].shape}, not one depth map")
        if (
            compute_aspect_ratio_mismatch(get_image_size(depth), self._size_px)
            > MAX_OUTPUT_MISMATCH
        ):
            raise DinoDepthError(f"{name} outputs {depth.shape}, not its input's aspect ratio")
        if self._model.spec.output != DISPARITY and not (depth > 0).any():
            raise DinoDepthError(f"{name} outputs no positive value, so it is not a depth model")
        if not all(np.isfinite(output).all() for output in outputs) or not np.ptp(depth):
            raise DinoDepthError(f"{name} outputs a constant or non-finite depth map in FP32")
        arrays: dict[str, Any] = {IMAGE_INPUT: self._image}
        arrays.update(zip(self._output_names, outputs, strict=True))
        np.savez_compressed(path, **arrays)

    @cached_property
    def _network(self) -> Any:
        from dinodepth_ros.models.architectures.loading import load_network

        logger.info("Loading the weights of %s", self._model.name)
        if needs_sdt_preparation(self._model):
            from dinodepth_ros.tools.export.sdt_preparation import prepare_sdt_model

            prepare_sdt_model(self._model)
        return load_network(self._model, self._size_px)

    @property
    def _image_tensor(self) -> Any:
        import torch

        return torch.from_numpy(self._image)

    @cached_property
    def _source_graph(self) -> onnx.ModelProto:
        if isinstance(source := self._model.source, OnnxSource):
            return wrap_onnx_graph(source, self._size_px)
        if self._has_template:
            assert isinstance(source, TrainedHeadSource)
            logger.info("Loading the weights of %s", self._model.name)
            return instantiate_template(source, self._size_px)
        from dinodepth_ros.tools.export.tracing import trace_module

        return trace_module(
            self._network,
            (self._image_tensor,),
            input_names=[IMAGE_INPUT],
            output_names=self._output_names,
        )

    def _log_export(self, precision: str) -> None:
        logger.info("Exporting the model for %s in %s", format_size(self._size_px), precision)

    def _write_fp32(self, path: Path) -> None:
        self._log_export("fp32")
        if isinstance(self._model.source, OnnxSource | TransformersSource):
            from dinodepth_ros.tools.export.constant_folding import write_folded_graph

            write_folded_graph(self._source_graph, path)
        else:  # already folded
            onnx.save(self._source_graph, path)

    def _write_fp16(self, path: Path) -> None:
        graph = onnx.load(self.get_or_export_graph("fp32"))
        self._log_export("fp16")
        images = load_calibration_images(self._size_px)
        onnx.save(convert_to_fp16(graph, images, self._execute), path)

    def _write_int8(self, path: Path) -> None:
        """Quantize only the transformer blocks: the patch embedding and head are too sensitive."""
        from onnxruntime.quantization import QuantType, quantize_dynamic

        graph = onnx.load(self.get_or_export_graph("fp32"))
        self._log_export("int8")
        del graph.graph.value_info[:]
        block_nodes = [node.name for node in graph.graph.node if "backbone.blocks." in node.name]
        quantize_dynamic(
            graph,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=block_nodes,
            per_channel=True,
            reduce_range=True,  # full-range weights saturate on x86 processors without VNNI
            weight_type=QuantType.QInt8,
        )
