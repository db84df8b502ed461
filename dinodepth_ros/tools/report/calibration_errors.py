"""Systematic differences between visual motion and odometry.

`motion_pairs` are (N, 2, 6): visual and odometry translation and rotation vector, over one second.
"""

import math

import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.robust import compute_median, compute_weighted_median

MIN_PAIR_COUNT, MIN_TRANSLATION_M, MIN_ROTATION_RAD = 5, 0.05, 0.1


def estimate_extrinsic_rotation_error(motion_pairs: Array) -> Array:
    """Return the rotation vector, in the base frame, that corrects the camera's extrinsics.

    Translation determines it except about the direction of travel; the rotation axis determines
    that component. Unobservable components are 0.
    """
    rotation = _estimate_median_rotation(motion_pairs[..., :3], MIN_TRANSLATION_M)
    axis_rotation = _estimate_median_rotation(motion_pairs[..., 3:], MIN_ROTATION_RAD)
    heading = np.linalg.eigh(motion_pairs[:, 1, :3].T @ motion_pairs[:, 1, :3])[1][:, -1]
    return np.asarray(rotation + heading * (heading @ axis_rotation))


def estimate_rotation_scale_error(motion_pairs: Array) -> float:
    """Return visual over odometry rotation angle, minus 1; NaN if there is too little rotation."""
    visual, odometry = np.linalg.norm(motion_pairs[..., 3:], axis=2).T
    if (is_informative := odometry > MIN_ROTATION_RAD).sum() < MIN_PAIR_COUNT:
        return math.nan
    visual, odometry = visual[is_informative], odometry[is_informative]
    # Drift dominates small angles, so they get little weight.
    return compute_weighted_median(visual / odometry, odometry**2) - 1


def _estimate_median_rotation(pairs: Array, min_norm: float) -> Array:
    """Return the rotation from first to second of (N, 2, 3) `pairs`, or 0 if they disagree."""
    pairs = pairs[np.linalg.norm(pairs, axis=2).min(axis=1) > min_norm]
    if len(pairs) < MIN_PAIR_COUNT:
        return np.zeros(3)
    axes = np.cross(pairs[:, 0], pairs[:, 1])
    sines = np.linalg.norm(axes, axis=1)
    angles = np.arctan2(sines, pairs.prod(axis=1).sum(axis=1))
    rotations = axes * (angles / (sines + 1e-12))[:, None]
    median = np.median(rotations, axis=0)
    deviation = compute_median(np.linalg.norm(rotations - median, axis=1))
    return np.asarray(median * (deviation < np.linalg.norm(median) / 2))
