"""Labels from a depth camera in a bag, registered to the color camera."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.errors import BadMessageError, DinoDepthError
from dinodepth_ros.core.types import normalize_frame_id
from dinodepth_ros.datasets.bags import topic_selection
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.depth_labels import invert_depth
from dinodepth_ros.datasets.labeling.bag_camera import BagCamera, CameraFrame, label_sensor_messages
from dinodepth_ros.datasets.labeling.labels import (
    DepthLabels,
    create_square_kernel,
    project_visible_points,
)
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.inputs import decode_camera_info
from dinodepth_ros.ros.topics import is_rectified_topic

MAX_PLANE_ERROR = 0.04  # relative, of inverse depth from the mean of two opposite neighbors
EDGE_WIDTH_PX = 3  # the band around a depth discontinuity in which depth cameras are unreliable


def label_from_depth_camera(
    path: Path, values: Mapping[str, Any], topic: str | None, spacing_m: float
) -> Iterator[LabeledImage]:
    def label_message(message: Any, stamp_ns: int) -> tuple[CameraFrame, DepthLabels]:
        depth_m = decode_depth(message)
        frame, rectifier = nearest = camera.find_nearest_frame(stamp_ns)
        frame_id = normalize_frame_id(message.header.frame_id) or info_frame_id
        is_registered = frame_id in (frame.optical_frame, frame.calibration_frame)
        color_model = rectifier.camera_model if frame_id and is_registered else None
        model = _create_depth_model(depth_topic, info, get_image_size(depth_m), color_model)
        if not frame_id:
            raise BadMessageError("the depth image has no frame_id")
        pose = camera.lookup_optical_transform(None if is_registered else frame_id, stamp_ns, frame)
        return nearest, compute_depth_camera_labels(depth_m, model, pose, rectifier.pinhole_model)

    with BagReader(path) as bag:
        depth_topic = topic_selection.select_depth_topic(bag, topic)
        settings = topic_selection.resolve_color_camera_settings(bag, values)
        info_topic = topic_selection.get_depth_info_topic(depth_topic)
        _, info = next(bag.read_messages({info_topic}), (info_topic, None))
        info_frame_id = normalize_frame_id(info.header.frame_id) if info else ""
        camera, offset_s = BagCamera(bag, settings), settings.time_offset
        yield from label_sensor_messages(camera, depth_topic, label_message, spacing_m, offset_s)


def compute_depth_camera_labels(
    depth_m: Array, depth_model: CameraModel, camera_from_sensor: Pose, pinhole: CameraModel
) -> DepthLabels:
    """Reproject `depth_m` from `depth_model` to the color camera's `pinhole`."""
    is_valid = np.isfinite(depth_m) & (depth_m > 0)
    raw = invert_depth(np.where(is_valid, depth_m, 0).astype(np.float32))
    filtered = np.where(is_valid, cv2.medianBlur(raw, 3), np.float32(0))
    kernel = create_square_kernel(EDGE_WIDTH_PX)
    is_unreliable = cv2.dilate(_detect_depth_edges(filtered), kernel) > 0
    is_unreliable |= np.abs(raw - filtered) > MAX_PLANE_ERROR * filtered
    if not filtered[~is_unreliable].any():
        raise BadMessageError("the depth image is empty, sparse or too noisy to show a surface")
    # An unreliable pixel gives no label, but may occlude others at the nearest depth in its band.
    occluders = np.where(is_unreliable, cv2.dilate(filtered, kernel), filtered)
    rays = depth_model.unproject_pixels(depth_model.get_pixel_coordinates())
    rays = (rays / rays[:, 2:]) @ camera_from_sensor[:3, :3].T
    points_m, occluders_m = (
        rays[inverse_depth > 0] / inverse_depth[inverse_depth > 0, None] + camera_from_sensor[:3, 3]
        for inverse_depth in ((filtered * ~is_unreliable).ravel(), occluders.ravel())
    )
    gap_px = int(np.max(np.divide(pinhole.focal_px, depth_model.focal_px))) + 2
    return _fill_gaps(project_visible_points(points_m, occluders_m, pinhole, gap_px), gap_px | 1)


def _detect_depth_edges(inverse_depth: Array) -> Array:
    """Return a uint8 mask of discontinuities, flying pixels and the borders of holes."""
    kernel = np.array([[0.5, 0, -1, 0, 0.5]], np.float32)
    error_x, error_y = (np.abs(cv2.filter2D(inverse_depth, -1, k)) for k in (kernel, kernel.T))
    return np.asarray(np.maximum(error_x, error_y) > MAX_PLANE_ERROR * inverse_depth, np.uint8)


def _fill_gaps(labels: DepthLabels, window_px: int) -> DepthLabels:
    """Interpolate between labels of one surface, for a depth camera of lower resolution."""
    mask, kernel = labels.valid_mask, create_square_kernel(window_px)
    depth_m = np.where(mask, labels.depth_m, np.float32(0))
    density = cv2.blur(mask.astype(np.float32), (window_px, window_px))
    mean_m = cv2.blur(depth_m, (window_px, window_px)) / np.maximum(density, 1e-3)
    is_enclosed = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
    is_smooth = cv2.dilate(depth_m, kernel) < (1 + MAX_PLANE_ERROR) * mean_m
    return DepthLabels(np.where(mask, depth_m, mean_m), mask | (is_enclosed & is_smooth))


def _create_depth_model(
    topic: str, info: Any, size_px: Size, color_model: CameraModel | None
) -> CameraModel:
    """Without `info`, use the `color_model` of a registered image with the same aspect ratio."""
    is_rectified = is_rectified_topic(topic.removesuffix("/compressedDepth"))
    if info is not None:
        return decode_camera_info(info).create_camera_model(size_px, rectified=is_rectified)
    if color_model:
        width, height = color_model.size_px
        if abs(height * size_px[0] / width - size_px[1]) <= 1.5:
            return (color_model.to_pinhole() if is_rectified else color_model).resize_to(size_px)
    info_topic = topic_selection.get_depth_info_topic(topic)
    raise DinoDepthError(f"{topic} needs a CameraInfo on {info_topic}")
