"""Reads images from a stationary camera: one scene, or one scene per subdirectory."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from dinodepth_ros.core.calibration import Calibration
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.image_files import IMAGE_SUFFIXES, read_rgb_image
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import Rectifier, get_image_size

MAX_PIXELS = 1280 * 960
MIN_VALID_FRACTION = 0.01  # of a scene's pixels; fewer labels are likely to be false positives


def list_scene_directories(root: Path) -> list[Path]:
    if not root.is_dir():
        raise DinoDepthError(f"{root} is not a directory")
    if len(list_image_files(root)) > 1:
        return [root]
    if scenes := [path for path in _list_entries(root) if path.is_dir() and list_image_files(path)]:
        return scenes
    raise DinoDepthError(f"neither {root} nor its subdirectories contain images")


def list_image_files(directory: Path) -> list[Path]:
    return [path for path in _list_entries(directory) if path.suffix.lower() in IMAGE_SUFFIXES]


def create_rectifier(file: Path, calibration: Calibration) -> Rectifier:
    try:
        size_px = get_image_size(read_rgb_image(file))
        return Rectifier(calibration.create_camera_model(size_px, rectified=False), MAX_PIXELS)
    except DinoDepthError as error:
        raise DinoDepthError(f"{file.parent}: {error}") from None


def read_rectified_images(files: Sequence[Path], rectifier: Rectifier) -> Iterator[Array]:
    for file in files:
        if get_image_size(rgb := read_rgb_image(file)) != rectifier.camera_model.size_px:
            raise DinoDepthError(f"{file} differs in size from the other images")
        yield rectifier.rectify_image(rgb)


def to_grayscale(rgb: Array) -> Array:
    return cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2GRAY)


def _list_entries(directory: Path) -> list[Path]:
    """Skip hidden files, and sort in natural order: 2 before 10."""
    paths = (path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda m: m[0].zfill(20), p.name.lower()))
