"""Labeled images from a bag: its ground truth depth, supplemented by landmarks."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.datasets.ground_truth import reproject_depth
from dinodepth_ros.datasets.sample_extraction import extract_samples
from dinodepth_ros.datasets.samples import LabeledImage, SequenceSample

LANDMARK_RADIUS_PX = 2


def extract_labeled_images(
    path: Path, overrides: Mapping[str, Any], *, use_ground_truth: bool = True
) -> Iterator[LabeledImage]:
    """Yield the frames with ground truth or, if the bag has none, those with landmarks."""
    samples = extract_samples(path, overrides, use_ground_truth=use_ground_truth)
    return map(to_labeled_image, samples)


def to_labeled_image(sample: SequenceSample) -> LabeledImage:
    pinhole, landmarks = sample.target_image.camera_model, sample.landmarks.select_precise()
    label_camera = pinhole.resize_to((pinhole.size_px[0] // 2, pinhole.size_px[1] // 2))
    labels = np.zeros(label_camera.size_px[::-1], dtype=np.float32)
    pixels = np.rint(label_camera.project_points(landmarks.rays)[0]).astype(int)
    depths_m = landmarks.rays[:, 2] / landmarks.inverse_range
    for pixel, depth_m in zip(pixels.tolist(), depths_m.tolist(), strict=True):
        cv2.circle(labels, pixel, LANDMARK_RADIUS_PX, (depth_m,), -1)
    if sample.ground_truth_m is not None:
        ground_truth_m = reproject_depth(sample.ground_truth_m, pinhole, label_camera)
        # Keep landmarks only above the ground truth's top row, outside the lidar's field of view.
        top_row = np.flatnonzero(ground_truth_m.any(axis=1)).min(initial=len(labels))
        labels[top_row:] = ground_truth_m[top_row:]
    return LabeledImage(sample.target_image.rgb, labels, pinhole)
