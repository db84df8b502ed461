"""Writes serialized messages and the node settings to a recording, in a background thread."""

import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import BoundedSemaphore, Thread
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.files import write_file_durably
from dinodepth_ros.core.settings import NO_ODOMETRY, Settings
from dinodepth_ros.core.types import normalize_frame_id
from dinodepth_ros.datasets.bags import recorded_settings
from dinodepth_ros.datasets.bags.writer import TYPESTORE, create_rosbags_message, serialize_message
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.decoding.images import ImageDecoder
from dinodepth_ros.tools.record.disk_quota import DiskQuota
from dinodepth_ros.tools.record.split_writer import McapChannel, SplitWriter

JPEG_QUALITY = 95
SYNC_PERIOD_S = 0.5
LARGE_MESSAGE_BYTES = 20_000  # images and point clouds
MAX_QUEUED_LARGE_MESSAGES = 30  # about one second
_MESSAGE_OVERHEAD_BYTES = 64  # MCAP's record header and index entry
# On record_topics, only these encodings become JPEG: mono16 may be depth, and 8UC1 a mask.
_JPEG_ENCODINGS = "rgb", "bgr", "mono8", "bayer", "yuv", "yuy", "uyvy", "nv12", "nv21"

logger = logging.getLogger(__name__)


class Recorder:
    """Records into a new subdirectory of `root`, from the first image on. Topics are absolute."""

    def __init__(self, root: Path, settings: Settings, max_gb: float) -> None:
        self._image_topics = settings.image_topics
        self._settings, self._bundled_files = recorded_settings.bundle_settings_files(settings)
        self._quota = DiskQuota(root, max_gb)
        self._writer: SplitWriter | None = None
        self._written_settings: tuple[Settings, set[str]] | None = None  # with inactive topics
        self._inactive_topics = {settings.odom_topic, settings.range_topic, *settings.image_topics}
        self._inactive_topics -= {NO_ODOMETRY, ""}
        self._latched_messages: dict[McapChannel, bytes] = {}
        self._static_transforms: dict[str, Any] = {}  # by child frame
        self._decoders: dict[str, ImageDecoder] = {}  # by topic
        self._warned_topics: set[str] = set()
        self.image_count = 0

    @property
    def recording_directory(self) -> Path | None:
        return self._writer.directory if self._writer else None

    def add_message(self, topic: str, message_type: str, data: bytes, time_ns: int) -> None:
        """Write nothing while `time_ns` is 0, which means that /clock has not started."""
        try:
            channel, data = self._convert_message(topic, message_type, data)
        except BadMessageError as error:
            if topic not in self._warned_topics:
                self._warned_topics.add(topic)
                logger.warning("Not recording the unusable messages on %s: %s", topic, error)
            return
        if channel.is_latched:
            if self._latched_messages.get(channel) == data:  # received by both subscriptions
                return
            self._latched_messages[channel] = data
        if time_ns and (self._writer or topic in self._image_topics):
            self._quota.reserve_bytes(len(data) + _MESSAGE_OVERHEAD_BYTES)
            if topic in self._image_topics:  # the recorded topic may have the suffix /compressed
                names = list(self._settings.image_topics)
                names[self._image_topics.index(topic)] = channel.topic
                self.update_settings(image_topics=tuple(names))
            self._inactive_topics.discard(topic)
            self._writer = self._writer or self._start_recording()
            self._writer.write_message(channel, data, time_ns)
            self.image_count += topic in self._image_topics

    def update_settings(self, **values: Any) -> None:
        """The last value of each setting applies to the whole recording."""
        self._settings = replace(self._settings, **values)

    def sync_to_disk(self) -> None:
        """Make all added messages survive SIGKILL or a power failure."""
        if self._writer:
            self._writer.sync_to_disk()
            self._write_settings(self._writer.directory)
            self._quota.measure_usage()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._write_settings(self._writer.directory)

    def _start_recording(self) -> SplitWriter:
        directory = self._quota.create_recording_directory()
        for name, content in self._bundled_files.items():
            write_file_durably(directory / name, content)
        self._write_settings(directory)
        logger.info("Recording to %s", directory)
        return SplitWriter(directory, self._latched_messages)

    def _write_settings(self, directory: Path) -> None:
        if (current := (self._settings, set(self._inactive_topics))) != self._written_settings:
            recorded_settings.write_recorded_settings(directory, *current)
            self._written_settings = current

    def _convert_message(
        self, topic: str, message_type: str, data: bytes
    ) -> tuple[McapChannel, bytes]:
        if topic == "/tf_static":  # merge all publishers: a player latches only a few messages
            message = _deserialize_message(data, topics.TF_TYPE)
            for transform in message.transforms:
                self._static_transforms[normalize_frame_id(transform.child_frame_id)] = transform
            message.transforms = list(self._static_transforms.values())
            data = bytes(serialize_message(message))
        elif message_type == topics.IMAGE_TYPE:
            image = _deserialize_message(data, message_type)
            if topic in self._image_topics or image.encoding.lower().startswith(_JPEG_ENCODINGS):
                data = bytes(serialize_message(self._compress_image(topic, image)))
                topic = f"{topic.removesuffix('/compressed')}/compressed"
                message_type = topics.COMPRESSED_IMAGE_TYPE
        is_latched = topic == "/tf_static" or message_type == topics.CAMERA_INFO_TYPE
        return McapChannel(topic, message_type, is_latched), data

    def _compress_image(self, topic: str, image: Any) -> Any:
        data = image.data
        if "jpeg" not in image.encoding.lower():  # some drivers put a JPEG in an Image
            rgb, _ = self._decoders.setdefault(topic, ImageDecoder()).decode_image(image)
            bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
            data = np.ravel(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1])
        fields = {"header": image.header, "format": "bgr8; jpeg compressed bgr8", "data": data}
        return create_rosbags_message(topics.COMPRESSED_IMAGE_TYPE, **fields)


def _deserialize_message(data: bytes, message_type: str) -> Any:
    try:
        return TYPESTORE.deserialize_cdr(data, message_type)
    except Exception:  # the exception types differ between versions of rosbags
        raise BadMessageError(f"cannot deserialize {message_type}") from None


class AsyncBagWriter:
    """Runs a Recorder in a thread, so that compression and a slow disk block no subscription."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._large_message_slots = BoundedSemaphore(MAX_QUEUED_LARGE_MESSAGES)
        self.dropped_count = 0
        self.error: Exception | None = None  # the exception that ended the recording
        self._thread = Thread(target=self._run_jobs, name="bag_writer", daemon=True)
        self._thread.start()

    def add_message(self, topic: str, message_type: str, data: bytes, time_ns: int) -> None:
        """Drop a large message if the queue is full, unless it is on /tf_static."""
        job = partial(self._recorder.add_message, topic, message_type, data, time_ns)
        if len(data) < LARGE_MESSAGE_BYTES or topic == "/tf_static":
            self._jobs.put(job)
        elif self._large_message_slots.acquire(blocking=False):
            self._jobs.put(job)
            self._jobs.put(self._large_message_slots.release)
        else:
            self.dropped_count += 1

    def update_settings(self, **values: Any) -> None:
        self._jobs.put(partial(self._recorder.update_settings, **values))

    def close(self) -> None:
        """Write the queued messages, and finalize the recording."""
        self._jobs.put(None)
        self._thread.join()

    def _run_jobs(self) -> None:
        try:
            with closing(self._recorder):
                while True:
                    deadline_s = time.monotonic() + SYNC_PERIOD_S
                    with suppress(Empty):
                        while (timeout_s := deadline_s - time.monotonic()) > 0:
                            if (job := self._jobs.get(timeout=timeout_s)) is None:
                                return
                            job()
                    self._recorder.sync_to_disk()
        except Exception as error:
            self.error = error
