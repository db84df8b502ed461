"""Reads safetensors checkpoints. NumPy arrays need no torch."""

from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from dinodepth_ros.core.errors import DinoDepthError

BACKBONE_FILE = "model.safetensors"


def read_tensors(path: Path, *, framework: Literal["numpy", "torch"]) -> dict[str, Any]:
    try:
        with safe_open(path, framework) as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise DinoDepthError(
            f"{path} is corrupt or truncated ({error}): delete it, and download or copy it again"
        ) from None
