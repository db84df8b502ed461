"""Evaluates optical flow on one image pair, with KITTI's file encoding and outlier criterion."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.image_files import read_rgb_image, read_uint16_image
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.inference.two_view import optical_flow
from dinodepth_ros.inference.two_view.network import FLOW_NETWORK, POSE_NETWORK
from dinodepth_ros.inference.two_view.posed_image import PosedImage
from dinodepth_ros.odometry.pose_cnn import estimate_relative_pose
from dinodepth_ros.training.evaluation.comparison import CandidateModel

IMAGE_FILES, GROUND_TRUTH_FLOW_FILE = ("frame1.png", "frame2.png"), "flow_gt.png"
HORIZONTAL_FOV_RAD = np.radians(80)  # assumed, because the pair has no calibration


def evaluate_optical_flow(candidates: Sequence[CandidateModel], directory: Path) -> str:
    images = [read_rgb_image(directory / name) for name in IMAGE_FILES]
    encoded = read_uint16_image(directory / GROUND_TRUTH_FLOW_FILE, channels=3)
    if any(image.shape != encoded.shape for image in images):
        names = ", ".join((*IMAGE_FILES, GROUND_TRUTH_FLOW_FILE))
        raise DinoDepthError(f"{names} in {directory} must have the same size")
    width, height = size_px = get_image_size(encoded)
    focal_px = width / 2 / np.tan(HORIZONTAL_FOV_RAD / 2)
    camera = CameraModel(size_px, (focal_px, focal_px), ((width - 1) / 2, (height - 1) / 2))
    pair = [PosedImage(rgb, camera, np.ones((1, 1))) for rgb in images]
    valid = encoded[..., 0] > 0
    true_px = (encoded[..., 2:0:-1][valid].astype(float) - 2**15) / 64

    def format_error(label: str, flow_px: Array) -> str:
        flow_px = cv2.resize(flow_px, size_px) * np.divide(size_px, get_image_size(flow_px))
        error_px = optical_flow.compute_flow_magnitude(flow_px[valid] - true_px)
        is_outlier = error_px > np.maximum(3, 0.05 * optical_flow.compute_flow_magnitude(true_px))
        return f"  {label}: mean error {error_px.mean():.2f} px, {is_outlier.mean():.1%} outliers"

    lines = [f"{directory}: optical flow; an outlier's endpoint error exceeds 3 px and 5%"]
    for candidate in candidates:
        if FLOW_NETWORK not in (networks := candidate.two_view_networks):
            lines.append(f"  {candidate.name} has no flow network; use --recipe dynamic")
            continue
        first, second = candidate.resize_pair(*pair)
        classical = optical_flow.compute_classical_flow(first, second)
        inverse_depth = candidate.predict_depth(first).inverse_depth
        pose = estimate_relative_pose(networks[POSE_NETWORK], first, second, classical)
        inputs = optical_flow.compute_flow_inputs(first, second, classical, inverse_depth, pose)
        flow_px, _ = optical_flow.estimate_flow_fields(
            networks[FLOW_NETWORK], inputs, inverse_depth, first.camera_model
        )
        lines.append(format_error(candidate.name, flow_px))
        lines.append(format_error("the classical flow that it refines", classical.flow_px))
    return "\n".join(lines)
