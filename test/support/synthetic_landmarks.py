"""Landmarks and sliding windows with exact geometry, for the unit tests of visual odometry."""

from dataclasses import replace

import numpy as np

from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import from_vector
from dinodepth_ros.odometry.landmarks import Landmarks
from dinodepth_ros.odometry.sliding_window import Keyframe, SlidingWindow

CAMERA_MODEL = CameraModel((640, 480), (500, 500), (320, 240))
PIXEL_RAD = 1 / 500
POINTS_M = np.random.default_rng(0).uniform((-2, -1.5, 4), (2, 1.5, 8), (100, 3))


def create_pose(x=0, y=0, z=0, yaw=0):
    """`yaw` is about the optical frame's y axis."""
    return from_vector(np.array([x, y, z, 0, yaw, 0], float))


def normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def observe_points(world_from_camera, points_m=POINTS_M):
    """Return the points' bearing vectors."""
    return normalize_vectors((points_m - world_from_camera[:3, 3]) @ world_from_camera[:3, :3])


def create_landmarks(points_m=POINTS_M, relative_sigma=0.02):
    """Return static landmarks with long tracks and exact priors, in a map unit of 1 m."""
    rays, inverse_range = normalize_vectors(points_m), 1 / np.linalg.norm(points_m, axis=1)
    landmarks = Landmarks.from_priors(CAMERA_MODEL.project_points(rays)[0], rays, inverse_range)
    variance = (relative_sigma * inverse_range) ** 2
    return replace(landmarks, variance=variance, track_length=np.full(len(rays), 10.0))


def create_window(landmarks=None):
    window = SlidingWindow(has_depth_prior=True)
    window.add_keyframe(Keyframe(0, np.eye(4)), landmarks or create_landmarks())
    return window


def move_camera(window, previous_from_camera):
    window.landmarks = window.landmarks.propagate_landmarks(previous_from_camera)
    window.keyframe_from_camera = window.keyframe_from_camera @ previous_from_camera
