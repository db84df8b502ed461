"""Runs a model on the fastest back end that passes validation, at any input size."""

import importlib
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from glob import glob
from typing import Any, cast

from dinodepth_ros.core.errors import BackendUnavailableError, DinoDepthError, EngineError
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.backends.base import Backend
from dinodepth_ros.inference.output_maps import convert_to_maps
from dinodepth_ros.inference.validation import require_finite_outputs, validate_backend
from dinodepth_ros.models.model import Model
from dinodepth_ros.models.spec import (
    IMAGE_INPUT,
)

# Fastest first, each with its precision variants from the fastest to the most conservative.
# A back end is imported only when it is tried.
BACKENDS = {
    "tensorrt": ("tensorrt_backend", "TensorRtBackend", ("fp16", "fp32", "fp32-unfused")),
    "cuda": ("torch_backend", "TorchBackend", ("fp16", "fp32")),
    "cpu": ("cpu_backend", "CpuBackend", ("int8", "fp32")),
}
GPU_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/nvhost-gpu", "/dev/nvgpu")  # desktop and Jetson

logger = logging.getLogger(__name__)


@dataclass
class BackendStatus:
    backend: str = ""  # empty until the first run
    variant: str = ""
    reference_error: float = 0.0
    activity: str = ""  # while an export or a build is under way
    fallback_error: str = ""  # when `auto` has had to leave a GPU unused
    rejected_variants: dict[tuple[str, str], str] = field(default_factory=dict)  # with the causes

    @property
    def warning(self) -> str:
        rejected = list(self.rejected_variants)  # a snapshot, since another thread may add to it
        names = ", ".join(map(" ".join, rejected))
        return names and f"rejected {names}"


def has_gpu_device() -> bool:
    return any(map(glob, GPU_DEVICE_FILES))


def get_precision_variants(backend: str, model: Model) -> list[str]:
    """Only `lite` heads have been trained with simulated INT8 quantization."""
    return [variant for variant in BACKENDS[backend][2] if variant != "int8" or model.spec.has_maps]


def load_backend_class(name: str) -> Callable[[ArtifactCache, str], Backend]:
    """Raise BackendUnavailableError if this machine lacks a library or a device."""
    module, class_name, _ = BACKENDS[name]
    try:
        backend_class: Any = getattr(
            importlib.import_module(f"{__package__}.backends.{module}"), class_name
        )
        backend_class.check_availability()
    except (ImportError, OSError, EngineError) as error:
        raise BackendUnavailableError(str(error)) from None
    return cast(Callable[[ArtifactCache, str], Backend], backend_class)


class InferenceSession:
    def __init__(self, model: Model, backend: str) -> None:
        self.model, self.status = model, BackendStatus()
        self._requested_backend = backend
        self._backend: Backend | None = None
        self._size_px: Size | None = None

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return MAP_OUTPUTS for each image of the batch, for any model."""
        height, width = inputs[IMAGE_INPUT].shape[1:3]
        while True:
            outputs = self._get_backend((width, height)).run(inputs)
            try:
                require_finite_outputs(outputs)
            except EngineError as error:
                # On the CPU in FP32 the model itself is the cause, and the frame gets no depth.
                if (self.status.backend, self.status.variant) != ("cpu", "fp32"):
                    self._reject_variant(self.status.backend, self.status.variant, error)
                    continue
            return convert_to_maps(outputs, self.model.spec, len(inputs[IMAGE_INPUT]))

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def _get_backend(self, size_px: Size) -> Backend:
        if self._backend is not None and self._size_px == size_px:
            return self._backend
        self.close()
        cache = ArtifactCache(
            self.model, size_px, lambda text: setattr(self.status, "activity", text)
        )
        skipped: list[str] = []
        for name in BACKENDS if self._requested_backend == "auto" else [self._requested_backend]:
            try:
                backend = self._open_first_valid_variant(name, cache)
            except BackendUnavailableError as error:
                skipped.append(f"{name}: {error}")
            else:
                self._size_px = size_px
                self._log_selection(name, "; ".join(skipped))
                return backend
        raise DinoDepthError(
            f"backend {self._requested_backend} cannot run here ({'; '.join(skipped)})"
        )

    def _open_first_valid_variant(self, name: str, cache: ArtifactCache) -> Backend:
        backend_class, variants = load_backend_class(name), get_precision_variants(name, self.model)
        for variant in variants:
            if (name, variant) in self.status.rejected_variants:
                continue
            try:
                self._backend = backend_class(cache, variant)
                self.status.reference_error = validate_backend(
                    self._backend, cache.load_reference(), variant
                )
            except Exception as error:  # a back end's library may fail in any way
                if isinstance(error, DinoDepthError) and not isinstance(error, EngineError):
                    raise
                self._reject_variant(name, variant, error)
            else:
                self.status.variant = variant
                return self._backend
        raise BackendUnavailableError(
            f"in {variants[-1]}, {self.status.rejected_variants[name, variants[-1]]}"
        )

    def _reject_variant(self, name: str, variant: str, error: Exception) -> None:
        with suppress(Exception):  # a GPU that has failed may fail to clean up, too
            self.close()
        self.status.rejected_variants[name, variant] = str(error)
        logger.error("The %s engine in %s is rejected: %s", name, variant, error)

    def _log_selection(self, name: str, skipped: str) -> None:
        reason = skipped or ("the fastest" if self._requested_backend == "auto" else "as set")
        status, self.status.backend = self.status, name
        logger.info("Back end: %s in %s (%s)", name, status.variant, reason)
        if name == "cpu" and skipped and has_gpu_device():
            status.fallback_error = (
                f"this machine has a GPU, but the network runs on the CPU ({reason})"
            )
            logger.error(status.fallback_error)
