"""Reads and writes the manifest of a model directory: a head on a backbone, or exported graphs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.models.model import (
    HEAD_TYPES,
    LITE,
    PLANES,
    PLANES_HEAD_PARTS,
    BackboneSource,
    ExportedSource,
    Model,
    SdtSource,
    TrainedHeadSource,
)
from dinodepth_ros.models.spec import (
    DISPARITY,
    INVERSE_DEPTH,
    METRIC_DEPTH,
    OUTPUT_TYPES,
    ModelSpec,
)

MIN_FORMAT_VERSION, FORMAT_VERSION = 2, 4
MANIFEST_FILE = "model.json"
HEAD_FILE, TWO_VIEW_WEIGHTS_FILE = "head.safetensors", "pairs.npz"
SDT, EXPORTED = "sdt", "exported"  # the architectures besides HEAD_TYPES


def read_model_directory(name: str, directory: Path) -> Model:
    path = directory / MANIFEST_FILE
    try:
        content = json.loads(path.read_bytes())  # each parser pops the keys that it reads
        version = int(content.pop("format_version"))
        if not MIN_FORMAT_VERSION <= version <= FORMAT_VERSION:
            fix = "upgrade dinodepth_ros" if version > FORMAT_VERSION else "train the model again"
            raise DinoDepthError(
                f"{directory} has format version {version} and this release reads "
                f"{MIN_FORMAT_VERSION} to {FORMAT_VERSION}: {fix}"
            )
        if (architecture := content.pop("architecture", LITE)) == EXPORTED:
            spec = _parse_exported_spec(directory, content["description"])
            return Model(name, spec, ExportedSource(path))
        if architecture in HEAD_TYPES:
            model = _parse_trained_model(name, directory, architecture, version, content)
        elif architecture == SDT:
            model = _parse_sdt_model(name, directory, content)
        else:
            raise ValueError(
                f"architecture {architecture!r} is not {', '.join(HEAD_TYPES)}, {SDT} or {EXPORTED}"
            )
        if content:
            raise ValueError(f"{', '.join(content)} is not a key for architecture {architecture}")
        return model
    except KeyError as error:
        raise DinoDepthError(f"{path} is corrupt: it has no {error}") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise DinoDepthError(f"{path} is corrupt: {error}") from None


def write_trained_manifest(
    directory: Path,
    backbone: BackboneSource,
    spec: ModelSpec,
    head_type: str,
    disabled_parts: Sequence[str],
) -> None:
    _write_manifest(
        directory,
        architecture=head_type,
        backbone=str(backbone.name),
        backbone_revision=backbone.revision,
        taps=backbone.taps,
        patch_px=spec.patch_px,
        patches=spec.patches,
        output=spec.output,
        pairs=bool(spec.pairs),
        **({"without": disabled_parts} if disabled_parts else {}),
    )


def write_exported_manifest(directory: Path, model: Model, spec: ModelSpec) -> None:
    content, origin = asdict(spec) | {"pairs": bool(spec.pairs)}, model.cache_directory.name
    _write_manifest(directory, architecture=EXPORTED, made_from=origin, description=content)


def _write_manifest(directory: Path, **content: Any) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
    (directory / MANIFEST_FILE).write_text(f"{text}\n")


def _parse_two_view_path(directory: Path, content: dict[str, Any]) -> Path | None:
    return directory / TWO_VIEW_WEIGHTS_FILE if content.pop("pairs", False) else None


def _parse_exported_spec(directory: Path, content: dict[str, Any]) -> ModelSpec:
    if content["output"] not in OUTPUT_TYPES:
        raise ValueError(f"output is not one of {', '.join(OUTPUT_TYPES)}")
    content["fixed_px"] = content["fixed_px"] and tuple(content["fixed_px"])
    content["exported_px"] = tuple(map(tuple, content["exported_px"]))
    content["pairs"] = _parse_two_view_path(directory, content)
    return ModelSpec(**content)


def _parse_trained_model(
    name: str, directory: Path, head_type: str, version: int, content: dict[str, Any]
) -> Model:
    backbone, head_path, spec = _parse_backbone_and_head(name, directory, content)
    disabled_parts = tuple(content.pop("without", ())) if head_type == PLANES else ()
    if not set(disabled_parts) <= set(PLANES_HEAD_PARTS):
        raise ValueError(f"without may list only {', '.join(PLANES_HEAD_PARTS)}")
    if (output := content.pop("output", INVERSE_DEPTH)) not in (INVERSE_DEPTH, METRIC_DEPTH):
        raise ValueError(f"output is not {INVERSE_DEPTH} or {METRIC_DEPTH}")
    spec = replace(spec, output=output, pairs=_parse_two_view_path(directory, content))
    source = TrainedHeadSource(backbone, head_path, version, head_type, disabled_parts)
    return Model(name, spec, source)


def _parse_sdt_model(name: str, directory: Path, content: dict[str, Any]) -> Model:
    backbone, head_path, spec = _parse_backbone_and_head(name, directory, content)
    if not isinstance(use_fast_tail := content.pop("fast", False), bool):
        raise ValueError("fast must be true or false")
    hyperparameters = tuple(sorted(content.pop("details", {}).items()))
    spec = replace(spec, output=DISPARITY, has_maps=False)
    return Model(name, spec, SdtSource(backbone, head_path, use_fast_tail, hyperparameters))


def _parse_backbone_and_head(
    name: str, directory: Path, content: dict[str, Any]
) -> tuple[BackboneSource, Path, ModelSpec]:
    if not (head_path := directory / HEAD_FILE).is_file():
        raise DinoDepthError(f"no model {name!r}: {head_path} does not exist")
    repository = content.pop("backbone")
    backbone = BackboneSource(
        directory / repository if (directory / repository).is_dir() else repository,
        content.pop("backbone_revision", "main"),
        tuple(map(int, content.pop("taps"))),
    )
    patch_px, patch_count = int(content.pop("patch_px")), int(content.pop("patches"))
    if min(patch_px, patch_count) < 1:
        raise ValueError("patch_px and patches must be positive")
    return backbone, head_path, ModelSpec(patch_px=patch_px, patches=patch_count)
