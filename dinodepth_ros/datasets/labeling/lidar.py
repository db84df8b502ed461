"""Labels from lidar sweeps in a bag: deskewing, outlier removal and occlusion filtering."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.interpolate import interp1d
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay, KDTree

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.types import Frame, RangeScan
from dinodepth_ros.datasets.bags import topic_selection
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.labeling.bag_camera import BagCamera, CameraFrame, label_sensor_messages
from dinodepth_ros.datasets.labeling.labels import DepthLabels, project_visible_points
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import transform_points
from dinodepth_ros.ros.decoding.ranges import decode_lidar_sweep

POSES_PER_SWEEP = 9
MARGIN_FOCAL_SCALE = 0.8  # widens the view: points outside the image bound the surfaces in it
RANGE_TOLERANCE_M, RANGE_TOLERANCE_RATIO = 0.04, 0.01  # between adjacent beams on one surface
MIN_LABEL_CLUSTER_SIZE, MIN_OCCLUDER_CLUSTER_SIZE = 12, 3
MAX_BEAM_GAP_RAD = 0.1
DISCONTINUITY_RATIO = 1.06  # between the ranges of adjacent beams
OCCLUDER_FRACTIONS = (0, 0.2, 0.4, 0.6, 0.8, 0.95)  # of the distance to the adjacent beam

logger = logging.getLogger(__name__)


def label_from_lidar(
    path: Path, values: Mapping[str, Any], topic: str | None, spacing_m: float
) -> Iterator[LabeledImage]:
    has_point_times = True

    def label_message(cloud: Any, stamp_ns: int) -> tuple[CameraFrame, DepthLabels]:
        nonlocal has_point_times
        sweep = decode_lidar_sweep(cloud, stamp_ns)
        if (frame_id := sweep.sensor_frame) == "map" or camera.settings.is_odom_frame(frame_id):
            raise BadMessageError(f"it is in {frame_id}: use the lidar driver's own cloud")
        frame, rectifier = nearest = _find_sweep_frame(camera, sweep)
        has_point_times &= bool(sweep.delay_s.any())
        points_m, origins_m = _deskew_sweep(camera, sweep, frame)
        return nearest, compute_lidar_labels(points_m, origins_m, rectifier.pinhole_model)

    with BagReader(path) as bag:
        topic = topic_selection.select_cloud_topic(bag, topic)
        camera = BagCamera(bag, topic_selection.resolve_color_camera_settings(bag, values))
        yield from label_sensor_messages(camera, topic, label_message, spacing_m)
    if not has_point_times:
        logger.warning("%s has no time per point, so its clouds are not deskewed", topic)


def compute_lidar_labels(points_m: Array, origins_m: Array, pinhole: CameraModel) -> DepthLabels:
    """Take the (N, 3) returns and their beams' origins, both in the optical frame."""
    fx, fy = pinhole.focal_px
    widened = replace(pinhole, focal_px=(MARGIN_FOCAL_SCALE * fx, MARGIN_FOCAL_SCALE * fy))
    beams_m = points_m - origins_m
    in_view = widened.project_points(points_m)[1] & beams_m.any(axis=1)
    origins_m, beams_m = origins_m[in_view], beams_m[in_view]
    sizes = _compute_cluster_sizes(beams_m)
    is_label, is_occluder = sizes >= MIN_LABEL_CLUSTER_SIZE, sizes >= MIN_OCCLUDER_CLUSTER_SIZE
    if not is_label.any():
        raise BadMessageError("no points in the camera's view form a surface")
    occluders_m, gap_rad = _interpolate_occluders(origins_m[is_occluder], beams_m[is_occluder])
    gap_px = max(3, round(gap_rad * fx))
    return project_visible_points((origins_m + beams_m)[is_label], occluders_m, pinhole, gap_px)


def _find_sweep_frame(camera: BagCamera, sweep: RangeScan) -> CameraFrame:
    """Return the frame nearest to the median time of the points in the camera's view."""
    frame, rectifier = camera.first_frame
    frame = replace(frame, stamp_ns=sweep.stamp_ns)
    pose = camera.lookup_optical_transform(sweep.sensor_frame, sweep.stamp_ns, frame)
    _, in_image = rectifier.pinhole_model.project_points(transform_points(pose, sweep.points_m))
    if not in_image.any():
        raise BadMessageError("no point is in the camera's view: check the lidar's TF")
    delay_s = np.quantile(sweep.delay_s[in_image], 0.5)
    spread_s = np.abs(sweep.delay_s[in_image] - delay_s).max()
    return camera.find_nearest_frame(sweep.stamp_ns + round(delay_s * 1e9), spread_s)


def _deskew_sweep(camera: BagCamera, sweep: RangeScan, frame: Frame) -> tuple[Array, Array]:
    """Return the points and their beams' origins in the optical frame of `frame`."""
    knots_s = np.unique(np.linspace(sweep.delay_s.min(), sweep.delay_s.max(), POSES_PER_SWEEP))
    stamps_ns = [sweep.stamp_ns + round(delay_s * 1e9) for delay_s in knots_s.tolist()]
    poses = np.array(
        [camera.lookup_optical_transform(sweep.sensor_frame, t, frame)[:3] for t in stamps_ns]
    )
    if len(poses) > 1:  # the rotation between knots is small enough for linear interpolation
        poses = interp1d(knots_s, poses, axis=0)(sweep.delay_s)  # (N, 3, 4)
    beams_m = (poses[..., :3] @ sweep.points_m[..., None])[..., 0]
    return beams_m + poses[..., 3], np.broadcast_to(poses[..., 3], beams_m.shape)


def _compute_beam_angles(beams_m: Array) -> Array:
    """Return the (N, 2) azimuth and elevation."""
    x, y, z = beams_m.T
    return np.column_stack([np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))])


def _find_adjacent_beams(angles: Array) -> Array:
    """Return the (E, 2) edges of the Delaunay triangulation, which suits any scan pattern."""
    mesh = Delaunay(angles, qhull_options="QJ Qbb")  # joggled, since a grid is degenerate
    offsets, neighbors = mesh.vertex_neighbor_vertices
    edges = np.column_stack([np.repeat(np.arange(len(angles)), np.diff(offsets)), neighbors])
    return edges[edges[:, 0] < edges[:, 1]]


def _compute_cluster_sizes(beams_m: Array) -> Array:
    """Return the size of each point's connected component of adjacent beams with similar ranges.

    Fog, dust and exhaust return scattered ranges, so their components are small.
    """
    if (count := len(beams_m)) < MIN_LABEL_CLUSTER_SIZE:
        return np.zeros(count, int)
    angles, range_m = _compute_beam_angles(beams_m), np.linalg.norm(beams_m, axis=1)
    nearest = KDTree(angles).query(angles, 5)[1][:, 1:]  # these span a missing return
    nearest_edges = np.column_stack([np.repeat(np.arange(count), 4), nearest.ravel()])
    first, second = np.vstack([_find_adjacent_beams(angles), nearest_edges]).T
    tolerance_m = RANGE_TOLERANCE_M + RANGE_TOLERANCE_RATIO * range_m[first]
    is_edge = np.abs(range_m[first] - range_m[second]) < tolerance_m
    graph = coo_matrix((np.ones(is_edge.sum()), (first[is_edge], second[is_edge])), (count, count))
    cluster_ids = connected_components(graph, directed=False)[1]
    return np.asarray(np.bincount(cluster_ids)[cluster_ids])


def _interpolate_occluders(origins_m: Array, beams_m: Array) -> tuple[Array, float]:
    """Return points wherever a surface may lie between beams, and their spacing in radians.

    At a range discontinuity, the near surface is extrapolated up to the adjacent beam.
    """
    angles, inverse_range = _compute_beam_angles(beams_m), 1 / np.linalg.norm(beams_m, axis=1)
    edges = _find_adjacent_beams(angles)
    is_ordered = inverse_range[edges[:, :1]] > inverse_range[edges[:, 1:]]
    near, far = np.where(is_ordered, edges, edges[:, ::-1]).T
    gap_rad = np.linalg.norm(angles[far] - angles[near], axis=1)
    near, far, gap_rad = (values[gap_rad < MAX_BEAM_GAP_RAD] for values in (near, far, gap_rad))
    inverse_near, inverse_far = inverse_range[near], inverse_range[far]
    # The opposite beam gives the near surface's slope, which separates ground from a discontinuity.
    opposite = KDTree(angles).query(2 * angles[near] - angles[far])[1]
    opposite_gap_rad = np.linalg.norm(angles[near] - angles[opposite], axis=1)
    slope = (inverse_near - inverse_range[opposite]) / np.maximum(opposite_gap_rad, 1e-6)
    inverse_end = np.clip(inverse_near + slope * gap_rad, inverse_far, inverse_near)
    inverse_end = np.where(
        inverse_end > DISCONTINUITY_RATIO * inverse_far, inverse_end, inverse_far
    )
    start_m = origins_m[near] + beams_m[near]
    end_m = origins_m[far] + beams_m[far] * (inverse_far / inverse_end)[:, None]
    points_m = np.vstack([start_m + t * (end_m - start_m) for t in OCCLUDER_FRACTIONS])
    return points_m, float(np.quantile(gap_rad, 0.8)) / 3 if len(gap_rad) else 0
