"""One camera's state in the bridge: its decoder, diagnostics, arrival times and topic names."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dinodepth_ros.core.errors import BadMessageError, DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import Frame
from dinodepth_ros.mapping.monitor import ScanMonitor
from dinodepth_ros.pipeline.diagnostics import STALL_TIMEOUT_S, DiagnosticsCollector
from dinodepth_ros.ros.decoding.inputs import InputDecoder, require_distinct_calibrations
from dinodepth_ros.ros.encoding import get_camera_topic
from dinodepth_ros.ros.topics import get_output_namespaces

MAX_CLOCK_SKEW_S = 1.0
_MAX_ARRIVAL_COUNT = 300

logger = logging.getLogger(__name__)


class CameraStream:
    def __init__(self, name: str, inputs: InputDecoder, get_time_s: Callable[[], float]) -> None:
        """`name` is empty unless the camera is part of a rig."""
        self.name, self.inputs, self._get_time_s = name, inputs, get_time_s
        self.diagnostics = DiagnosticsCollector(inputs.image_topic, inputs.info_topic)
        self.scan_monitor = ScanMonitor()
        self._arrivals_s: OrderedDict[int, float] = OrderedDict()  # by stamp
        self._skew: tuple[float, float] | None = None  # arrival time; stamp minus robot time

    def resolve_topic(self, topic: str) -> str:
        return get_camera_topic(topic, self.name)

    @contextmanager
    def recover_from_errors(self, reset: Callable[[], None]) -> Iterator[None]:
        """Count and suppress an exception. Call `reset` unless it is a DinoDepthError."""
        try:
            yield
        except DinoDepthError as error:
            self.diagnostics.count_bad_message(str(error), self._get_time_s())
        except Exception as error:
            if not self.diagnostics.restart_count:
                logger.exception("The pipeline failed and was reset; please report this")
            self.diagnostics.restart_count += 1
            self.diagnostics.count_bad_message(f"it caused {error!r}", self._get_time_s())
            reset()

    def check_clock_skew(
        self, frame: Frame, arrival_ns: int, rig: Sequence["CameraStream"]
    ) -> None:
        """The reference is the active camera whose stamps are nearest to the robot's clock."""
        if not arrival_ns:
            return
        now_s, skew_s = self._skew = self._get_time_s(), (frame.stamp_ns - arrival_ns) / 1e9
        skews_s = [c._skew[1] for c in rig if c._skew and now_s - c._skew[0] < STALL_TIMEOUT_S]
        if abs(difference_s := skew_s - min(skews_s, key=abs)) > MAX_CLOCK_SKEW_S:
            raise BadMessageError(
                f"its stamps are {difference_s:+.1f} s from another camera's: give them one clock"
            )

    def record_arrival(self, stamp_ns: int, arrival_s: float) -> None:
        self.diagnostics.count_image(arrival_s, self.inputs.calibration_error)
        self._arrivals_s[stamp_ns] = arrival_s
        if len(self._arrivals_s) > _MAX_ARRIVAL_COUNT:
            self._arrivals_s.popitem(last=False)

    def compute_latency_s(self, stamp_ns: int) -> float:
        now_s = self._get_time_s()
        return now_s - self._arrivals_s.get(stamp_ns, now_s)


def create_camera_streams(
    settings: Settings, get_time_s: Callable[[], float], namespace: str
) -> list[CameraStream]:
    names = get_output_namespaces(settings.camera_names, namespace) if settings.is_rig else [""]
    streams = [
        CameraStream(name, InputDecoder(settings.select_camera(index), index), get_time_s)
        for index, name in enumerate(names)
    ]
    require_distinct_calibrations(settings.calibration_file, [stream.inputs for stream in streams])
    return streams
