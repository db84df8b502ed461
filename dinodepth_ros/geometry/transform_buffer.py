"""A tree of coordinate frames with time-varying edges, like the buffer of tf2 (Foote, 2013)."""

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.se3 import IDENTITY, interpolate_pose, invert_pose

MAX_FRAMES = 2000  # beyond it, the least recently updated dynamic frame is evicted
MAX_SAMPLES, MAX_SPAN_NS = 4000, 15_000_000_000  # per edge
MAX_GAP_NS = 1_100_000_000  # no interpolation across a longer interval
CLOCK_RESET_NS = 1_000_000_000  # a larger backward jump of the stamps is a clock reset
MIN_REPUBLISH_INTERVAL_NS = 200_000_000  # a moving joint is published more often


@dataclass
class _Edge:
    parent: str
    is_static: bool
    stamps_ns: list[int] = field(default_factory=list)
    poses: list[Pose] = field(default_factory=list)
    may_be_static: bool = False
    is_republished: bool = False  # a static transform that is republished on /tf, as in ROS 1

    def interpolate_pose(self, stamp_ns: int) -> Pose | None:
        if self.is_static or (self.is_republished and stamp_ns >= self.stamps_ns[-2]):
            return self.poses[-1]
        index = bisect_left(self.stamps_ns, stamp_ns)
        if index == len(self.poses):
            return None
        if self.stamps_ns[index] == stamp_ns:
            return self.poses[index]
        start_ns, end_ns = self.stamps_ns[index - 1], self.stamps_ns[index]
        if index == 0 or end_ns - start_ns > MAX_GAP_NS:
            return None
        fraction = (stamp_ns - start_ns) / (end_ns - start_ns)
        return interpolate_pose(self.poses[index - 1], self.poses[index], fraction)

    def add_sample(self, pose: Pose, stamp_ns: int) -> None:
        index = bisect_left(self.stamps_ns, stamp_ns)
        target = slice(index, index + (self.stamps_ns[index : index + 1] == [stamp_ns]))
        self.stamps_ns[target], self.poses[target] = [stamp_ns], [pose]
        expired_count = bisect_left(self.stamps_ns, self.stamps_ns[-1] - MAX_SPAN_NS)
        evict_count = max(min(expired_count, len(self.poses) - 2), len(self.poses) - MAX_SAMPLES, 0)
        del self.stamps_ns[:evict_count], self.poses[:evict_count]
        self.is_republished = (
            self.may_be_static
            and len(self.poses) > 1
            and self.stamps_ns[-1] - self.stamps_ns[-2] >= MIN_REPUBLISH_INTERVAL_NS
            and np.array_equal(self.poses[-2], self.poses[-1])
        )


class TransformBuffer:
    """Interpolates between samples and never extrapolates."""

    def __init__(self) -> None:
        self._edges: dict[str, _Edge] = {}  # by child frame, least recently updated first

    def add_transform(
        self,
        parent: str,
        child: str,
        parent_from_child: Pose,
        stamp_ns: int | None,
        *,
        may_be_static: bool = False,
    ) -> None:
        """Add a sample. If `stamp_ns` is None, it is static.

        If `may_be_static`, so is one that repeats unchanged index MIN_REPUBLISH_INTERVAL_NS.
        """
        edge = self._edges.pop(child, None)
        if len(self._edges) >= MAX_FRAMES:
            del self._edges[min(self._edges, key=lambda name: self._edges[name].is_static)]
        if stamp_ns is None:
            self._edges[child] = _Edge(parent, is_static=True, poses=[parent_from_child])
            return
        if (
            edge is None
            or edge.is_static
            or edge.parent != parent
            or stamp_ns < edge.stamps_ns[-1] - CLOCK_RESET_NS
        ):
            edge = _Edge(parent, is_static=False, may_be_static=may_be_static)
        edge.add_sample(parent_from_child, stamp_ns)
        self._edges[child] = edge

    def lookup_transform(self, target: str, source: str, stamp_ns: int) -> Pose | None:
        """Return target_from_source, or None if the frames are not connected at that time."""
        if target == source:
            return IDENTITY
        ancestors = self.get_ancestor_frames(target)
        common = next((f for f in self.get_ancestor_frames(source) if f in ancestors), None)
        if common is None:
            return None
        first, second = (self._compose_path(frame, common, stamp_ns) for frame in (target, source))
        return None if first is None or second is None else invert_pose(first) @ second

    def get_ancestor_frames(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, nearest first."""
        frames = [frame]
        while (edge := self._edges.get(frames[-1])) and edge.parent not in frames:
            frames.append(edge.parent)
        return frames

    def get_parent_frames(self) -> dict[str, str]:
        return {child: edge.parent for child, edge in self._edges.items()}

    def get_latest_stamp_ns(self, child: str) -> int | None:
        """Return None if `child` is static or unknown."""
        edge = self._edges.get(child)
        return edge.stamps_ns[-1] if edge and edge.stamps_ns else None

    def _compose_path(self, frame: str, ancestor: str, stamp_ns: int) -> Pose | None:
        ancestor_from_frame = IDENTITY
        while frame != ancestor:
            edge = self._edges[frame]
            if (parent_from_frame := edge.interpolate_pose(stamp_ns)) is None:
                return None
            frame, ancestor_from_frame = edge.parent, parent_from_frame @ ancestor_from_frame
        return ancestor_from_frame
