"""Metric depth, point clouds and ego-motion from one camera and odometry."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from dinodepth_ros.core.errors import DinoDepthError

__all__ = ["Depth", "DepthCamera", "DinoDepthError", "relative_depth"]

# Unless the user says otherwise, ONNX Runtime and the hub client report nothing about the robot.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from dinodepth_ros.api.camera import Depth, DepthCamera
    from dinodepth_ros.api.relative import relative_depth
else:

    def __getattr__(name):
        """Load NumPy, OpenCV and the pipeline only for those who use them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.api"), name)
