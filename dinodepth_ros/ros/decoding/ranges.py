"""Decodes LaserScan, PointCloud2 and Range to points in the sensor's frame."""

from typing import Any

import numpy as np

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.types import RangeScan, normalize_frame_id
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.robust import subsample_uniformly

MAX_POINTS = 8000
CONE_POINT_COUNT = 80
MAX_SWEEP_S = 0.6
TIME_FIELDS = ("time", "t", "timestamp", "time_stamp", "offset_time", "time_offset")
_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), 1))  # by PointField code
_FLOAT_CODES = 7, 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def decode_range_scan(message: Any, stamp_ns: int) -> RangeScan:
    frame = normalize_frame_id(message.header.frame_id)
    if hasattr(message, "ranges"):
        return RangeScan(stamp_ns, frame, *_decode_laser_scan(message))
    is_single_beam = hasattr(message, "field_of_view")
    points_m = _sample_cone(message) if is_single_beam else _subsample_cloud(message)
    return RangeScan(stamp_ns, frame, points_m, np.zeros(len(points_m)), is_single_beam)


def decode_lidar_sweep(cloud: Any, stamp_ns: int) -> RangeScan:
    """Decode every point of a PointCloud2, with its time if the cloud has a time field."""
    points_m, indices = _read_valid_points(cloud, np.arange(cloud.width * cloud.height))
    fields = {field.name.lower(): field for field in cloud.fields if field.datatype in _DTYPES}
    time_field = next((fields[name] for name in TIME_FIELDS if name in fields), None)
    times = (
        np.zeros(len(indices)) if time_field is None else _read_field(cloud, time_field, indices)
    )
    frame = normalize_frame_id(cloud.header.frame_id)
    return RangeScan(stamp_ns, frame, points_m, _compute_delays_s(times, stamp_ns / 1e9))


def _decode_laser_scan(scan: Any) -> tuple[Array, Array]:
    if not np.isfinite(scan.angle_min + scan.angle_increment + scan.time_increment):
        raise BadMessageError("a scan's angles or times are not finite")
    range_m = np.asarray(scan.ranges, dtype=float)
    is_valid = (range_m > max(scan.range_min, 0)) & (range_m < scan.range_max)
    beams = subsample_uniformly(np.flatnonzero(is_valid), MAX_POINTS)
    angle = scan.angle_min + scan.angle_increment * beams
    directions = np.column_stack([np.cos(angle), np.sin(angle), np.zeros(len(beams))])
    return directions * range_m[beams, None], scan.time_increment * beams


def _sample_cone(beam: Any) -> Array:
    """Sample the cone's cap on a Fibonacci spiral. A range at either limit means no return."""
    if not (max(beam.min_range, 0) < beam.range < beam.max_range and 0 <= beam.field_of_view < 3):
        return np.zeros((0, 3))
    index = np.arange(CONE_POINT_COUNT)
    polar = beam.field_of_view / 2 * np.sqrt(index / CONE_POINT_COUNT)
    azimuth = 2 * np.pi * _GOLDEN_RATIO * index
    lateral = np.sin(polar) * np.array([np.cos(azimuth), np.sin(azimuth)])
    return np.asarray(beam.range * np.column_stack([np.cos(polar), *lateral]))


def _subsample_cloud(cloud: Any) -> Array:
    count = cloud.width * cloud.height
    # The jitter prevents aliasing with a lidar's rings.
    indices = np.arange(min(count, MAX_POINTS))
    if count > MAX_POINTS:
        indices = ((indices + indices * _GOLDEN_RATIO % 1) * count / MAX_POINTS).astype(int)
    return _read_valid_points(cloud, indices)[0]


def _read_valid_points(cloud: Any, indices: Array) -> tuple[Array, Array]:
    """Return the finite, nonzero points among `indices`, and their indices."""
    fields = {field.name: field for field in cloud.fields if field.datatype in _FLOAT_CODES}
    if not fields.keys() >= set("xyz"):
        raise BadMessageError("a point cloud lacks floating-point x, y and z fields")
    points_m = np.column_stack([_read_field(cloud, fields[name], indices) for name in "xyz"])
    is_valid = np.isfinite(points_m).all(axis=1) & points_m.any(axis=1)
    return points_m[is_valid], indices[is_valid]


def _read_field(cloud: Any, field: Any, indices: Array) -> Array:
    if not len(indices):
        return np.zeros(0)
    dtype = (">" if cloud.is_bigendian else "<") + _DTYPES[field.datatype]
    shape = cloud.height, cloud.width
    strides = cloud.row_step if cloud.height > 1 else 0, cloud.point_step
    try:
        grid: Array = np.ndarray(shape, dtype, cloud.data, field.offset, strides)
    except (TypeError, ValueError):
        raise BadMessageError("a point cloud has less data than its dimensions require") from None
    return np.asarray(grid[np.divmod(indices, cloud.width)], dtype=float)


def _compute_delays_s(times: Array, stamp_s: float) -> Array:
    """Infer the unit (s, ms, us or ns) and the origin (stamp or epoch) of `times`."""
    if not np.isfinite(times).all():
        raise BadMessageError("a point cloud's times are not finite")
    if not len(times) or not (span := np.ptp(times)):
        return np.zeros(len(times))
    for unit_s in (1, 1e-3, 1e-6, 1e-9):
        for origin_s in (0, stamp_s):
            delay_s = times * unit_s - origin_s
            if (
                MAX_SWEEP_S / 1000 < span * unit_s < MAX_SWEEP_S
                and abs(delay_s).max() < MAX_SWEEP_S
            ):
                return np.asarray(delay_s)
    raise BadMessageError(
        f"a point cloud's times are not within {MAX_SWEEP_S} s of its stamp: put both on one clock"
    )
