"""Writes a directory that runs without network access, torch or, on TensorRT, ONNX Runtime."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import get_args

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import create_output
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.backends.tensorrt_engine import get_or_build_engine
from dinodepth_ros.inference.jobs import run_job
from dinodepth_ros.inference.session import (
    InferenceSession,
    get_precision_variants,
    load_backend_class,
)
from dinodepth_ros.inference.validation import validate_backend
from dinodepth_ros.models.artifact_paths import (
    HYPERPARAMETERS_FILE,
    Precision,
    get_hyperparameters_path,
    needs_sdt_preparation,
)
from dinodepth_ros.models.cache import get_checksum_path
from dinodepth_ros.models.manifest import (
    TWO_VIEW_WEIGHTS_FILE,
    read_model_directory,
    write_exported_manifest,
)
from dinodepth_ros.models.model import ExportedSource, Model, SdtSource
from dinodepth_ros.models.spec import IMAGE_INPUT, format_size

logger = logging.getLogger(__name__)


def write_bundle(model: Model, camera_sizes_px: Sequence[Size], directory: Path) -> None:
    if isinstance(model.source, ExportedSource):
        raise DinoDepthError(
            f"{model.name} is already exported; to build its engine, pass it to `dinodepth doctor`"
        )
    sizes_px = tuple(dict.fromkeys(map(model.spec.compute_input_size, camera_sizes_px)))
    with create_output(directory) as temporary_path:
        temporary_path.mkdir()
        for size_px in sizes_px:
            _add_graphs(ArtifactCache(model, size_px), temporary_path)
        if needs_sdt_preparation(model):
            run_job("dinodepth_ros.tools.export.sdt_preparation:prepare_sdt_model", (model,))
        if isinstance(model.source, SdtSource):
            path = get_hyperparameters_path(model, model.source)
            shutil.copyfile(path, temporary_path / HYPERPARAMETERS_FILE)
        if model.spec.pairs:
            shutil.copyfile(model.spec.pairs, temporary_path / TWO_VIEW_WEIGHTS_FILE)
        write_exported_manifest(temporary_path, model, replace(model.spec, exported_px=sizes_px))
        _add_engines(read_model_directory(str(directory), temporary_path), temporary_path)


def _add_graphs(cache: ArtifactCache, directory: Path) -> None:
    cpu_precisions = get_precision_variants("cpu", cache.model)
    for precision in get_args(Precision):
        if precision in ("fp16", *cpu_precisions):
            _copy_with_checksum(cache.get_or_export_graph(precision), directory)
        if precision in cpu_precisions:
            with closing(load_backend_class("cpu")(cache, precision)) as backend:
                difference = validate_backend(backend, cache.load_reference(), precision)
            size = format_size(cache.size_px)
            logger.info("%s in %s differs from the reference by %.1e", size, precision, difference)
    _copy_with_checksum(cache.reference_path, directory)


def _add_engines(exported: Model, directory: Path) -> None:
    try:
        load_backend_class("tensorrt")
        from dinodepth_ros.inference.cuda_graph import CudaDevice

        for size_px in exported.spec.exported_px:
            cache = ArtifactCache(exported, size_px)
            with closing(InferenceSession(exported, "tensorrt")) as session:
                session.run({IMAGE_INPUT: cache.load_reference()[IMAGE_INPUT]})
            _copy_with_checksum(
                get_or_build_engine(cache, session.status.variant, CudaDevice().name), directory
            )
    except DinoDepthError as error:
        logger.warning("The export has no engine (%s); the robot builds one on first use", error)


def _copy_with_checksum(path: Path, directory: Path) -> None:
    for file in (path, get_checksum_path(path)):
        shutil.copyfile(file, directory / file.name)
