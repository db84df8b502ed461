"""The algorithm, for one camera or a rig. It has no threads or files, and reads no clock.

pipeline.add_event(event)
while frames := pipeline.pop_frames():
    tracking = pipeline.process_frames(frames)
    predictions = run_network(session.run, tracking.requests)  # later, elsewhere, or never
    results = pipeline.complete_frames(predictions)
    scans = map(pipeline.detect_obstacles, results)
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import (
    Frame,
    MotionResult,
    OdometrySample,
    RangeScan,
    SynchronizedFrame,
    TrackedFrame,
    Transform,
)
from dinodepth_ros.depth.estimator import stitch_outputs
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.mapping.local_map import FrameResult
from dinodepth_ros.mapping.surround_view import SurroundViewFusion
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.odometry.rig_odometry import RigOdometry, measure_rig_scale
from dinodepth_ros.pipeline.camera import CameraPipeline
from dinodepth_ros.pipeline.cross_camera import CrossCameraStereo
from dinodepth_ros.pipeline.prediction import InferenceRequest, Prediction
from dinodepth_ros.pipeline.preprocessing import Tiler
from dinodepth_ros.pipeline.scheduler import Outputs
from dinodepth_ros.pipeline.synchronizer import Synchronizer

Event = Frame | OdometrySample | RangeScan | Transform


@dataclass(frozen=True)
class TrackingOutput:
    frames: list[TrackedFrame]
    motion: MotionResult | None
    requests: list[InferenceRequest]  # of the frames that were not prefetched
    propagated: list[DepthResult]  # with `carry_forward`, while the network lags


class Pipeline:
    def __init__(self, settings: Settings, model: ModelSpec) -> None:
        self._settings, self._model = settings, model
        self.synchronizer = Synchronizer(settings, model)
        tiler = Tiler(model, is_rig=settings.is_rig)
        self.cameras = [
            CameraPipeline(
                self.synchronizer.rig.get_camera_settings(index, settings),
                model,
                tiler,
                queue.transforms,
                self.synchronizer.range_scans,
            )
            for index, queue in enumerate(self.synchronizer.queues)
        ]
        self._rig_odometry = RigOdometry(len(self.cameras))
        self.reset()

    def process_frames(self, frames: Sequence[SynchronizedFrame]) -> TrackingOutput:
        """Track simultaneous frames, and prepare them for the network."""
        pairs = [self.cameras[frame.camera_index].track_frame(frame) for frame in frames]
        tracked, requests = [pair[0] for pair in pairs], [pair[1] for pair in pairs if pair[1]]
        motion = self._rig_odometry.fuse_motion(tracked)
        for frame in tracked:
            self._transfer_scale(frame)
        self._stereo.add_frames(tracked)
        propagated = [self.cameras[frame.camera_index].propagate_depth(frame) for frame in tracked]
        return TrackingOutput(tracked, motion, requests, list(filter(None, propagated)))

    def complete_frames(self, predictions: Sequence[Prediction]) -> list[DepthResult]:
        """Turn relative depth into metric depth, for every frame that is tracked and predicted."""
        outputs = self._match_predictions(predictions)
        cameras = {frame: self.cameras[frame.camera_index] for frame in outputs}
        relative = {frame: stitch_outputs(frame, outputs[frame], self._model) for frame in outputs}
        stereo_anchors = self._stereo.triangulate_anchors(relative)
        metric = {
            frame: camera.estimate_depth(frame, relative[frame], stereo_anchors.get(frame))
            for frame, camera in cameras.items()
        }
        metric = self._stereo.enforce_consistency(metric)
        results = [
            camera.refine_depth(frame, outputs[frame], relative[frame], metric[frame])
            for frame, camera in cameras.items()
        ]
        return list(filter(None, results))

    def detect_obstacles(self, result: DepthResult) -> FrameResult:
        return self.cameras[result.frame.camera_index].detect_obstacles(result)

    def add_event(self, event: Event) -> None:
        """Buffer a sensor input. Raise DinoDepthError for a frame that cannot be used."""
        if isinstance(event, Frame):
            self.synchronizer.check_order(event)
            event, has_new_heights = self.synchronizer.locate_camera(event)
            if has_new_heights:
                self._configure_cameras(self._settings)
        self.synchronizer.add_event(event)

    def pop_frames(self) -> list[SynchronizedFrame]:
        """Return each camera's oldest frame whose odometry and TF have arrived or timed out."""
        return self.synchronizer.pop_frames(
            lambda frame: self.cameras[frame.camera_index].get_time_offset_ns(frame)
        )

    def prefetch_frames(self) -> list[InferenceRequest]:
        """Return requests for the frames that still wait for odometry. Calling this is optional.

        After tracking such a frame, call `complete_frames` even without new predictions.
        """
        requests = (
            camera.scheduler.prefetch_frame(frame)
            for camera, queue in zip(self.cameras, self.synchronizer.queues, strict=True)
            for frame in queue.frames
        )
        return list(filter(None, requests))

    def configure(self, settings: Settings) -> bool:
        """Apply live settings. If metric scale depends on a changed one, reset and return True."""
        if requires_reset := self._configure_cameras(settings):
            self.reset()
        self._settings = settings
        return requires_reset

    def reset(self, *, keep_obstacles: bool = False) -> None:
        """Clear every estimator, and drop the frames in progress.

        The received TF, odometry and range scans remain, since static transforms are sent only
        once. So does the integrated pose, since `~/visual_odom` must not jump.
        """
        for index, camera in enumerate(self.cameras):
            camera.reset(keep_obstacles=keep_obstacles)
            self.synchronizer.clear_frames(index)
        self._stereo = CrossCameraStereo(self._rig_odometry)
        self.surround_view = SurroundViewFusion(self._rig_odometry)

    def _configure_cameras(self, settings: Settings) -> bool:
        """Return whether any camera was reset."""
        was_reset = False
        for index, camera in enumerate(self.cameras):
            if camera.configure(self.synchronizer.rig.get_camera_settings(index, settings)):
                self.synchronizer.clear_frames(index)
                was_reset = True
        return was_reset

    def _transfer_scale(self, frame: TrackedFrame) -> None:
        """Measure a camera's scale by the translation of those that observe their own."""
        references = [
            other.motion
            for other in self._rig_odometry.get_current_frames(frame.stamp_ns)
            if other is not frame and other.motion
            if self.cameras[other.camera_index].has_own_scale(other)
        ]
        if measurement := measure_rig_scale(frame, references):
            self.cameras[frame.camera_index].update_rig_scale(*measurement)

    def _match_predictions(self, predictions: Sequence[Prediction]) -> dict[TrackedFrame, Outputs]:
        for prediction in predictions:
            self.cameras[prediction.request.camera_index].scheduler.add_prediction(prediction)
        ready = (camera.scheduler.pop_outputs() for camera in self.cameras)
        return {frame: outputs for frames in ready for frame, outputs in frames.items()}
