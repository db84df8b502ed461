"""File names of a model's artifacts, which are the same in the cache and in an export."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.cache import has_valid_checksum
from dinodepth_ros.models.model import FAST_SUFFIX, Model, SdtSource
from dinodepth_ros.models.spec import format_size

Precision = Literal["fp32", "fp16", "int8"]
HYPERPARAMETERS_FILE, FAST_TAIL_FILE = "details.json", "tail.safetensors"


def get_graph_file_name(size_px: Size, precision: Precision) -> str:
    return f"{format_size(size_px)}-{precision}.onnx"


def get_reference_file_name(size_px: Size) -> str:
    """The file holds an image, under IMAGE_INPUT, and its FP32 outputs on the CPU."""
    return f"{format_size(size_px)}-reference.npz"


def get_hyperparameters_path(model: Model, source: SdtSource) -> Path:
    """The fast variant of an SDT model shares the full variant's search result."""
    full_source = replace(source, use_fast_tail=False)
    full_model = Model(model.name.removesuffix(FAST_SUFFIX), model.spec, full_source)
    return full_model.cache_directory / HYPERPARAMETERS_FILE


def needs_sdt_preparation(model: Model) -> bool:
    """Whether `model` is an SDT model whose hyperparameters or fast tail are not in the cache."""
    if not isinstance(source := model.source, SdtSource):
        return False
    return not has_valid_checksum(get_hyperparameters_path(model, source)) or (
        source.use_fast_tail and not has_valid_checksum(model.cache_directory / FAST_TAIL_FILE)
    )
