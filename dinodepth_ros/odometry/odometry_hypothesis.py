"""A second start for a bundle adjustment that contradicts odometry.

Rotation and lateral translation give similar flow, so the cost has a second minimum: the bas-relief
ambiguity. The kernel of the odometry factors then rejects a correct odometry, and the window
never leaves that minimum.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.odometry.bundle_adjustment import BundleSolution
from dinodepth_ros.odometry.odometry_factors import OdometryFactors
from dinodepth_ros.odometry.parameters import ADJUSTMENT
from dinodepth_ros.odometry.sliding_window import SlidingWindow


def adjust_from_odometry(
    solution: BundleSolution,
    factors: OdometryFactors,
    dynamic_probability: Array,
    adjust_window: Callable[[SlidingWindow], BundleSolution],
) -> BundleSolution | None:
    """Return a solution that agrees with odometry and explains the tracks as well as `solution`.

    Return None if there is none, or if `solution` agrees. `dynamic_probability` is the landmarks'
    before the current frame, whose update depended on the rejected pose.
    """
    steps = solution.window.compute_relative_poses()
    if not factors.compute_outlier_mask(steps)[-1]:
        return None
    odometry = factors.poses[factors.has_delta]
    length, length_m = (
        np.linalg.norm(poses[:, :3, 3], axis=1).sum()
        for poses in (steps[factors.has_delta], odometry)
    )
    odometry[:, :3, 3] *= length / (length_m + 1e-9)
    steps[factors.has_delta] = odometry
    for index in reversed(range(len(steps) - 1)):
        steps[index] = steps[index] @ steps[index + 1]
    window = copy(solution.window)
    window.keyframe_from_camera = steps
    window.landmarks = replace(
        window.landmarks,
        window_inverse_range=window.landmarks.prior_inverse_range,
        dynamic_probability=dynamic_probability,
    )
    other = adjust_window(window)
    if factors.compute_outlier_mask(other.window.compute_relative_poses())[-1]:
        return None
    max_cost = ADJUSTMENT.max_odometry_cost_ratio * solution.compute_cost()
    return other if other.compute_cost() < max_cost else None
