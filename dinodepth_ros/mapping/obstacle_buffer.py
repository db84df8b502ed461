"""Retains obstacle points until their position is observed to be free.

Nav2 raytraces each beam from the camera, even through obstacles that are now above or below the
field of view. The scan's beams must therefore still end at those.
"""

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import invert_pose, transform_points
from dinodepth_ros.mapping.parameters import OBSTACLE_BUFFER


class ObstacleBuffer:
    """A hit adds 1 to a point's confidence, and a miss subtracts its miss penalty."""

    def __init__(self, max_confidence: int) -> None:
        self._max_confidence = max_confidence
        self._points_m = np.zeros((0, 3))  # in the world frame
        self._confidence, self._hit_count = np.zeros(0), np.zeros(0, int)

    def get_points(self, world_from_horizontal: Pose) -> Array:
        return transform_points(invert_pose(world_from_horizontal), self._points_m)

    def update_points(
        self,
        world_from_horizontal: Pose,
        detected_m: Array,
        in_view: Array,
        miss_penalty: Array,
        max_range_m: float,
    ) -> Array:
        """Return the confirmed points. `in_view` and `miss_penalty` align with `get_points`."""
        old_m = self.get_points(world_from_horizontal)
        range_m = np.hypot(old_m[:, 0], old_m[:, 1])
        cell_size_m = OBSTACLE_BUFFER.cell_size_fraction * max_range_m
        radius_m = OBSTACLE_BUFFER.association_fraction * range_m + cell_size_m
        old, new = ((p[:, 0] + 1j * p[:, 1]).astype(np.complex64) for p in (old_m, detected_m))
        is_match = np.abs(old[:, None] - new) < radius_m[:, None]
        new_confidence = np.where(is_match, self._confidence[:, None], 0).max(axis=0, initial=0) + 1
        new_hit_count = np.where(is_match, self._hit_count[:, None], 0).max(axis=0, initial=0) + 1
        is_replaced = is_match.any(axis=1) & in_view
        confidence = self._confidence - miss_penalty
        keep = (confidence > 0) & ~is_replaced & (range_m < max_range_m)
        keep &= in_view | (self._hit_count >= OBSTACLE_BUFFER.min_hit_count)

        points_m = np.vstack([old_m[keep], detected_m])
        confidence = np.append(confidence[keep], np.minimum(new_confidence, self._max_confidence))
        hit_count = np.append(self._hit_count[keep], new_hit_count)
        cells = np.floor(points_m[:, :2] / cell_size_m) @ (1, 1000)
        indices = np.unique(cells, return_index=True)[1]
        indices = indices[np.argsort(np.hypot(*points_m[indices, :2].T))]
        indices = indices[: OBSTACLE_BUFFER.max_point_count]
        self._points_m = transform_points(world_from_horizontal, points_m)[indices]
        self._confidence, self._hit_count = confidence[indices], hit_count[indices]
        return np.asarray(points_m[indices][self._hit_count >= OBSTACLE_BUFFER.min_hit_count])
