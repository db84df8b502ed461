"""Checks what a caller gives, and copies it, since callers reuse their buffers."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.calibration import Calibration, read_calibration
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings, parse_settings
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.geometry.se3 import from_vector, to_vector
from dinodepth_ros.ros.decoding.images import validate_image_size
from dinodepth_ros.ros.decoding.poses import MAX_DISTANCE_M

MAX_STAMP_S = 2**32
_ROTATION_TOLERANCE = 0.002  # of a rotation that was written with three decimals


def parse_keyword_settings(values: Mapping[str, Any], names: Collection[str]) -> Settings:
    """Of the node's settings, only these `names` mean something to the caller."""
    if unknown := sorted(values.keys() - names):
        raise DinoDepthError(f"there is no setting {unknown[0]!r}; there are: {', '.join(names)}")
    return parse_settings({name: str(np.asarray(value).tolist()) for name, value in values.items()})


def parse_calibration(source: Any, distortion: Any, model: str, size_px: Any) -> Calibration:
    coefficients = _parse_numbers(distortion, "distortion").ravel().tolist()
    size = _parse_numbers(size_px, "size_px", (2,))
    if isinstance(source, str | os.PathLike):
        if coefficients or size.any():
            raise DinoDepthError("distortion and size_px go with a matrix; a file has its own")
        return read_calibration(os.fspath(source), image_topic="")
    matrix = _parse_numbers(source, "calibration", (3, 3))
    if matrix[1, 0] or matrix[2].tolist() != [0, 0, 1]:
        raise DinoDepthError("calibration must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
    return Calibration((int(size[0]), int(size[1])), matrix.ravel().tolist(), model, coefficients)


def parse_rgb(image: Any) -> Array:
    pixels = np.array(image, order="C")
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        actual = f"{pixels.dtype} {pixels.shape}" if pixels.ndim else type(image).__name__
        raise DinoDepthError(f"an image must be uint8, (H, W, 3) RGB or (H, W) gray, not {actual}")
    validate_image_size(get_image_size(pixels))
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def parse_pose(matrix: Any) -> Pose:
    pose = _parse_numbers(matrix, "pose", (4, 4))
    if np.abs(pose).max() < MAX_DISTANCE_M:
        rigid = from_vector(to_vector(pose))
        if np.abs(rigid - pose).max() < _ROTATION_TOLERANCE:
            return rigid
    raise DinoDepthError(
        "pose must be a rotation, a position in meters in its last column, and a last row of "
        "0 0 0 1"
    )


def parse_stamp_ns(stamp_s: Any) -> int:
    seconds = float(_parse_numbers(stamp_s, "stamp_s", ()))
    if abs(seconds) > MAX_STAMP_S:
        raise DinoDepthError(f"stamp_s is {seconds:g}; it must be in seconds")
    return round(seconds * 1e9)


def _parse_numbers(value: Any, name: str, shape: tuple[int, ...] | None = None) -> Array:
    try:
        numbers = np.array(value, dtype=float)
    except (TypeError, ValueError):
        raise DinoDepthError(f"{name} must be numeric, not {type(value).__name__}") from None
    if shape is not None and numbers.shape != shape:
        expected = f"of shape {shape}" if shape else "one number"
        raise DinoDepthError(f"{name} must be {expected}, not of shape {numbers.shape}")
    if not np.isfinite(numbers).all():
        raise DinoDepthError(f"{name} must be finite")
    return numbers
