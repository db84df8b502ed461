"""Derives a `Model` from an ONNX file and its YAML description, or from `transformers` configs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.hub import fetch_file
from dinodepth_ros.models.model import (
    MAX_WEIGHT_BYTES,
    ChannelValues,
    Model,
    OnnxSource,
    TransformersSource,
)
from dinodepth_ros.models.spec import DISPARITY, METRIC_DEPTH, OUTPUT_TYPES, ModelSpec, format_size

TRANSFORMERS_CONFIG_FILE, _PROCESSOR_FILE = "config.json", "preprocessor_config.json"
_MODEL_TYPES = "depth_anything", "dpt", "glpn", "zoedepth"
_DEFAULT_SIZE_PX = {"width": 640, "height": 480}  # for processors that do not resize
_REQUIRED_KEYS = "output", "input_range"
_KEYS = *_REQUIRED_KEYS, "mean", "std", "channels", "size", "output_name", "max_depth"
_MAX_SIDE_PX = 4096


def import_onnx_model(name: str, path: Path) -> Model:
    yaml_path = path.with_suffix(".yaml")
    if not yaml_path.is_file():
        raise DinoDepthError(
            f"{path} needs a description in {yaml_path.name} beside it, with at least `output` "
            f"({', '.join(OUTPUT_TYPES)}) and `input_range` (1 or 255)"
        )
    files, shape, is_uint8, output_names = _inspect_graph(path)
    try:
        content = yaml.safe_load(yaml_path.read_bytes())
        if not isinstance(content, dict) or not content.keys() >= set(_REQUIRED_KEYS):
            raise ValueError(f"it must set {' and '.join(_REQUIRED_KEYS)}, as `key: value` lines")
        if unknown_keys := content.keys() - _KEYS:
            raise ValueError(f"{unknown_keys.pop()} is not one of {', '.join(_KEYS)}")
        content.setdefault("channels", "rgb")
        content.setdefault("output_name", output_names[0] if len(output_names) == 1 else "")
        channels_first = shape[1] == 3 or shape[3] != 3
        height, width = shape[2:] if channels_first else shape[1:3]
        source = OnnxSource(
            files,
            *_parse_normalization(content),
            bgr=_parse_choice(content, "channels", ("rgb", "bgr")) == "bgr",
            channels_first=channels_first,
            output_name=_parse_choice(content, "output_name", output_names),
        )
        if is_uint8 and (source.mean, source.std) != ((0,) * 3, (1,) * 3):
            raise ValueError("the input is uint8: input_range must be 255, with no mean or std")
        if not float(content.get("max_depth", 1)) > 0:
            raise ValueError("max_depth must be positive")
        spec = ModelSpec(
            _parse_choice(content, "output", OUTPUT_TYPES),
            has_maps=False,
            fixed_px=_parse_size(content, (width, height)),
            max_m=float(content["max_depth"]) if "max_depth" in content else None,
        )
    except (TypeError, ValueError, yaml.YAMLError) as error:
        raise DinoDepthError(f"{yaml_path}: {' '.join(str(error).split())}") from None
    return Model(name, spec, source)


def _inspect_graph(path: Path) -> tuple[tuple[Path, ...], list[int], bool, list[str]]:
    """Return the files, the input shape (0 where dynamic), whether it is uint8, and the outputs."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, load_external_data=False).graph
    except DecodeError:
        raise DinoDepthError(f"{path} is truncated, or is not an ONNX file") from None
    entries = [entry for tensor in graph.initializer for entry in tensor.external_data]
    files = path, *sorted({path.parent / e.value for e in entries if e.key == "location"})
    if sum(file.stat().st_size for file in files) > MAX_WEIGHT_BYTES:
        raise DinoDepthError(f"{path} exceeds the limit of {MAX_WEIGHT_BYTES / 1e9} GB")
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    shapes = [[max(d.dim_value, 0) for d in value.type.tensor_type.shape.dim] for value in inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][0] > 1 or not graph.output:
        raise DinoDepthError(
            f"{path} must take one image, as (1, 3, H, W) or (1, H, W, 3); it takes {shapes}"
        )
    is_uint8 = inputs[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    return files, shapes[0], is_uint8, [value.name for value in graph.output]


def _parse_choice(content: dict[str, Any], key: str, choices: Sequence[str]) -> str:
    text = str(content[key])
    spellings = {choice.lower(): choice for choice in choices} | {c: c for c in choices}
    if choice := spellings.get(text) or spellings.get(text.lower().replace("meters", METRIC_DEPTH)):
        return choice
    raise ValueError(f"{key} must be one of {', '.join(choices)}")


def _parse_normalization(content: dict[str, Any]) -> tuple[ChannelValues, ChannelValues]:
    """Return the mean and standard deviation in [0, 255], in the model's channel order."""
    if (maximum := float(content["input_range"])) not in (1, 255):
        raise ValueError("input_range must be 1 or 255")
    try:
        mean, std = (
            np.ones(3) * np.array(content.get(key, default), float).reshape(-1)
            for key, default in (("mean", 0), ("std", 1))
        )
    except ValueError:
        raise ValueError("mean and std must each be one number, or three in brackets") from None
    if not ((mean >= 0) & (mean <= maximum) & (std > 0) & (std <= maximum)).all():
        raise ValueError(f"mean and std must lie within the input_range of {maximum:.0f}")
    if maximum == 255 and ((mean > 0) & (mean < 1) & (std < 1)).all():
        raise ValueError("mean and std are below 1, so input_range must be 1")
    return tuple((mean * 255 / maximum).tolist()), tuple((std * 255 / maximum).tolist())


def _parse_size(content: dict[str, Any], graph_size_px: Size) -> Size:
    """A dynamic dimension of `graph_size_px` is 0."""
    value = content.get("size", graph_size_px)
    sides = value.lower().split("x") if isinstance(value, str) else np.ravel(value)
    if len(sides) != 2 or not all(0 < int(side) <= _MAX_SIDE_PX for side in sides):
        raise ValueError(f"size must be given as WIDTHxHEIGHT, each at most {_MAX_SIDE_PX}")
    size_px = int(sides[0]), int(sides[1])
    if any(fixed not in (0, side) for fixed, side in zip(graph_size_px, size_px, strict=True)):
        raise ValueError(f"the graph takes {format_size(graph_size_px)}, not size {value}")
    return size_px


def import_transformers_model(name: str, repository: str | Path) -> Model:
    config_path = fetch_file(repository, TRANSFORMERS_CONFIG_FILE)
    revision = "main" if isinstance(repository, Path) else config_path.parent.name  # the commit
    try:
        config = json.loads(config_path.read_bytes())
        if (model_type := config.get("model_type")) not in _MODEL_TYPES:
            raise DinoDepthError(
                f"{repository} has model_type {model_type}, not one of {', '.join(_MODEL_TYPES)}. "
                "If it predicts depth, export it to ONNX and add a YAML description"
            )
        processor = json.loads(fetch_file(repository, _PROCESSOR_FILE, revision).read_bytes())
        mean, std, scale = 0.0, 1.0, 1.0
        if processor.get("do_normalize", model_type != "glpn"):
            mean, std = processor["image_mean"], processor["image_std"]
        if processor.get("do_rescale", True):
            scale = 1 / processor.get("rescale_factor", 1 / 255)
        statistics = (tuple((np.ones(3) * values * scale).tolist()) for values in (mean, std))
        source = TransformersSource(repository, revision, *statistics)
        return Model(name, _derive_spec(config, processor), source)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DinoDepthError(
            f"invalid {TRANSFORMERS_CONFIG_FILE} or {_PROCESSOR_FILE} in {repository}: {error!r}"
        ) from None


def _derive_spec(config: dict[str, Any], processor: dict[str, Any]) -> ModelSpec:
    model_type = config["model_type"]
    resizes = model_type != "glpn" and processor.get("do_resize", True)
    size = processor["size"] if resizes else _DEFAULT_SIZE_PX
    width, height = (size, size) if isinstance(size, int) else (size["width"], size["height"])

    def create_spec(output: str, patch_px: int, max_m: float | None = None) -> ModelSpec:
        patch_count = width * height // patch_px**2
        return ModelSpec(output, False, patch_px, patch_count, max_m=max_m)

    if model_type == "glpn":
        return create_spec(METRIC_DEPTH, 32, config.get("max_depth", 10))
    if model_type == "zoedepth":
        if len(config.get("bin_configurations") or ()) > 1:
            raise DinoDepthError(
                "a ZoeDepth that selects between two heads cannot be exported: "
                "use Intel/zoedepth-nyu or Intel/zoedepth-kitti"
            )
        return create_spec(METRIC_DEPTH, 32)
    if model_type == "depth_anything":
        patch_px = config.get("patch_size", 14)
        if config.get("depth_estimation_type") == "metric":
            return create_spec(METRIC_DEPTH, patch_px, config.get("max_depth") or 1)
        return create_spec(DISPARITY, patch_px)
    # Meta's DPT heads on DINOv2 predict metric depth; all others derive from MiDaS.
    if (config.get("backbone_config") or {}).get("model_type") == "dinov2":
        return create_spec(METRIC_DEPTH, 14)
    return ModelSpec(DISPARITY, has_maps=False, fixed_px=(width, height))
