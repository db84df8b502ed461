"""A model's ONNX graphs and reference outputs at one input size, exported on demand."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError, EngineError
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.inference.jobs import ProgressCallback, run_job
from dinodepth_ros.models.artifact_paths import (
    Precision,
    get_graph_file_name,
    get_reference_file_name,
)
from dinodepth_ros.models.cache import has_valid_checksum
from dinodepth_ros.models.model import ExportedSource, Model


@dataclass(frozen=True)
class ArtifactCache:
    model: Model
    size_px: Size
    on_progress: ProgressCallback = lambda _: None

    @property
    def directory(self) -> Path:
        source = self.model.source
        return (
            source.manifest_path.parent
            if isinstance(source, ExportedSource)
            else self.model.cache_directory
        )

    @property
    def reference_path(self) -> Path:
        return self.directory / get_reference_file_name(self.size_px)

    def load_reference(self) -> dict[str, Array]:
        with np.load(self._get_or_export(self.reference_path, None)) as arrays:
            return dict(arrays)

    def get_or_export_graph(self, precision: Precision) -> Path:
        try:
            return self._get_or_export(
                self.directory / get_graph_file_name(self.size_px, precision), precision
            )
        except DinoDepthError as error:
            # If the weights gave a reference, another precision may still work.
            if has_valid_checksum(self.reference_path):
                raise EngineError(str(error)) from None
            raise

    def _get_or_export(self, path: Path, precision: Precision | None) -> Path:
        if has_valid_checksum(path):
            return path
        if isinstance(self.model.source, ExportedSource):
            raise DinoDepthError(f"{path} is missing or corrupt: copy the whole directory again")
        arguments = self.model, self.size_px, precision
        run_job("dinodepth_ros.tools.export.exporter:export_artifacts", arguments, self.on_progress)
        return path
