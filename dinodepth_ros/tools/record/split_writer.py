"""Writes a rosbag2 directory of self-contained MCAP files that survive a power failure.

The writer of `rosbags` can neither split a bag nor flush one before closing it.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from mcap.writer import Writer
from rosbags.rosbag2.metadata import dump_qos_v8
from rosbags.typesys import Stores

from dinodepth_ros.core.files import sync_directory, write_file_durably
from dinodepth_ros.datasets.bags.storage import get_cached_typestore
from dinodepth_ros.datasets.bags.writer import LATCHED_QOS

MAX_SPLIT_BYTES, MAX_SPLIT_DURATION_NS = 256 * 10**6, 300 * 10**9
_METADATA_VERSION = 5  # Humble's, which later releases read; QoS is encoded as in version 8


class McapChannel(NamedTuple):
    topic: str
    message_type: str
    is_latched: bool = False  # transient local; each file starts with its last message

    def build_qos_metadata(self) -> dict[str, str]:
        return {"offered_qos_profiles": dump_qos_v8([LATCHED_QOS] if self.is_latched else [])}


class _SplitFile:
    def __init__(self, path: Path, time_ns: int) -> None:
        self.name, self.start_ns, self.end_ns = path.name, time_ns, time_ns
        self.message_counts: Counter[McapChannel] = Counter()
        self._channel_ids: dict[McapChannel, int] = {}
        self._file = path.open("xb")
        self._writer = Writer(self._file)
        self._writer.start(profile="ros2")
        # Without this, Jazzy parses the QoS of a standalone file as its own metadata version.
        metadata = yaml.safe_dump(_build_metadata([]))
        self._writer.add_metadata("rosbag2", {"serialized_metadata": metadata})
        sync_directory(path.parent)

    def can_append(self, time_ns: int) -> bool:
        """Readers sort each file by time, so a backward clock jump needs a new file too."""
        is_in_range = self.end_ns <= time_ns < self.start_ns + MAX_SPLIT_DURATION_NS
        return is_in_range and self._file.tell() < MAX_SPLIT_BYTES

    def write_message(self, channel: McapChannel, data: bytes, time_ns: int) -> None:
        if channel not in self._channel_ids:
            schema_id = self._writer.register_schema(*_build_schema(channel.message_type))
            self._channel_ids[channel] = self._writer.register_channel(
                channel.topic, "cdr", schema_id, channel.build_qos_metadata()
            )
        self._writer.add_message(self._channel_ids[channel], time_ns, data, time_ns)
        self.message_counts[channel] += 1
        self.end_ns = time_ns

    def sync_to_disk(self) -> None:
        self._writer.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self._writer.finish()
            self._file.flush()
            os.fsync(self._file.fileno())
        del self._writer  # frees the index


class SplitWriter:
    def __init__(self, directory: Path, latched_messages: Mapping[McapChannel, bytes]) -> None:
        """`directory` must exist. The caller keeps `latched_messages` up to date."""
        self.directory, self._latched_messages = directory, latched_messages
        self._splits: list[_SplitFile] = []
        self._open_split: _SplitFile | None = None
        self._is_metadata_stale = False  # it lacks a file or a channel

    def write_message(self, channel: McapChannel, data: bytes, time_ns: int) -> None:
        if not (self._open_split and self._open_split.can_append(time_ns)):
            self.close()
            path = self.directory / f"{self.directory.name}_{len(self._splits)}.mcap"
            self._open_split = _SplitFile(path, time_ns)
            self._splits.append(self._open_split)
            for latched_channel, latched_data in self._latched_messages.items():
                if latched_channel != channel:
                    self._open_split.write_message(latched_channel, latched_data, time_ns)
        self._is_metadata_stale |= channel not in self._open_split.message_counts
        self._open_split.write_message(channel, data, time_ns)

    def sync_to_disk(self) -> None:
        if self._open_split:
            self._open_split.sync_to_disk()
            if self._is_metadata_stale:
                self._write_metadata()

    def close(self) -> None:
        split, self._open_split = self._open_split, None
        if split:
            split.close()
            self._write_metadata()

    def _write_metadata(self) -> None:
        document = {"rosbag2_bagfile_information": _build_metadata(self._splits)}
        write_file_durably(self.directory / "metadata.yaml", yaml.safe_dump(document).encode())
        self._is_metadata_stale = False


def _build_schema(message_type: str) -> tuple[str, str, bytes]:
    """Return the name, encoding and definition. Viewers need the last two; players do not."""
    is_humble = os.environ.get("ROS_DISTRO") == "humble"
    store = get_cached_typestore(Stores.ROS2_HUMBLE if is_humble else Stores.ROS2_JAZZY)
    if message_type not in store.types:
        return message_type, "", b""
    return message_type, "ros2msg", store.generate_msgdef(message_type, ros_version=2)[0].encode()


def _build_metadata(splits: Sequence[_SplitFile]) -> dict[str, Any]:
    counts: Counter[McapChannel] = sum((split.message_counts for split in splits), Counter())
    return {
        "version": _METADATA_VERSION,
        "storage_identifier": "mcap",
        "compression_format": "",  # MCAP compresses its own chunks
        "compression_mode": "",
        **_compute_statistics(splits),
        "relative_file_paths": [split.name for split in splits],
        "files": [{"path": split.name, **_compute_statistics([split])} for split in splits],
        "topics_with_message_count": [
            {
                "message_count": count,
                "topic_metadata": {
                    "name": channel.topic,
                    "type": channel.message_type,
                    "serialization_format": "cdr",
                    **channel.build_qos_metadata(),
                },
            }
            for channel, count in counts.items()
        ],
    }


def _compute_statistics(splits: Sequence[_SplitFile]) -> dict[str, Any]:
    start_ns = min((split.start_ns for split in splits), default=0)
    end_ns = max((split.end_ns for split in splits), default=0)
    return {
        "starting_time": {"nanoseconds_since_epoch": start_ns},
        "duration": {"nanoseconds": end_ns - start_ns},
        "message_count": sum(split.message_counts.total() for split in splits),
    }
