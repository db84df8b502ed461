"""Encodes images, depth and point clouds as compact base64 strings, which images.js decodes."""

import base64
import zlib
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.depth.postprocessing import POINT_DTYPE
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import (
    MAX_FOV_RAD,
    get_image_size,
    limit_image_size,
    resize_image,
)

MAX_IMAGE_PIXELS, MAX_DEPTH_PIXELS = 480 * 360, 240 * 180
# A code is 0 if unknown, 1 if too far and 2 if too near; else log steps from MIN_DEPTH_M.
MIN_DEPTH_M, LOG_STEP = 0.001, 0.005
FISHEYE_SIZE_PX = 144  # no finer than the point cloud, so that there are no holes
FISHEYE = CameraModel(
    (FISHEYE_SIZE_PX,) * 2,
    (FISHEYE_SIZE_PX / MAX_FOV_RAD,) * 2,
    ((FISHEYE_SIZE_PX - 1) / 2,) * 2,
    is_fisheye=True,
)


def encode_thumbnail(rgb: Array) -> str:
    size_px = limit_image_size(get_image_size(rgb), MAX_IMAGE_PIXELS)
    bgr = cv2.cvtColor(resize_image(rgb, size_px), cv2.COLOR_RGB2BGR)
    data = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 70])[1]
    return base64.b64encode(data.tobytes()).decode()


def encode_depth_thumbnail(depth_m: Array, camera: CameraModel) -> dict[str, Any]:
    """Use nearest-neighbor resizing, because averaging creates flying pixels at edges."""
    camera = camera.resize_to(limit_image_size(camera.size_px, MAX_DEPTH_PIXELS))
    depth_m = cv2.resize(depth_m, camera.size_px, interpolation=cv2.INTER_NEAREST_EXACT)
    is_valid = np.isfinite(depth_m) & (depth_m > 0)
    steps = np.log(np.where(is_valid, depth_m, 1) / MIN_DEPTH_M) / LOG_STEP
    codes = np.select([is_valid, depth_m > 0, depth_m < 0], [np.rint(steps).clip(3), 1, 2])
    deltas = np.diff(codes.ravel(), prepend=0).astype("<i2")  # deltas compress better
    return {
        "size_px": camera.size_px,
        "focal_px": camera.focal_px,
        "center_px": camera.center_px,
        "is_fisheye": camera.is_fisheye,
        "quantization": (MIN_DEPTH_M, LOG_STEP),
        "range_m": np.quantile(depth_m[is_valid], [0.02, 0.5, 0.98]) if is_valid.any() else None,
        "data": base64.b64encode(zlib.compress(deltas.tobytes())).decode(),
    }


def encode_peripheral_points(cloud: Any, pinhole: CameraModel) -> dict[str, Any] | None:
    """Encode the PointCloud2's points outside `pinhole`, if any, as fisheye color and range."""
    points = np.frombuffer(cloud.data, POINT_DTYPE)
    points_m = np.column_stack([points[axis] for axis in "xyz"])
    pixels, in_fisheye = FISHEYE.project_points(points_m)
    if not (is_peripheral := in_fisheye & ~pinhole.project_points(points_m)[1]).any():
        return None
    x, y = np.rint(pixels[is_peripheral]).astype(int).clip(0, FISHEYE_SIZE_PX - 1).T
    range_m = np.full((FISHEYE_SIZE_PX, FISHEYE_SIZE_PX), np.nan, np.float32)
    range_m[y, x] = np.linalg.norm(points_m[is_peripheral], axis=1)
    colors = points["rgb"][is_peripheral, None] >> [16, 8, 0] & 255  # (N, 3)
    rgb = np.empty((FISHEYE_SIZE_PX, FISHEYE_SIZE_PX, 3), np.uint8)
    rgb[:] = colors.mean(axis=0)  # JPEG would smear black into the points
    rgb[y, x] = colors
    return {"image": encode_thumbnail(rgb), "depth": encode_depth_thumbnail(range_m, FISHEYE)}
