"""Fakes of Nav2's ObstacleLayer, laser_geometry and twist_mux, configured from config/."""

from pathlib import Path

import cv2
import numpy as np
import yaml

CONFIG_DIRECTORY = Path(__file__).parents[2] / "config"


def load_ros_parameters(file_name, *keys):
    content = yaml.safe_load((CONFIG_DIRECTORY / file_name).read_text())
    for key in (*keys, "ros__parameters"):
        content = content[key]
    return content


def _decode_points(message, source):
    if source["data_type"] != "LaserScan":
        return np.frombuffer(message.data, "<f4").reshape(-1, message.point_step // 4)[:, :3]
    range_m = np.array(message.ranges, np.float32)
    if source.get("inf_is_valid", False):
        range_m[range_m == np.inf] = np.float32(message.range_max) - np.float32(1e-4)
    is_valid = (range_m >= np.float32(message.range_min)) & (range_m < message.range_max)
    angle = message.angle_min + message.angle_increment * np.flatnonzero(is_valid)
    return range_m[is_valid, None] * np.column_stack([np.cos(angle), np.sin(angle), 0 * angle])


def _filter_by_height(points_m, parameters, default_max_m):
    min_m = parameters.get("min_obstacle_height", 0)
    max_m = parameters.get("max_obstacle_height", default_max_m)
    return points_m[(points_m[:, 2] >= min_m) & (points_m[:, 2] <= max_m)]


class Costmap:
    """Spans 0 to 12 m in x, and -4 to 4 m in y."""

    def __init__(self):
        parameters = load_ros_parameters("nav2_costmap.yaml", "local_costmap", "local_costmap")
        self.cell_m, self.radius_m = parameters["resolution"], parameters["robot_radius"]
        self.lethal = np.zeros((round(8 / self.cell_m), round(12 / self.cell_m)), np.uint8)
        self._layer = layer = parameters["camera_layer"]
        self._sources = {layer[n]["topic"]: layer[n] for n in layer["observation_sources"].split()}
        self._observations = {}  # by topic: time_s, origin_m, points_m

    def to_cell_indices(self, points_m):
        """Return (column, row)."""
        return np.floor((np.array(points_m)[..., :2] + (0, 4)) / self.cell_m).astype(int)

    def to_cell_centers(self, cells):
        return (np.asarray(cells) + 0.5) * self.cell_m - (0, 4)

    @property
    def lethal_points_m(self):
        return self.to_cell_centers(np.argwhere(self.lethal)[:, ::-1])

    def handle_message(self, topic, message, odom_from_frame, now_s):
        if source := self._sources.get(topic):
            rotation, origin_m = odom_from_frame[:3, :3], odom_from_frame[:3, 3]
            points_m = _decode_points(message, source) @ rotation.T + origin_m
            self._observations[topic] = now_s, origin_m, _filter_by_height(points_m, source, 0.0)

    def is_current(self, now_s):
        return all(
            now_s - self._observations.get(topic, [-np.inf])[0] <= source["expected_update_rate"]
            for topic, source in self._sources.items()
        )

    def update_cells(self, robot_m):
        """Clear, then mark, from each source's latest observation, regardless of its age."""
        for topic, (_, origin_m, points_m) in self._observations.items():
            if (source := self._sources[topic]).get("clearing", False):
                rays_m = (points_m - origin_m)[:, :2]  # raytracing ignores height
                length_m = np.linalg.norm(rays_m, axis=1, keepdims=True) + 1e-9
                rays_m = rays_m * np.minimum(source.get("raytrace_max_range", 3.0) / length_m, 1)
                for end in self.to_cell_indices(origin_m[:2] + rays_m).tolist():
                    cv2.line(self.lethal, self.to_cell_indices(origin_m).tolist(), end, 0)
        for topic, (_, origin_m, points_m) in self._observations.items():
            if (source := self._sources[topic]).get("marking", True):
                points_m = _filter_by_height(points_m, self._layer, 2.0)
                range_m = np.linalg.norm(points_m - origin_m, axis=1)
                in_range = range_m < source.get("obstacle_max_range", 2.5)
                x, y = self.to_cell_indices(points_m[in_range]).T
                inside = (x >= 0) & (x < self.lethal.shape[1]) & (y >= 0) & (y < len(self.lethal))
                self.lethal[y[inside], x[inside]] = 1
        center = self.to_cell_indices(robot_m).tolist()
        cv2.circle(self.lethal, center, int(self.radius_m / self.cell_m), 0, -1)


class TwistMux:
    def __init__(self):
        parameters = load_ros_parameters("twist_mux.yaml", "twist_mux")
        self._lock = parameters["locks"]["blind"]
        self._priority = parameters["topics"]["navigation"]["priority"]
        self._received_s, self._is_set = -np.inf, False

    def handle_message(self, topic, message, now_s):
        if topic == self._lock["topic"]:
            self._received_s, self._is_set = now_s, message.data

    def is_unlocked(self, now_s):
        is_locked = self._is_set or now_s - self._received_s > self._lock["timeout"]
        return not (is_locked and self._priority < self._lock["priority"])
