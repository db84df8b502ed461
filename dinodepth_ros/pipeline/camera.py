"""One camera's estimators, and the order in which a frame passes through them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import NO_CALIBRATION, NO_SCALE_SOURCE, Status
from dinodepth_ros.core.types import (
    Anchors,
    MotionEstimate,
    MotionResult,
    OnlineCalibration,
    RangeScan,
    RectifiedFrame,
    SynchronizedFrame,
    TrackedFrame,
)
from dinodepth_ros.depth.estimator import DepthEstimator
from dinodepth_ros.depth.fusion import MetricDepth, RelativeDepth, estimate_disparity_shift
from dinodepth_ros.depth.propagator import DepthPropagator
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.depth.scale_filter import Sensor
from dinodepth_ros.depth.two_view import Flow, TwoViewRefiner
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.inference.two_view.network import (
    POSE_NETWORK,
    DilatedConvNet,
    load_two_view_networks,
)
from dinodepth_ros.mapping.local_map import FrameResult, LocalMap
from dinodepth_ros.models.spec import DISPARITY, INVERSE_DEPTH, SKY_OUTPUT, ModelSpec
from dinodepth_ros.odometry.parameters import RIG_ODOMETRY, TIME_OFFSET
from dinodepth_ros.odometry.pose_cnn import PoseCnn
from dinodepth_ros.odometry.pose_initialization import PoseInitializer
from dinodepth_ros.odometry.pose_net import PoseNet
from dinodepth_ros.odometry.trajectory import Trajectory
from dinodepth_ros.odometry.visual_odometry import VisualOdometry
from dinodepth_ros.pipeline.prediction import InferenceRequest
from dinodepth_ros.pipeline.preprocessing import Tiler
from dinodepth_ros.pipeline.scale_sources import ScaleSources
from dinodepth_ros.pipeline.scheduler import InferenceScheduler
from dinodepth_ros.pipeline.transforms import RobotTransforms

_SCALE_SETTINGS = "camera_height", "mount", "time_offset"  # live, and metric scale depends on them


class CameraPipeline:
    def __init__(
        self,
        settings: Settings,
        model: ModelSpec,
        tiler: Tiler,
        transforms: RobotTransforms,
        range_scans: Sequence[RangeScan],
    ) -> None:
        _check_settings(settings, model)
        self._settings, self._model = settings, model
        self._transforms, self._range_scans = transforms, range_scans
        self._networks = load_two_view_networks(model.pairs)
        self._initializer = _create_pose_initializer(settings, model, self._networks)
        self._trajectory = Trajectory()
        self.scheduler = InferenceScheduler(tiler, transforms)
        self.rejected_ns = -1  # the newest frame that is known to get no depth
        self.reset()

    def reset(self, *, keep_obstacles: bool = False) -> None:
        self._depth = DepthEstimator(self._model)
        if not keep_obstacles:
            self._local_map = LocalMap()
        self.scheduler.reset()
        self._restart_tracking()

    def _restart_tracking(self) -> None:
        """Clear what depends on consecutive frames. A conflict between scale sources remains."""
        self._sources = ScaleSources(self._settings, self._transforms, self._range_scans)
        self._depth.scale.reset_filter()
        self._odometry: VisualOdometry | None = None  # created for the first calibrated frame
        self._two_view = TwoViewRefiner(self._model, self._networks)
        self._propagator = DepthPropagator()
        self._tracked_ns = self._completed_ns = -1
        self.scheduler.discard_tracked_frames()

    def configure(self, settings: Settings) -> bool:
        """Return whether `settings` required a reset."""
        _check_settings(settings, self._model)
        previous, self._settings = self._settings, settings
        if all(getattr(previous, name) == getattr(settings, name) for name in _SCALE_SETTINGS):
            return False
        self._transforms.configure(settings)
        self.reset(keep_obstacles=True)
        return True

    def track_frame(self, frame: SynchronizedFrame) -> tuple[TrackedFrame, InferenceRequest | None]:
        """Also return the frame's inference request, unless it has been prefetched."""
        if frame.starts_timeline:
            self._restart_tracking()
        if frame.stamp_ns <= self.rejected_ns:  # the clock jumped backward
            self.rejected_ns = -1
        estimate, motion, calibration = self._estimate_motion(frame)
        if isinstance(estimate, Status):
            self.rejected_ns = frame.stamp_ns
        if isinstance(estimate, Status) or motion is None:
            self._propagator.mark_untracked(frame.stamp_ns)
            self._two_view.mark_untracked(frame.stamp_ns)
        request, is_new = self.scheduler.pop_request(frame)
        tracked = TrackedFrame(
            **vars(frame),
            tiles=request.tiles,
            motion_estimate=estimate,
            motion=motion,
            calibration=calibration,
        )
        self.scheduler.add_tracked_frame(tracked, request)
        return tracked, request if is_new else None

    def propagate_depth(self, frame: TrackedFrame) -> DepthResult | None:
        """Warp the latest depth into `frame`, unless the network keeps up with the camera."""
        is_lagging, self._tracked_ns = self._completed_ns != self._tracked_ns, frame.stamp_ns
        if not is_lagging or self.scheduler.has_outputs(frame):
            return None
        if depth := self._propagator.propagate_depth(frame):
            return self._build_result(frame, depth, depth.inverse_depth, depth.sky_probability)
        return None

    @profile_stage("anchor")
    def estimate_depth(
        self, frame: TrackedFrame, relative: RelativeDepth | Status, stereo: Anchors | Status | None
    ) -> MetricDepth | Status:
        """`stereo` holds the anchors from other cameras, or None if no view overlaps."""
        estimate = frame.motion_estimate
        if isinstance(estimate, Status):
            return estimate
        if isinstance(relative, Status):
            return relative
        stereo_source = {} if stereo is None else {Sensor.STEREO: stereo}
        if self._model.output == DISPARITY:
            sources = self._sources.compute_anchors(frame, relative, estimate) | stereo_source
            metric = [anchors for anchors in sources.values() if isinstance(anchors, Anchors)]
            relative = estimate_disparity_shift(relative, [estimate.triangulated_anchors, *metric])
        if self._odometry:
            self._odometry.set_depth_prior(relative.inverse_depth, estimate)
        sources = self._sources.compute_anchors(frame, relative, estimate) | stereo_source
        has_ground = self._model.has_maps
        ground = self._sources.observe_ground(frame, relative, estimate) if has_ground else None
        return self._depth.estimate_depth(frame.stamp_ns, relative, estimate, sources, ground)

    def refine_depth(
        self,
        frame: TrackedFrame,
        outputs: Mapping[str, Array],
        relative: RelativeDepth | Status,
        depth: MetricDepth | Status,
    ) -> DepthResult | None:
        """Return None if a newer frame already has propagated depth."""
        self._completed_ns, flow = frame.stamp_ns, None
        if isinstance(depth, MetricDepth):
            depth, flow = self._two_view.refine_depth(frame, depth)
        if isinstance(relative, Status):
            inverse_depth, sky = outputs[INVERSE_DEPTH][0], outputs[SKY_OUTPUT][0]
        else:
            inverse_depth, sky = relative.inverse_depth, relative.sky_probability
        result = self._build_result(frame, depth, inverse_depth, sky, flow)
        if self._settings.carry_forward and not self._propagator.add_result(result):
            return None
        return result

    def detect_obstacles(self, result: DepthResult) -> FrameResult:
        return self._local_map.integrate_depth(result, self._settings)

    def get_time_offset_ns(self, frame: RectifiedFrame) -> int:
        """Return odometry's stamp minus the image's, for the same instant."""
        if self._odometry is None or self._odometry.rectifier is not frame.rectifier:
            return 0
        return self._odometry.odometry_monitor.offset_ns

    def has_own_scale(self, frame: TrackedFrame) -> bool:
        """Whether the scale of `frame.motion` comes from the ground, a range sensor or stereo.

        Odometry's scale is never transferred, since each camera verifies that for itself.
        """
        if isinstance(frame.motion_estimate, Status) or frame.motion is None:
            return False
        sigma = self._depth.scale.get_direct_sigma(frame.motion_estimate.submap_id)
        return max(sigma, frame.motion.step.scale_sigma) < RIG_ODOMETRY.max_reference_sigma

    def update_rig_scale(self, measurement: ScaleEstimate, min_variance: float) -> None:
        """`measurement` is for the last tracked frame."""
        self._depth.scale.update_rig_scale(measurement, min_variance)

    def _estimate_motion(
        self, frame: SynchronizedFrame
    ) -> tuple[MotionEstimate | Status, MotionResult | None, OnlineCalibration]:
        extrinsics, buffer = frame.base_from_camera, self._transforms.odometry
        if frame.rectifier is None or not self._settings.has_scale_source:
            return NO_SCALE_SOURCE if frame.rectifier else NO_CALIBRATION, None, OnlineCalibration()
        if isinstance(extrinsics, Status):
            return extrinsics, None, OnlineCalibration()
        if self._odometry is None or self._odometry.rectifier is not frame.rectifier:
            self._odometry = VisualOdometry(
                frame.rectifier, self._lookup_odometry, self._initializer
            )
        monitor = self._odometry.odometry_monitor
        odometry_ns = frame.stamp_ns + monitor.offset_ns

        # Tracking compares its motion with the wheels', and so uses their unit of length.
        scale_estimator = self._depth.scale
        wheel_factor = scale_estimator.wheel_factor
        external = scale_estimator.get_scale(self._odometry.submap_id)
        external = replace(external, log_scale=external.log_scale + wheel_factor.log_scale)
        step, estimate = self._odometry.track_frame(frame, extrinsics, external)
        step = step and step.scale_translation(1 / wheel_factor.meters_per_unit)
        if isinstance(estimate, MotionEstimate):
            scale_estimator.predict_scale(estimate)
            self._sources.add_translation(extrinsics[:3, :3] @ estimate.parallax)
            is_confirmed = monitor.time_offset_estimator.sigma_s < TIME_OFFSET.initial_sigma_s / 2
            scale = buffer.validate_scale(estimate.odometry_scale, odometry_ns, is_confirmed)
            if isinstance(scale, Status) and isinstance(frame.odom_from_base, Status):
                scale = frame.odom_from_base  # the root cause
            estimate = replace(estimate, odometry_scale=scale)
        motion = self._trajectory.integrate_step(frame.stamp_ns, frame.base_frame, extrinsics, step)

        readout_s, clock = self._odometry.rolling_shutter.readout_s, monitor.time_offset_estimator
        height = scale_estimator.height
        if frame.odom_from_base is NO_SCALE_SOURCE:
            return estimate, motion, OnlineCalibration(readout_s=readout_s, camera_height=height)
        values = monitor.state, clock.offset_s, clock.sigma_s, readout_s, buffer.lead_s
        factor = wheel_factor if scale_estimator.is_wheel_factor_measured else UNKNOWN_SCALE
        return estimate, motion, OnlineCalibration(*values, factor, height)

    def _lookup_odometry(self, stamp_ns: int) -> Pose | None:
        pose = self._transforms.lookup_odometry(stamp_ns)
        return None if isinstance(pose, Status) else pose

    def _build_result(
        self,
        frame: TrackedFrame,
        depth: MetricDepth | Status,
        inverse_depth: Array,
        sky: Array,
        flow: Flow | None = None,
    ) -> DepthResult:
        limits_m = self._settings.min_range, self._settings.max_range
        return DepthResult(frame, depth, inverse_depth, sky, limits_m, flow)


def _check_settings(settings: Settings, model: ModelSpec) -> None:
    if settings.camera_height and not model.has_maps:
        raise DinoDepthError(
            f"camera_height needs a model that marks the floor, and {settings.model} does not: "
            "use lite, or set camera_height to 0"
        )


def _create_pose_initializer(
    settings: Settings, model: ModelSpec, networks: Mapping[str, DilatedConvNet]
) -> PoseInitializer:
    if settings.pose_net == "shipped":
        return PoseNet()
    if POSE_NETWORK not in networks:
        raise DinoDepthError(
            f"pose_net is model, and {settings.model} has no pose CNN: train one with --recipe "
            "monocular, or set pose_net to shipped"
        )
    return PoseCnn(
        networks[POSE_NETWORK], model.compute_input_size, is_metric=settings.uses_pose_network_scale
    )
