"""Scores each label source against rendered ground truth."""

import cv2
import numpy as np
from support.sensors import (
    MESSAGE_BUILDER,
    PROJECTOR,
    LabelScore,
    SensorPlatform,
    compute_focusable_mask,
    create_cloud_message,
    create_header,
    create_pinhole_model,
    render_focal_stack,
    render_gray_code_captures,
    write_bag,
)

from dinodepth_ros.datasets.bag_labels import extract_labeled_images
from dinodepth_ros.datasets.labeling.captures import to_grayscale
from dinodepth_ros.datasets.labeling.depth_camera import label_from_depth_camera
from dinodepth_ros.datasets.labeling.focus import compute_focus_labels
from dinodepth_ros.datasets.labeling.gray_code import compute_gray_code_labels
from dinodepth_ros.datasets.labeling.landmarks import compute_landmark_labels
from dinodepth_ros.datasets.labeling.lidar import label_from_lidar
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording

CAMERA_MODEL = create_pinhole_model(640, 480)
DEPTH_CAMERA_MODEL = create_pinhole_model(424, 240, 0.55)
DIOPTERS = np.linspace(0.4, 3.0, 21)


def score_lidar_labels(directory, seed, camera_model=CAMERA_MODEL, *, outdoors, **lidar_options):
    robot = SensorPlatform(seed, outdoors, camera_model)
    points_m, delay_s, returns_m = robot.simulate_lidar_scan(0, **lidar_options)
    image_time_s = 0.04
    messages = [
        *robot.generate_messages([image_time_s]),
        ("/points", create_cloud_message(0, points_m, delay_s)),
    ]
    (sample,) = label_from_lidar(write_bag(directory / "bag", messages), {}, None, 1)
    visible_mask = robot.compute_visibility_mask(returns_m, image_time_s)
    truth_m = robot.render_frame(image_time_s)[1]
    # The odometry's scale error may move a return by one pixel.
    return LabelScore.from_depth(sample.depth_m, truth_m, visible_mask, tolerance_px=1)


def score_depth_camera_labels(
    directory, seed, camera_model=CAMERA_MODEL, depth_model=DEPTH_CAMERA_MODEL
):
    robot, header, image_time_s = (
        SensorPlatform(seed, camera_model=camera_model),
        create_header(0, "depth"),
        0.02,
    )
    depth_m, points_m = robot.simulate_depth_image(0, depth_model)
    messages = [
        *robot.generate_messages([image_time_s]),
        ("/depth/camera_info", MESSAGE_BUILDER.build_camera_info(header, depth_model)),
        ("/depth/image_raw", MESSAGE_BUILDER.build_depth_image(header, depth_m, "16UC1")),
    ]
    (sample,) = label_from_depth_camera(write_bag(directory / "bag", messages), {}, None, 1)
    visible_mask = robot.compute_visibility_mask(points_m, image_time_s)
    return LabelScore.from_depth(sample.depth_m, robot.render_frame(image_time_s)[1], visible_mask)


def score_landmark_labels(directory, seed):
    """Coverage is relative to all landmarks, including outliers."""
    recording, scores = SimulatedRecording(SimulatedDrive(seed), frame_count=30, rate_hz=8), []
    bag = write_bag(directory / "bag", recording.generate_messages(MESSAGE_BUILDER))
    for sample in extract_labeled_images(bag, {}):
        labels, truth_m = (
            compute_landmark_labels(sample.depth_m),
            find_true_depth(sample, recording),
        )
        scores.append(
            LabelScore.from_depth(labels.depth_m * labels.valid_mask, truth_m, sample.depth_m > 0)
        )
    return LabelScore.from_scores(scores)


def find_true_depth(sample, recording):
    images = recording.images
    stamp_ns = min(images, key=lambda stamp_ns: cv2.norm(images[stamp_ns], sample.image))
    return cv2.resize(recording.ground_truth_m[stamp_ns], sample.depth_m.shape[::-1])


def score_focus_labels(_directory, seed, camera_model=CAMERA_MODEL):
    stack, truth_m = render_focal_stack(seed, camera_model, DIOPTERS)
    labels = compute_focus_labels(stack, DIOPTERS)[1]
    return LabelScore.from_depth(
        labels.depth_m * labels.valid_mask,
        truth_m,
        compute_focusable_mask(seed, camera_model, DIOPTERS),
    )


def score_gray_code_labels(_directory, seed, camera_model=CAMERA_MODEL):
    stack, truth_m, illuminated_mask = render_gray_code_captures(seed, camera_model)
    labels = compute_gray_code_labels(map(to_grayscale, stack), camera_model, PROJECTOR)
    return LabelScore.from_depth(labels.depth_m * labels.valid_mask, truth_m, illuminated_mask)
