"""The libraries' versions. Each is imported in a process of its own, since some crash."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dinodepth_ros.core.dependencies import get_install_hint
from dinodepth_ros.tools.doctor.result import CheckResult

REQUIRED_LIBRARIES = "numpy", "cv2", "yaml", "threadpoolctl"  # for every model and back end
LIBRARIES = (
    *REQUIRED_LIBRARIES,
    "filelock",
    "rclpy",
    "onnx",
    "onnxscript",
    "safetensors",
    "huggingface_hub",
    "onnxruntime",
    "cuda.bindings",
    "torch",
    "transformers",
    "tensorboard",
    "h5py",
    "pyarrow",
)
_REINSTALL_HINT = "install this package again by docs/install.md, and activate its environment"
_PROBE = "import sys; print(getattr(__import__(sys.argv[1], fromlist='_'), '__version__', 'found'))"


def check_libraries() -> Iterator[CheckResult]:
    system = f"{platform.python_version()} on {platform.machine()}, {sys.executable}"
    yield CheckResult("ok", "Python", system)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(_probe_library, LIBRARIES)


def _probe_library(name: str) -> CheckResult:
    fix = get_install_hint(name) or _REINSTALL_HINT
    command = [sys.executable, "-c", _PROBE, name]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if not process.returncode:
        distribution = os.environ.get("ROS_DISTRO") if name == "rclpy" else None
        return CheckResult("ok", name, distribution or process.stdout.split()[-1])
    cause = (
        process.stderr.strip().rpartition("\n")[2] or f"it crashes with status {process.returncode}"
    )
    missing_module = cause.removeprefix("ModuleNotFoundError: No module named ").strip("'")
    if missing_module in (name, name.partition(".")[0]):
        return CheckResult(
            "FAULT" if name in REQUIRED_LIBRARIES else "note", name, "not installed", fix
        )
    return CheckResult("FAULT", name, cause, f"uninstall this copy; {fix}")
