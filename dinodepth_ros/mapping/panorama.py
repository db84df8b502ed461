"""Merges a rig's cameras into a 360-degree scan and an equirectangular range image."""

from collections.abc import Iterable, Sequence

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import IDENTITY, invert_pose
from dinodepth_ros.mapping.obstacles import ObstacleScan
from dinodepth_ros.mapping.polar_grid import AZIMUTH_STEP_RAD

_ROW_COUNT, _COLUMN_COUNT = 180, 360
_BEAM_COUNT = round(2 * np.pi / AZIMUTH_STEP_RAD)
_AZIMUTHS_RAD = (np.arange(_BEAM_COUNT) * AZIMUTH_STEP_RAD - np.pi).astype(np.float32)
# Of the maximum range. At shorter range, there are gaps between the fields of view.
_PROBE_FRACTIONS = np.linspace(0.3, 1, 8)[:, None, None]
_MAX_RELATIVE_RANGE_STEP = 0.15  # between adjacent beams on one surface
_INTERPOLATION_FRACTIONS = np.linspace(0, 1, 6)[:, None, None]


def merge_scans(scans: Sequence[tuple[ObstacleScan, Pose]]) -> ObstacleScan:
    """Each pose is `base_from_horizontal` at the common stamp. An unobserved azimuth is NaN."""
    min_range_m, max_range_m = (min(scan.range_limits_m[i] for scan, _ in scans) for i in (0, 1))
    probes_m = _PROBE_FRACTIONS * max_range_m * _compute_directions(_AZIMUTHS_RAD)
    is_free = np.zeros(probes_m.shape[:2], bool)
    range_m = np.full(_BEAM_COUNT, np.inf, np.float32)
    for scan, base_from_horizontal in scans:
        is_free |= _is_free(scan, *_transform_2d(invert_pose(base_from_horizontal), probes_m))
        x_m, y_m = _transform_2d(base_from_horizontal, _interpolate_hits(scan))
        beams = np.rint((np.arctan2(y_m, x_m) + np.pi) / AZIMUTH_STEP_RAD).astype(int) % _BEAM_COUNT
        np.minimum.at(range_m, beams, np.hypot(x_m, y_m).astype(np.float32))
    range_m[range_m >= np.float32(max_range_m)] = np.inf
    range_m[np.isinf(range_m) & ~is_free.all(axis=0)] = np.nan
    range_m = np.maximum(range_m, np.float32(min_range_m))
    limits_m = min_range_m, max_range_m
    return ObstacleScan(IDENTITY, np.zeros((0, 3)), _AZIMUTHS_RAD, range_m, limits_m)


def _compute_directions(azimuths_rad: Array) -> Array:
    return np.column_stack([np.cos(azimuths_rad), np.sin(azimuths_rad)])


def _transform_2d(pose: Pose, points_m: Array) -> Array:
    """Map (..., 2) points to (2, ...) coordinates."""
    return np.asarray(np.moveaxis(points_m @ pose[:2, :2].T + pose[:2, 3], -1, 0))


def _is_free(scan: ObstacleScan, x_m: Array, y_m: Array) -> Array:
    offset_rad = (np.arctan2(y_m, x_m) - scan.azimuths_rad[0] + AZIMUTH_STEP_RAD / 2) % (2 * np.pi)
    beams = (offset_rad / AZIMUTH_STEP_RAD).astype(int).clip(max=len(scan.azimuths_rad))
    free_m = np.minimum(np.append(scan.range_m, np.float64(np.nan)), 1.2 * scan.range_limits_m[1])
    return np.asarray(free_m[beams] > np.hypot(x_m, y_m))


def _interpolate_hits(scan: ObstacleScan) -> Array:
    """Return (N, 2) hits, upsampled so that a surface has no gaps from another origin."""
    range_m = np.where(np.isfinite(scan.range_m), scan.range_m, np.nan)
    hits_m = range_m[:, None] * _compute_directions(scan.azimuths_rad)
    is_continuous = np.abs(np.diff(range_m)) < _MAX_RELATIVE_RANGE_STEP * range_m[1:]
    offsets_m = _INTERPOLATION_FRACTIONS * np.diff(hits_m, axis=0)[is_continuous]
    interpolated_m = hits_m[:-1][is_continuous] + offsets_m
    return np.vstack([hits_m[~np.isnan(range_m)], interpolated_m.reshape(-1, 2)])


def build_range_panorama(samples: Iterable[tuple[Array, Array]]) -> Array:
    """Bin (N, 3) directions with their (N,) ranges. Return each cell's minimum, or NaN if empty.

    The top row is +z, the center column is +x, and +y is to its left.
    """
    panorama_m = np.full(_ROW_COUNT * _COLUMN_COUNT, np.nan, np.float32)
    for directions, range_m in samples:
        x, y, z = directions.T
        rows = (np.arctan2(np.sqrt(x * x + y * y), z) * (_ROW_COUNT / np.pi)).astype(int)
        columns = ((np.pi - np.arctan2(y, x)) * (_COLUMN_COUNT / 2 / np.pi)).astype(int)
        cells = rows.clip(max=_ROW_COUNT - 1) * _COLUMN_COUNT + columns % _COLUMN_COUNT
        np.fmin.at(panorama_m, cells, range_m)
    return panorama_m.reshape(_ROW_COUNT, _COLUMN_COUNT)
