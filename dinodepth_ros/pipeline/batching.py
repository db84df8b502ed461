"""Approximate-time synchronization of a rig's cameras: simultaneous frames form one batch."""

import math

from dinodepth_ros.core.types import RectifiedFrame
from dinodepth_ros.pipeline.parameters import SYNCHRONIZER


class FrameBatcher:
    def __init__(self, camera_count: int) -> None:
        self.pending: dict[int, RectifiedFrame] = {}  # by camera index, as are the next two
        self._stamp_ns: dict[int, int] = {}
        self._period_ns: dict[int, int] = {}
        self._awaited = set(range(camera_count))  # the first batch waits for every camera

    def starts_new_batch(self, camera_index: int, stamp_ns: int) -> bool:
        return camera_index in self.pending or any(
            abs(stamp_ns - frame.stamp_ns) > 2 * SYNCHRONIZER.batch_tolerance_ns
            for frame in self.pending.values()
        )

    def add_frame(self, frame: RectifiedFrame) -> bool:
        """Return whether the batch is complete: no other camera is due at this stamp."""
        index, stamp_ns = frame.camera_index, frame.stamp_ns
        self.pending[index] = frame
        self._awaited.discard(index)
        if index in self._stamp_ns:
            self._period_ns[index] = stamp_ns - self._stamp_ns[index]
        self._stamp_ns[index] = stamp_ns
        missing = self._stamp_ns.keys() - self.pending.keys()
        return not self._awaited and not any(self._is_due(other, stamp_ns) for other in missing)

    def pop_batch(self) -> list[RectifiedFrame]:
        frames, self.pending = list(self.pending.values()), {}
        if frames:
            self._awaited.clear()
        return frames

    def _is_due(self, camera_index: int, stamp_ns: int) -> bool:
        elapsed_ns = stamp_ns - self._stamp_ns[camera_index]
        tolerance_ns = SYNCHRONIZER.batch_tolerance_ns
        if camera_index not in self._period_ns:
            return tolerance_ns < elapsed_ns < SYNCHRONIZER.max_period_ns
        return math.isclose(elapsed_ns, self._period_ns[camera_index], abs_tol=tolerance_ns)
