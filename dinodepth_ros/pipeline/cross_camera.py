"""Pairs the frames of overlapping cameras, for stereo anchors and for cross-view consistency."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.core.types import NO_ANCHORS, Anchors, MotionEstimate, TrackedFrame
from dinodepth_ros.depth.cross_view_consistency import (
    DepthCorrection,
    DepthView,
    apply_corrections,
    compute_consistency_corrections,
    resolve_depth_conflict,
)
from dinodepth_ros.depth.fusion import MetricDepth, RelativeDepth
from dinodepth_ros.depth.parameters import ALIGNMENT
from dinodepth_ros.depth.stereo import StereoOverlap, compute_stereo_anchors
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.se3 import compute_motion_norms, invert_pose
from dinodepth_ros.odometry.rig_odometry import RigOdometry
from dinodepth_ros.pipeline.parameters import CROSS_CAMERA

NO_MATCHES = Status(
    StatusCode.NO_STEREO_MATCHES, "near, textured things that a neighbouring camera sees too"
)

Depths = dict[TrackedFrame, MetricDepth]


class CrossCameraStereo:
    def __init__(self, rig_odometry: RigOdometry) -> None:
        self._rig_odometry = rig_odometry
        # By camera index:
        self._frames: dict[int, deque[TrackedFrame]] = defaultdict(lambda: deque(maxlen=2))
        self._published: dict[int, tuple[TrackedFrame, MetricDepth]] = {}
        self._overlaps: dict[tuple[int, int], StereoOverlap] = {}

    def add_frames(self, frames: Sequence[TrackedFrame]) -> None:
        """A frame serves as a stereo source even if the network skips it."""
        for frame in frames:
            if isinstance(frame.motion_estimate, MotionEstimate):
                self._frames[frame.camera_index].append(frame)

    def triangulate_anchors(
        self, relative: Mapping[TrackedFrame, RelativeDepth | Status]
    ) -> dict[TrackedFrame, Anchors | Status]:
        """A frame that overlaps no other has no entry."""
        if len(self._frames) < 2:
            return {}
        usable = {
            frame: depth
            for frame, depth in relative.items()
            if isinstance(depth, RelativeDepth)
            and isinstance(frame.motion_estimate, MotionEstimate)
        }
        recent = [frame for frames in self._frames.values() for frame in frames]
        anchors, pairs = {}, []
        with profile_stage("overlaps"):
            for first, second, overlap in self._find_pairs(list(usable), recent):
                if overlap.has_baseline:
                    anchors[first] = anchors[second] = NO_ANCHORS
                    pose, sigma_rad = self._compute_relative_pose(first, second)
                    images = first.full_image, second.full_image
                    if pose is not None and (
                        matches := overlap.match_features(usable[first], images, pose, sigma_rad)
                    ):
                        pairs.append((first, second, matches))
            for frame, triangulated in compute_stereo_anchors(pairs, usable) if pairs else ():
                anchors[frame] += triangulated
        return {
            frame: values[:: len(values) // CROSS_CAMERA.max_anchor_count + 1]
            if len(values) >= ALIGNMENT.min_anchor_count
            else NO_MATCHES
            for frame, values in anchors.items()
        }

    def enforce_consistency(
        self, depths: dict[TrackedFrame, MetricDepth | Status]
    ) -> dict[TrackedFrame, MetricDepth | Status]:
        """Correct overlapping depths toward each other; in a remaining conflict, to the nearer."""
        if len(self._frames) < 2:
            return depths
        metric = {frame: depth for frame, depth in depths.items() if isinstance(depth, MetricDepth)}
        for frame in depths:
            self._published.pop(frame.camera_index, None)
        fixed = dict(self._published.values())
        self._published |= {frame.camera_index: (frame, depth) for frame, depth in metric.items()}
        with profile_stage("overlaps"):
            averaged = self._correct_depths(metric, fixed, compute_consistency_corrections)
            return depths | self._correct_depths(averaged, {}, resolve_depth_conflict)

    def _correct_depths(
        self,
        depths: Depths,
        fixed: Depths,
        compute_corrections: Callable[..., Sequence[DepthCorrection]],
    ) -> Depths:
        known, corrections = fixed | depths, defaultdict(list)
        for first, second, overlap in self._find_pairs(list(depths), list(fixed)):
            if (pose := self._compute_relative_pose(first, second)[0]) is not None:
                views = (
                    DepthView(known[first], overlap.first_map),
                    DepthView(known[second], overlap.second_map),
                )
                pair = compute_corrections(*views, overlap.rays, pose)
                for frame, correction in zip((first, second), pair, strict=False):
                    corrections[frame].append(correction)
        return {
            frame: apply_corrections(depth, corrections[frame]) for frame, depth in depths.items()
        }

    def _find_pairs(
        self, frames: list[TrackedFrame], others: list[TrackedFrame]
    ) -> Iterator[tuple[TrackedFrame, TrackedFrame, StereoOverlap]]:
        """Pair each of `frames` with the frame nearest in time of each overlapping camera."""
        paired = set()
        for first in frames:
            farthest_first = sorted(
                (*frames, *others), key=lambda frame: -abs(frame.stamp_ns - first.stamp_ns)
            )
            nearest = {frame.camera_index: frame for frame in farthest_first}
            del nearest[first.camera_index]
            for second in nearest.values():
                if (
                    abs(first.stamp_ns - second.stamp_ns) <= CROSS_CAMERA.max_interval_ns
                    and (second, first) not in paired
                    and (overlap := self._get_overlap(first, second)).overlap_fraction
                ):
                    paired.add((first, second))
                    yield first, second, overlap

    def _get_overlap(self, first: TrackedFrame, second: TrackedFrame) -> StereoOverlap:
        assert first.rectifier is not None
        assert second.rectifier is not None
        maps = first.rectifier.full_fov_map, second.rectifier.full_fov_map
        pose = invert_pose(second.extrinsics) @ first.extrinsics
        cached = self._overlaps.get(key := (first.camera_index, second.camera_index))
        if (
            cached is None
            or (cached.first_map, cached.second_map) != maps
            or np.abs(cached.second_from_first - pose).max() > CROSS_CAMERA.extrinsics_tolerance
        ):
            self._overlaps[key] = StereoOverlap(*maps, pose)
        return self._overlaps[key]

    def _compute_relative_pose(
        self, first: TrackedFrame, second: TrackedFrame
    ) -> tuple[Pose | None, float]:
        """Return second_from_first at the frames' own stamps, and its angular sigma in radians."""
        interval_ns, estimate = abs(first.stamp_ns - second.stamp_ns), first.motion_estimate
        assert isinstance(estimate, MotionEstimate)
        second_from_base, base_from_first = invert_pose(second.extrinsics), first.extrinsics
        if interval_ns <= CROSS_CAMERA.max_simultaneous_ns:
            return second_from_base @ base_from_first, 0.0
        if not estimate.has_tracks:
            return None, 0.0
        rates = compute_motion_norms(estimate.twist) * (
            estimate.median_inverse_range,
            1,
        )  # parallax, rotation
        flow_rad = float((rates * interval_ns / 1e9).sum())
        motion = self._rig_odometry.lookup_relative_pose(second.stamp_ns, first.stamp_ns)
        if motion is None:
            return second_from_base @ base_from_first, flow_rad
        return (
            second_from_base @ motion @ base_from_first,
            CROSS_CAMERA.compensation_sigma * flow_rad,
        )
