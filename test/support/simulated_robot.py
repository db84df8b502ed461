"""A simulated robot with wheel odometry and a rendered camera, driven by the real pipeline."""

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from support.bridge_harness import CAMERA_INFO_TOPIC, IMAGE_TOPIC, MESSAGE_BUILDER
from support.costmap import Costmap, TwistMux, load_ros_parameters
from support.obstacle_courses import BASE_FROM_CAMERA, CAMERA_MODEL, START_X_M

from dinodepth_ros.core.settings import parse_settings
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.geometry.se3 import from_xyz_rpy
from dinodepth_ros.ros import encoding
from dinodepth_ros.ros.bridge import Bridge
from dinodepth_ros.ros.decoding.poses import decode_transforms
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.tools.run.runner import LatencySimulator

STEP_NS, START_NS = 50_000_000, 10**12
STEP_S = STEP_NS / 1e9
LATENCY_S = 0.4  # of inference on a slow CPU, which gives depth at 2.5 Hz
SPEED_M_PER_S, MAX_YAW_RATE_RAD_PER_S, DECELERATION_M_PER_S2 = 0.4, 0.8, 2.5
COMMAND_TIMEOUT_S = 0.15  # after which the base brakes
MAX_LATERAL_OFFSET_M = 1.5  # of a planned path; this replaces a static map of the walls
ROBOT_HEIGHT_M, _FIELD_CELL_M = 0.8, 0.02


def build_distance_field(course, solids, min_height_m, max_height_m):
    """Return a function from points to their distance to the `solids` in a height band."""
    free = np.ones((400, 600), np.uint8)
    square = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j])
    circle = np.exp(2j * np.pi * np.arange(16) / 16)
    for solid in solids:
        pose, half_m = solid.world_from_solid, solid.half_size_m
        center_m = pose[2, 3] - course.ground.compute_height_m(pose[0, 3])
        if center_m + half_m[2] > min_height_m and center_m - half_m[2] < max_height_m:
            polygon = square if solid.shape == "box" else circle
            outline_m = np.column_stack([polygon.real, polygon.imag]) * half_m[:2] @ pose[:2, :2].T
            cells = (outline_m + pose[:2, 3] + (0, 4)) / _FIELD_CELL_M
            cv2.fillConvexPoly(free, np.rint(cells).astype(np.int32), 0)
    distance_m = cv2.distanceTransform(free, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) * _FIELD_CELL_M

    def get_distance_m(points_m):
        cells = np.rint((np.asarray(points_m)[..., :2] + (0, 4)) / _FIELD_CELL_M).astype(int)
        return distance_m[cells[..., 1].clip(0, 399), cells[..., 0].clip(0, 599)]

    return get_distance_m


class SimulatedRobot:
    """Also the bridge's message sink. `true_pose` and `odometry_pose` are (x, y, yaw)."""

    create_message = staticmethod(create_rosbags_message)

    def __init__(self, course, network, seed, x_m=START_X_M, camera_hz=5):
        self.course, self.costmap, self._mux = course, Costmap(), TwistMux()
        self.true_pose, self.odometry_pose = np.array([x_m, 0, 0.0]), np.array([x_m, 0, 0.0])
        self.speed = self.yaw_rate = 0.0
        self.step_count, self.is_camera_covered = 0, False
        self.scans = []  # each with its true pose
        self._steps_per_frame = round(1 / camera_hz / STEP_S)
        self._rng = np.random.default_rng(seed)
        self._command, self._command_s = (0, 0), -np.inf
        self._base_poses = {}  # by image stamp: from odometry, and true
        self._inference = LatencySimulator(network, LATENCY_S)
        settings = parse_settings(load_ros_parameters("small_robot.yaml", "/**"))
        self._bridge = Bridge(
            settings, network, self, lambda: self.time_s, self._inference.submit_requests
        )
        header = MESSAGE_BUILDER.build_header(0, "base_link")
        extrinsics = MESSAGE_BUILDER.build_transform(header, "camera", BASE_FROM_CAMERA)
        self._bridge.handle_message("/tf_static", extrinsics)

    @property
    def time_s(self):
        return self.step_count * STEP_S

    def has_subscribers(self, topic):
        return topic in (encoding.SCAN_TOPIC, encoding.OBSTACLES_TOPIC, encoding.BLIND_TOPIC)

    def publish(self, topic, message):
        resolved_topic = topic.replace("~", "/dinodepth")
        if topic == encoding.TF_STATIC_TOPIC:
            (self._scan_frame,) = decode_transforms(message, static=True)
        elif topic == encoding.BLIND_TOPIC:
            self._mux.handle_message(resolved_topic, message, self.time_s)
        else:
            assert message.header.frame_id == self._scan_frame.child_frame
            odom_from_base, world_from_base = self._base_poses[get_message_stamp_ns(message)]
            base_from_scan = self._scan_frame.parent_from_child
            odom_from_scan = odom_from_base @ base_from_scan
            self.costmap.handle_message(resolved_topic, message, odom_from_scan, self.time_s)
            if topic == encoding.SCAN_TOPIC:
                self.scans.append((message, world_from_base @ base_from_scan))

    def step_simulation(self, speed=None, yaw_rate=0.0):
        """Publish sensor data, then move. The command applies if given and the mux is unlocked."""
        self._publish_sensor_data(START_NS + self.step_count * STEP_NS)
        self.costmap.update_cells(self.odometry_pose)
        if speed is not None and self._mux.is_unlocked(self.time_s):
            self._command, self._command_s = (speed, yaw_rate), self.time_s
        if self.time_s - self._command_s > COMMAND_TIMEOUT_S - 1e-6:
            self._command = 0, 0
        speed, yaw_rate = self._command
        self.speed += np.clip(speed - self.speed, -DECELERATION_M_PER_S2 * STEP_S, STEP_S)
        self.yaw_rate += np.clip(yaw_rate - self.yaw_rate, -4 * STEP_S, 4 * STEP_S)
        twist = np.array([self.speed, self.yaw_rate])
        measured = twist * self._rng.normal(1.01, 0.02, 2)
        for pose, (linear, angular) in (self.true_pose, twist), (self.odometry_pose, measured):
            pose += np.array([linear * np.cos(pose[2]), linear * np.sin(pose[2]), angular]) * STEP_S
        self.step_count += 1

    def _publish_sensor_data(self, now_ns):
        builder, bridge = MESSAGE_BUILDER, self._bridge
        x_m, y_m, yaw = self.odometry_pose
        odom_from_base, zeros = from_xyz_rpy([x_m, y_m, 0, 0, 0, yaw]), np.zeros((6, 6))
        header = builder.build_header(now_ns, "odom")
        odometry = builder.build_odometry(
            header, "base_link", odom_from_base, zeros[0], [zeros] * 2
        )
        bridge.handle_message("/odom", odometry)
        for predictions in self._inference.collect_predictions(now_ns):
            bridge.handle_predictions(predictions)
        if self.step_count % self._steps_per_frame == 0:
            world_from_base = self.course.compute_base_pose(*self.true_pose, self.time_s)
            self._base_poses[now_ns] = odom_from_base, world_from_base
            rgb = self.course.render_image(world_from_base, self.time_s)
            if self.is_camera_covered:
                rgb //= 40
            rgb = cv2.add(rgb, self._rng.integers(0, 5, rgb.shape, np.uint8))
            header = builder.build_header(now_ns, "camera")
            bridge.handle_message(
                CAMERA_INFO_TOPIC, builder.build_camera_info(header, CAMERA_MODEL)
            )
            bridge.handle_message(IMAGE_TOPIC, builder.build_image(header, rgb, "rgb8"))
        bridge.on_timer()

    def compute_velocity_command(self, goal_m):
        """Return (speed, yaw rate) toward the reachable cell nearest `goal_m`, or None once there.

        Return () if the costmap is stale, since Nav2's controller then publishes no command.
        """
        if not self.costmap.is_current(self.time_s):
            return ()
        path_m = _plan_path(self.costmap, self.odometry_pose, goal_m)
        if len(path_m) < 4:
            return None
        x_m, y_m = path_m[:7][-1] - self.odometry_pose[:2]
        error_rad = np.angle(np.exp(1j * (np.arctan2(y_m, x_m) - self.odometry_pose[2])))
        speed = SPEED_M_PER_S * np.clip(1.3 - 2.2 * abs(error_rad), 0, 1)
        return speed, np.clip(2 * error_rad, -MAX_YAW_RATE_RAD_PER_S, MAX_YAW_RATE_RAD_PER_S)


def _plan_path(costmap, start_m, goal_m):
    """Return (N, 2) cell centers from `start_m`, by Dijkstra's algorithm on inflated costs."""
    clearance_m = cv2.distanceTransform(1 - costmap.lethal, cv2.DIST_L2, 5) * costmap.cell_m
    cost = 1 + 12 * np.exp(-8 * (clearance_m - costmap.radius_m))
    indices, width = np.arange(cost.size).reshape(cost.shape), cost.shape[1]
    start = indices[tuple(costmap.to_cell_indices(start_m)[::-1])]
    centers_m = costmap.to_cell_centers(np.stack(np.indices(cost.shape)[::-1], -1))
    # A robot inside the inflation radius may still move out of it.
    is_free = clearance_m >= min(costmap.radius_m + costmap.cell_m, clearance_m.flat[start])
    is_free &= np.abs(centers_m[..., 1]) < MAX_LATERAL_OFFSET_M
    is_free &= centers_m[..., 0] > START_X_M - 0.2
    is_free.flat[start] = True
    nodes = indices[1:-1, 1:-1][is_free[1:-1, 1:-1]]
    edges, weights = [], []
    for offset, length in (1, 1), (width, 1), (width + 1, 2**0.5), (width - 1, 2**0.5):
        sources = nodes[is_free.flat[nodes + offset]]
        edges.append([sources, sources + offset])
        weights.append((cost.flat[sources] + cost.flat[sources + offset]) * length)
    endpoints = np.concatenate(edges, axis=1).astype(np.int32)
    graph = coo_array((np.concatenate(weights), tuple(endpoints)), (cost.size,) * 2)
    path_cost, predecessors = dijkstra(graph, False, start, return_predecessors=True)
    remaining_m = np.linalg.norm(centers_m - goal_m, axis=-1).ravel()
    path = [np.argmin(path_cost * costmap.cell_m + 30 * remaining_m)]
    while predecessors[path[-1]] >= 0:
        path.append(predecessors[path[-1]])
    return centers_m.reshape(-1, 2)[path[::-1]]
