"""Buffers the sensor inputs, and releases frames with their odometry and extrinsics."""

from collections import deque
from dataclasses import replace

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import Frame, OdometrySample, RangeScan, SynchronizedFrame, Transform
from dinodepth_ros.geometry.rectification import Rectifier, get_image_size
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.pipeline.batching import FrameBatcher
from dinodepth_ros.pipeline.frame_queue import FrameQueue, GetTimeOffset
from dinodepth_ros.pipeline.parameters import SCALE_SOURCES
from dinodepth_ros.pipeline.preprocessing import rectify_frame
from dinodepth_ros.pipeline.rig_extrinsics import RigExtrinsics


class Synchronizer:
    def __init__(self, settings: Settings, model: ModelSpec) -> None:
        self._settings, self._model = settings, model
        self.rig = RigExtrinsics(settings)
        self.queues = [
            FrameQueue(self.rig.get_camera_settings(index, settings))
            for index in range(len(settings.image_topics))
        ]
        self.range_scans: deque[RangeScan] = deque(maxlen=SCALE_SOURCES.range_buffer_length)
        self._batcher = FrameBatcher(len(self.queues))
        self._rectifiers: dict[int, Rectifier | None] = {}  # by camera index

    @property
    def has_pending_frames(self) -> bool:
        """Whether frames wait for other cameras' frames, until `release_batch`."""
        return bool(self._batcher.pending)

    @property
    def added_transforms(self) -> list[Transform]:
        """Static transforms that the results need, and TF lacks."""
        return [*self.rig.added_transforms.values(), *self._added_optical_transforms]

    @property
    def warnings(self) -> list[str]:
        optical = [
            f"the image's frame {transform.parent_frame} does not look along z, so it is taken as "
            f"the camera's body, and the outputs are in {transform.child_frame}"
            for transform in self._added_optical_transforms
        ]
        # Another scale source may give depth meanwhile, and then no status names this cause.
        conflict = self.queues[0].transforms.odometry.source_conflict
        odometry = [f"odometry is ignored until there is {conflict.reason}"] if conflict else []
        return optical + odometry + self.rig.warnings

    @property
    def _added_optical_transforms(self) -> list[Transform]:
        return list(filter(None, (q.transforms.optical.added_transform for q in self.queues)))

    def check_order(self, frame: Frame) -> None:
        """Stop waiting wherever `frame` shows it to be useless. Raise if it is out of order."""
        if self.queues[frame.camera_index].detect_time_jump(frame.stamp_ns):
            self.flush()
        elif self._batcher.starts_new_batch(frame.camera_index, frame.stamp_ns):
            self.release_batch()

    def locate_camera(self, frame: Frame) -> tuple[Frame, bool]:
        """Give a rig's frame a TF frame of its own. Also return whether a height has changed."""
        if not self._settings.is_rig:
            return frame, False
        transforms = self.queues[frame.camera_index].transforms
        if transform := self.rig.resolve_stereo_frame(frame):
            transforms.add_event(transform)
            frame = replace(frame, optical_frame=transform.child_frame, calibration_frame="")
        return frame, self.rig.update_height(frame, transforms)

    def add_event(self, event: Frame | OdometrySample | RangeScan | Transform) -> None:
        if isinstance(event, Frame):
            self._add_frame(event)
        elif isinstance(event, RangeScan):
            self.range_scans.append(event)
        else:
            for queue in self.queues:
                queue.transforms.add_event(event)

    def pop_frames(self, get_time_offset_ns: GetTimeOffset) -> list[SynchronizedFrame]:
        return list(filter(None, (queue.pop_frame(get_time_offset_ns) for queue in self.queues)))

    def release_batch(self) -> None:
        """Stop waiting for the other cameras' frames."""
        for frame in self._batcher.pop_batch():
            self.queues[frame.camera_index].append(frame)

    def flush(self) -> None:
        """Stop waiting for anything, as at the end of a recording."""
        self.release_batch()
        for queue in self.queues:
            queue.expire_frames()

    def clear_frames(self, camera_index: int) -> None:
        self._batcher.pending.pop(camera_index, None)
        self.queues[camera_index].clear()

    def _add_frame(self, frame: Frame) -> None:
        index = frame.camera_index
        self.queues[index].transforms.add_event(frame)
        rectified = rectify_frame(frame, self._rectifiers.get(index), self._settings.depth_pixels)
        self._rectifiers[index] = rectified.rectifier or self._rectifiers.get(index)
        # An exported model rejects other aspect ratios, except where a rig's tiles adapt to it.
        if self._model.pairs or not self._settings.is_rig:
            self._model.compute_input_size(get_image_size(rectified.rgb))
        self.queues[index].record_stamp(frame.stamp_ns)
        if self._batcher.add_frame(rectified):
            self.release_batch()
