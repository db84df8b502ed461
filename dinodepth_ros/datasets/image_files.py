"""Reads and writes image files."""

from pathlib import Path

import cv2
import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Array

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def read_rgb_image(file: Path) -> Array:
    return cv2.cvtColor(_decode_file(file, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def read_uint16_image(file: Path, channels: int = 1) -> Array:
    """Return a 16-bit image unconverted: (H, W), or (H, W, 3) in BGR order."""
    pixels = _decode_file(file, cv2.IMREAD_UNCHANGED)
    if pixels.dtype != np.uint16 or np.atleast_3d(pixels).shape[2] != channels:
        expected = "grayscale" if channels == 1 else "color"
        raise DinoDepthError(f"{file} is not a 16-bit {expected} image")
    return pixels


def _decode_file(file: Path, flags: int) -> Array:
    if not file.is_file():
        raise DinoDepthError(f"{file} is missing")
    data = np.fromfile(file, np.uint8)
    if not len(data) or (pixels := cv2.imdecode(data, flags)) is None:
        raise DinoDepthError(f"{file} is not a readable image")
    return pixels


def write_image(path: Path, rgb: Array) -> None:
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes())
