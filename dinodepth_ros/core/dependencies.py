"""How to install each Python dependency on this machine."""

import platform
import sys

_TRAIN_EXTRA = "install the `train` extra (pip install '.[train]' in a clone)"
_INSTALL_HINTS = {  # by top-level module
    "cuda": "for a GPU, pip install cuda-bindings with the driver's major CUDA version",
    "h5py": _TRAIN_EXTRA,
    "onnxruntime": "pip install onnxruntime, to run on the CPU",
    "pyarrow": _TRAIN_EXTRA,
    "rclpy": "for the node, source /opt/ros/DISTRO/setup.bash",
    "tensorboard": _TRAIN_EXTRA,
    "tensorrt": "pip install tensorrt",
    "torch": f"to train, {_TRAIN_EXTRA}; to export models other than `lite`, the `export` extra",
    "transformers": "for Depth Anything, similar models and ResNet encoders, the `export` extra",
}
_JETSON_INSTALL_HINTS = {
    "onnxruntime": "TensorRT does not need it, and PyPI's build is reported to crash on an Orin",
    "tensorrt": (
        "apt install python3-libnvinfer, and create the virtual environment with "
        "--system-site-packages"
    ),
    "torch": (
        "train, or export models other than `lite`, on a desktop; on a Jetson, use only "
        "NVIDIA's build of torch for its JetPack"
    ),
}


def is_jetson() -> bool:
    """Apply the same test of the kernel release as the environment markers in setup.py."""
    return any(tag in platform.release() for tag in ("tegra", "l4t"))


def get_install_hint(module_name: str) -> str:
    """Return how to install `module_name`, or "" if every installation of this package has it."""
    package = module_name.partition(".")[0]
    hints = _INSTALL_HINTS
    if is_jetson():
        cuda_major = 12 if sys.version_info < (3, 11) else 13  # JetPack 6 or 7
        cuda_hint = f"pip install 'cuda-bindings=={cuda_major}.*'"
        hints = hints | _JETSON_INSTALL_HINTS | {"cuda": cuda_hint}
    return hints.get(package, "")
