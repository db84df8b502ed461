"""Applies a model's two-view networks to metric depth: a cost volume, or optical and scene flow."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.types import TrackedFrame
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.parameters import TWO_VIEW
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.inference.two_view.matcher import refine_inverse_depth
from dinodepth_ros.inference.two_view.network import FLOW_NETWORK, MATCHER_NETWORK, DilatedConvNet
from dinodepth_ros.inference.two_view.optical_flow import (
    compute_classical_flow,
    compute_flow_inputs,
    estimate_flow_fields,
)
from dinodepth_ros.inference.two_view.posed_image import (
    MAX_REFERENCE_IMAGES,
    REFERENCE_SPACING_RATIO,
    PosedImage,
)
from dinodepth_ros.models.spec import ModelSpec


@dataclass(frozen=True)
class Flow:
    """Flow since the previous frame with depth, on the network's output grid. It is lazy."""

    network: DilatedConvNet
    current: PosedImage
    previous: PosedImage
    inverse_depth: Array

    @property
    def camera_model(self) -> CameraModel:
        return self.current.camera_model.resize_to(get_image_size(self.inverse_depth))

    @cached_property
    def fields(self) -> tuple[Array, Array]:
        """Optical flow in px/s, and scene flow in m/s along the optical frame's axes."""
        current, previous, inverse_depth = self.current, self.previous, self.inverse_depth
        previous_from_current = current.compute_relative_pose(previous)
        initial_px = compute_classical_flow(current, previous)
        features = compute_flow_inputs(
            current, previous, initial_px, inverse_depth, previous_from_current
        )
        backward_px, backward_m = estimate_flow_fields(
            self.network, features, inverse_depth, self.camera_model
        )
        factor = -1e9 / (current.stamp_ns - previous.stamp_ns)
        rotation = previous_from_current[:3, :3].astype("f4")
        return backward_px * factor, backward_m @ rotation * factor


class TwoViewRefiner:
    def __init__(self, model: ModelSpec, networks: Mapping[str, DilatedConvNet]) -> None:
        self._model, self._networks = model, networks
        self._previous: PosedImage | None = None
        self._untracked_ns = -1
        self._keyframes: deque[PosedImage] = deque(maxlen=MAX_REFERENCE_IMAGES)  # newest first

    def mark_untracked(self, stamp_ns: int) -> None:
        """No image pair spans this frame."""
        self._untracked_ns = stamp_ns

    def refine_depth(
        self, frame: TrackedFrame, depth: MetricDepth
    ) -> tuple[MetricDepth, Flow | None]:
        rectifier, pose = frame.rectifier, frame.world_from_camera
        has_networks = self._networks.keys() & {MATCHER_NETWORK, FLOW_NETWORK}
        if not has_networks or rectifier is None or rectifier.is_wide_angle or pose is None:
            return depth, None
        with profile_stage("second look"):
            current = PosedImage(
                frame.rgb, rectifier.pinhole_model, rectifier.valid_mask, pose, frame.stamp_ns
            )
            current = current.resize_to(
                self._model.compute_input_size(rectifier.pinhole_model.size_px)
            )
            previous, self._previous = self._previous, current
            if previous and (
                previous.stamp_ns < self._untracked_ns
                or current.camera_model != previous.camera_model
            ):
                previous = None
                self._keyframes.clear()
            if MATCHER_NETWORK in self._networks:
                depth = self._match_keyframe(current, depth)
        if FLOW_NETWORK not in self._networks or previous is None:
            return depth, None
        if current.stamp_ns - previous.stamp_ns > TWO_VIEW.max_flow_interval_ns:
            return depth, None
        return depth, Flow(self._networks[FLOW_NETWORK], current, previous, depth.inverse_depth)

    def _match_keyframe(self, current: PosedImage, depth: MetricDepth) -> MetricDepth:
        stride_px = TWO_VIEW.median_stride_px
        range_m = 1 / compute_median(depth.inverse_depth[::stride_px, ::stride_px])
        if source := current.select_reference_image(self._keyframes, range_m):
            refined = refine_inverse_depth(
                self._networks[MATCHER_NETWORK], current, source, depth.inverse_depth
            )
            depth = replace(depth, inverse_depth=refined)
        if (
            not self._keyframes
            or current.compute_baseline_m(self._keyframes[0]) >= REFERENCE_SPACING_RATIO * range_m
        ):
            self._keyframes.appendleft(current)
        return depth
