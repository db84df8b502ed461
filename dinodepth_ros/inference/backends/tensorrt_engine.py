"""Builds and caches TensorRT engines. The graph sets the precision, as TensorRT 11 requires."""

import importlib
import logging
import time
from functools import cache
from pathlib import Path
from typing import Any

from dinodepth_ros.core.errors import BackendUnavailableError, DinoDepthError, EngineError
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.jobs import run_job
from dinodepth_ros.models.cache import get_or_create_file, has_valid_checksum, read_checksum
from dinodepth_ros.models.model import sanitize_file_name

UNFUSED_VARIANT = "fp32-unfused"
FAILURE_MARKER_SUFFIX = ".failed"  # of the file that records a failed build
SCRATCH_OUTPUT_PREFIX = "scratch/"  # of outputs that only prevent layer fusion
REPORT_PERIOD_S = 10

logger = logging.getLogger(__name__)


@cache
def load_tensorrt() -> tuple[Any, Any]:
    """Return TensorRT, or else TensorRT-RTX, with the one logger that a process may give it."""
    causes = []
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            trt = importlib.import_module(name)
        except ImportError as error:
            causes.append(str(error))
            continue
        if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 3):
            raise BackendUnavailableError(f"TensorRT {trt.__version__} is older than 10.3")
        return trt, _create_logger(trt)
    raise BackendUnavailableError(causes[0])


def _create_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        last_error = ""

        def log(self, severity: Any, text: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = " ".join(text.split())[:300]

    return Logger()


def get_or_build_engine(
    cache: ArtifactCache, variant: str, gpu_name: str | None, *, rebuild: bool = False
) -> Path:
    """An engine is valid only for its graph, GPU and TensorRT version, so all three name it.

    Only TensorRT-RTX can build without a GPU.
    """
    trt, _ = load_tensorrt()
    graph = cache.get_or_export_graph("fp16" if variant == "fp16" else "fp32")
    key = f"{graph.stem}{'-unfused' * (variant == UNFUSED_VARIANT)}-{read_checksum(graph)[:8]}"
    name = sanitize_file_name(f"{key}-{gpu_name}-{trt.__name__}-{trt.__version__}.engine")
    path = cache.model.cache_directory / name
    cached = next(filter(has_valid_checksum, (path, cache.directory / name)), None)
    if cached and not rebuild:
        return cached
    if (marker := path.with_suffix(FAILURE_MARKER_SUFFIX)).exists():
        raise EngineError(f"{marker.read_text()} (delete {marker} to try again)")
    if rebuild:
        path.unlink(missing_ok=True)
    try:
        run_job(f"{__name__}:make_engine", (graph, variant, gpu_name, path), cache.on_progress)
    except DinoDepthError as error:
        raise EngineError(str(error)) from None
    return path


def make_engine(graph: Path, variant: str, gpu_name: str | None, path: Path) -> None:
    try:
        get_or_create_file(
            path,
            lambda target: target.write_bytes(_build_serialized_engine(graph, variant, gpu_name)),
        )
    except EngineError as error:
        if "memory" not in str(error).lower():  # which may be free next time
            path.with_suffix(FAILURE_MARKER_SUFFIX).write_text(str(error))
        raise


def _build_serialized_engine(graph: Path, variant: str, gpu_name: str | None) -> Any:
    activity = f"Building a TensorRT engine in {variant} for {gpu_name}"
    logger.info("%s (this happens once, and takes minutes)", activity)
    trt, trt_logger = load_tensorrt()
    builder = trt.Builder(trt_logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, trt_logger)
    if not parser.parse_from_file(str(graph)):
        raise EngineError(f"TensorRT cannot read {graph}: {parser.get_error(0)}")
    config = builder.create_builder_config()
    config.progress_monitor = monitor = _create_progress_monitor(trt, activity)
    if gpu_name and trt.__name__ == "tensorrt_rtx":  # by default it builds for a list of cards
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    if variant == UNFUSED_VARIANT:
        _prevent_attention_fusion(trt, network)
        config.builder_optimization_level = 0
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise EngineError(
            f"TensorRT could not build an engine from {graph}: {trt_logger.last_error}"
        )
    logger.info("Built it in %.0f s", time.monotonic() - monitor.start_s)
    return engine


def _prevent_attention_fusion(trt: Any, network: Any) -> None:
    """Some releases fuse attention wrongly. A tensor that is an output cannot be fused away."""
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type == trt.LayerType.SOFTMAX and not layer.get_output(0).is_network_output:
            layer.get_output(0).name = f"{SCRATCH_OUTPUT_PREFIX}{index}"
            network.mark_output(layer.get_output(0))


def _create_progress_monitor(trt: Any, activity: str) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.start_s = self._logged_s = time.monotonic()
            self._steps: dict[str, int] = {}

        def phase_start(self, phase: str, _parent: str | None, steps: int) -> None:
            self._steps[phase] = steps

        def phase_finish(self, phase: str) -> None:
            pass

        def step_complete(self, phase: str, step: int) -> bool:
            if (now_s := time.monotonic()) - self._logged_s >= REPORT_PERIOD_S:
                self._logged_s, steps = now_s, self._steps.get(phase, "?")
                elapsed_s = now_s - self.start_s
                logger.info(
                    "%s (%.0f s; %s, %s of %s)", activity, elapsed_s, phase, step + 1, steps
                )
            return True

    return Monitor()
