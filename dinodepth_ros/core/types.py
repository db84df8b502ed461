"""The pipeline's inputs, and the data between its stages. All are frozen and hold no estimator.

Transforms are named `target_from_source`. A six-vector is a translation, then a rotation vector.
Monocular geometry is known up to scale: its lengths are in "map units".
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate
from dinodepth_ros.core.status import Status
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import Rectifier
from dinodepth_ros.geometry.tiling import TileLayout


def normalize_frame_id(frame_id: str) -> str:
    """Strip whitespace and ROS 1's leading slash."""
    return frame_id.strip(" \t\n\0").lstrip("/")


@dataclass(frozen=True)
class Frame:
    stamp_ns: int
    optical_frame: str
    image: Array  # (H, W, 3) RGB uint8
    camera_model: CameraModel | None  # None while the camera is uncalibrated
    calibration_frame: str = ""  # the fallback if TF lacks `optical_frame`
    camera_index: int = 0  # in `image_topics`
    valid_mask: Array | None = None  # (h, w) of any size: False on the robot's own body
    pair_from_camera: Pose | None = None  # its pose in a stereo pair, from its calibration


@dataclass(frozen=True)
class OdometrySample:
    stamp_ns: int
    child_frame: str
    world_from_child: Pose


@dataclass(frozen=True)
class Transform:
    stamp_ns: int | None  # None for a static transform
    parent_frame: str
    child_frame: str
    parent_from_child: Pose


@dataclass(frozen=True)
class RangeScan:
    stamp_ns: int
    sensor_frame: str
    points_m: Array  # (N, 3)
    delay_s: Array  # (N,) each point's measurement time, relative to `stamp_ns`
    is_single_beam: bool = False  # the points span a cone, whose nearest surface has their range


@dataclass(frozen=True)
class Anchors:
    """Sparse depth measurements, to which the network's relative depth is aligned."""

    rays: Array  # (N, 3) unit bearing vectors in the optical frame
    inverse_range: Array  # (N,) in 1/m, or in inverse map units
    variance: Array  # (N,) of `inverse_range`

    def __len__(self) -> int:
        return len(self.rays)

    def __getitem__(self, index: Array | slice) -> "Anchors":
        return Anchors(self.rays[index], self.inverse_range[index], self.variance[index])

    def __add__(self, other: "Anchors") -> "Anchors":
        fields = zip(vars(self).values(), vars(other).values(), strict=True)
        return Anchors(*map(np.concatenate, fields))

    def select_precise(self, max_relative_sigma: float = 0.1) -> "Anchors":
        return self[self.variance < (max_relative_sigma * self.inverse_range.clip(0)) ** 2]

    def scale_ranges(self, factor: float) -> "Anchors":
        return Anchors(self.rays, self.inverse_range / factor, self.variance / factor**2)


NO_ANCHORS = Anchors(np.zeros((0, 3)), np.zeros(0), np.zeros(0))


@dataclass(frozen=True)
class MotionEstimate:
    """Visual odometry's snapshot of one frame, in map units."""

    map_id: int  # estimates with the same id share the map frame
    submap_id: int  # estimates with the same id share the map unit
    map_from_camera: Pose
    twist: Array  # (6,) of the camera, in map units/s and rad/s
    metric_twist: Array  # (6,) in m/s (0 until the scale has converged) and rad/s
    parallax: Array  # (3,) translation since the previous frame, over the median range
    triangulated_anchors: Anchors
    filtered_anchors: Anchors  # the same, with the network's depth prior where parallax is lacking
    median_inverse_range: float
    has_tracks: bool  # False on a map's first frame, whose twist is unknown
    odometry_scale: ScaleEstimate | Status
    is_odometry_consistent: bool
    drift_variance: float  # process noise of the log scale, since the previous frame


@dataclass(frozen=True)
class MetricStep:
    """A relative pose between consecutive frames, in meters."""

    previous_from_camera: Pose
    covariance: Array  # (6, 6)
    scale_sigma: float
    is_cumulative: bool  # False if the next step cancels its noise, as between keyframes

    def scale_translation(self, factor: float) -> "MetricStep":
        pose, factors = self.previous_from_camera.copy(), np.repeat([factor, 1], 3)
        pose[:3, 3] *= factor
        covariance = self.covariance * np.outer(factors, factors)
        return replace(self, previous_from_camera=pose, covariance=covariance)


@dataclass(frozen=True)
class MotionResult:
    """The ego-motion of the robot's base."""

    stamp_ns: int
    base_frame: str
    world_from_base: Pose  # the world frame is the base's first pose
    pose_covariance: Array  # (6, 6) in the world's axes
    twist: Array  # (6,) in the base frame: m/s, rad/s
    twist_covariance: Array
    step: MetricStep  # of the base
    elapsed_s: float  # since the previous frame


@dataclass(frozen=True)
class OnlineCalibration:
    """Sensor parameters that are estimated while driving."""

    odometry_state: str = "none"  # the `odometry` value of the diagnostics
    time_offset_s: float = math.nan
    time_offset_sigma_s: float = math.nan
    readout_s: float = math.nan  # of the rolling shutter
    odometry_lead_s: float = math.nan  # odometry stamp minus image stamp, at equal arrival times
    wheel_factor: ScaleEstimate = UNKNOWN_SCALE  # odometry's distances over the true ones
    camera_height: ScaleEstimate = UNKNOWN_SCALE  # above the ground, in meters


# The three stages of one frame. They compare by identity, and so can key a dictionary.


@dataclass(frozen=True, eq=False)
class RectifiedFrame:
    stamp_ns: int
    camera_index: int
    optical_frame: str
    rectifier: Rectifier | None  # None while the camera is uncalibrated
    rgb: Array  # pinhole image, on the published depth's grid
    full_image: Array  # of the full field of view; `rgb` itself unless the lens is wide


@dataclass(frozen=True, eq=False)
class SynchronizedFrame(RectifiedFrame):
    """A frame whose extrinsics and odometry have arrived, or have timed out."""

    starts_timeline: bool  # it is the camera's first, or its stamp jumped backward
    base_frame: str
    base_from_camera: Pose | Status
    odom_from_base: Pose | Status


@dataclass(frozen=True, eq=False)
class TrackedFrame(SynchronizedFrame):
    tiles: TileLayout | None  # of the network's input
    motion_estimate: MotionEstimate | Status
    motion: MotionResult | None  # from this camera alone
    calibration: OnlineCalibration

    @property
    def extrinsics(self) -> Pose:
        """`base_from_camera`, which is known whenever there is a motion estimate."""
        assert not isinstance(self.base_from_camera, Status)
        return self.base_from_camera

    @property
    def world_from_camera(self) -> Pose | None:
        return self.motion.world_from_base @ self.extrinsics if self.motion else None
