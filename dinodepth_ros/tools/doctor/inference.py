"""Checks the GPU, the back ends, the model's engine and the cache."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing

from dinodepth_ros.core.dependencies import get_install_hint, is_jetson
from dinodepth_ros.core.errors import BackendUnavailableError, DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.backends.tensorrt_engine import FAILURE_MARKER_SUFFIX, load_tensorrt
from dinodepth_ros.inference.session import (
    BACKENDS,
    InferenceSession,
    has_gpu_device,
    load_backend_class,
)
from dinodepth_ros.models.cache import get_cache_directory, has_valid_checksum
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import IMAGE_INPUT, format_size
from dinodepth_ros.tools.doctor.result import CheckResult

# The library that each back end imports into this process.
_BACKEND_LIBRARIES = {"tensorrt": "tensorrt", "cuda": "torch", "cpu": "onnxruntime"}
TIMED_S = 1.0


def check_backends(broken: Collection[str], *, has_gpu: bool) -> Iterator[CheckResult]:
    """The libraries in `broken` are not imported."""
    for name in BACKENDS if has_gpu else ["cpu"]:
        library = _BACKEND_LIBRARIES[name]
        try:
            if library in broken:
                raise BackendUnavailableError(f"{library} does not load")
            load_backend_class(name)
        except BackendUnavailableError as error:
            yield CheckResult("note", f"back end {name}", str(error), _get_backend_hint(name))
        else:
            yield CheckResult("ok", f"back end {name}", _get_version(name))


def check_gpu() -> CheckResult:
    try:
        from dinodepth_ros.inference.cuda_graph import CudaDevice

        return CheckResult("ok", "GPU", CudaDevice().name)
    except (ImportError, DinoDepthError) as error:
        if has_gpu_device():
            fix = f"{get_install_hint('cuda')}; in a container, use --runtime nvidia"
            return CheckResult("FAULT", "GPU", f"there is one, but: {error}", fix)
        return CheckResult("note", "GPU", "none, so the network runs on the CPU")


def _get_backend_hint(backend: str) -> str:
    if backend != "cuda":
        return get_install_hint(_BACKEND_LIBRARIES[backend])
    build = "NVIDIA's build of torch for this JetPack" if is_jetson() else "a CUDA build of torch"
    return f"only needed without TensorRT: install {build}"


def _get_version(backend: str) -> str:
    if backend != "tensorrt":
        return "available"
    trt, _ = load_tensorrt()
    return f"{trt.__name__} {trt.__version__}"


def check_model(settings: Settings, camera_px: Size) -> CheckResult:
    subject = f"model {settings.model}"
    try:
        model = open_model(settings.model)
        size_px = model.spec.compute_input_size(camera_px)
        with closing(InferenceSession(model, settings.backend)) as session:
            session.run(
                inputs := {IMAGE_INPUT: ArtifactCache(model, size_px).load_reference()[IMAGE_INPUT]}
            )
            start_s, run_count = time.perf_counter(), 0
            while (elapsed_s := time.perf_counter() - start_s) < TIMED_S:
                session.run(inputs)
                run_count += 1
    except (DinoDepthError, OSError) as error:
        return CheckResult("FAULT", subject, str(error))
    status = session.status
    text = (
        f"{status.backend} in {status.variant} at {format_size(size_px)}: "
        f"{status.reference_error:.2%} from the reference, "
        f"{elapsed_s / run_count * 1e3:.1f} ms per image"
    )
    if status.fallback_error:
        return CheckResult(
            "FAULT", subject, f"{text}; {status.fallback_error}", "see the back ends above"
        )
    if status.warning:
        fastest, _ = next(iter(status.rejected_variants))
        fix = (
            f"this build is right, but slower; another version of the {fastest} back end's "
            "library may do better"
        )
        return CheckResult(
            "note" if status.backend == fastest else "FAULT",
            subject,
            f"{text}; {status.warning}",
            fix,
        )
    return CheckResult("ok", subject, text)


def check_cache() -> Iterator[CheckResult]:
    directories = sorted(path for path in get_cache_directory().glob("*") if path.is_dir())
    yield CheckResult("ok", "cache", f"{get_cache_directory()}{'' if directories else ' is empty'}")
    for directory in directories:
        files = [
            path
            for path in sorted(directory.glob("[!.]*"))
            if path.suffix not in (".sha256", FAILURE_MARKER_SUFFIX)
        ]
        runnable = [path.name for path in files if path.suffix in (".onnx", ".engine")]
        size_mb = sum(path.stat().st_size for path in files) / 1e6
        text = f"{directory.name}, {size_mb:.0f} MB: {', '.join(runnable) or 'no graphs'}"
        if corrupt := [path.name for path in files if not has_valid_checksum(path)]:
            fix = "none needed: a corrupt file is made again when it is next used"
            yield CheckResult("note", "cached", f"{text}; corrupt: {', '.join(corrupt)}", fix)
        else:
            yield CheckResult("ok", "cached", text)
