"""Reads ROS 2, ROS 1 and KITTI recordings, skipping corrupt data. Topic names are absolute."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.bags.discovery import list_split_files
from dinodepth_ros.datasets.bags.kitti_drive import open_kitti_drive
from dinodepth_ros.datasets.bags.storage import Storage, open_storage

logger = logging.getLogger(__name__)


def to_absolute_topic(topic: str) -> str:
    return "/" + topic.lstrip("/")


class BagReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.topic_types: dict[str, str] = {}
        self.topic_aliases: dict[str, str] = {}  # recorded topic -> name to read it under
        self._message_counts: Counter[str] = Counter()
        self._storages: dict[Path, Storage] = {}
        self._warn_once = cache(logger.warning)
        files, missing_files = list_split_files(path)
        self._temporary_directory = TemporaryDirectory()
        errors = [f"{file} is missing" for file in missing_files]
        for file in files:
            try:
                self._add_file(file)
            except Exception as error:  # each storage library has its own exception types
                errors.append(f"{file} is not a readable bag: {error}")
        if not self._storages:
            self.__exit__()
            raise DinoDepthError(errors[-1])
        for text in errors:
            logger.warning("%s; skipping it", text)

    def __enter__(self) -> "BagReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary_directory.cleanup()

    def get_message_count(self, topic: str) -> int:
        return self._message_counts[topic]

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Yield (topic, message) in recording order."""
        return (item[:2] for item in self.read_timestamped_messages(topics))

    def read_timestamped_messages(self, topics: Collection[str]) -> Iterator[tuple[str, Any, int]]:
        """Yield (topic, message, arrival_ns) in recording order."""
        for file, storage in self._storages.items():
            names = {name: to_absolute_topic(name) for name, _ in storage.message_counts}
            names = {name: self.topic_aliases.get(topic, topic) for name, topic in names.items()}
            if not (selected := [name for name, topic in names.items() if topic in topics]):
                continue
            try:
                for name, _, time_ns, deserialize in storage.read_records(selected):
                    try:
                        yield names[name], deserialize(), time_ns
                    except Exception:
                        self._warn_once(f"Skipping the corrupt messages on {names[name]}")
            except Exception:
                self._warn_once(f"{file} is truncated or corrupt; reading up to the first error")

    def _add_file(self, file: Path) -> None:
        directory = Path(self._temporary_directory.name)
        storage = open_kitti_drive(file) if file.is_dir() else open_storage(file, directory)
        if not (counts := +storage.message_counts):  # unary plus drops the zero counts
            raise ValueError("it has no messages")
        self._storages[file] = storage._replace(message_counts=counts)
        for (name, message_type), count in counts.items():
            self.topic_types[to_absolute_topic(name)] = message_type
            self._message_counts[to_absolute_topic(name)] += count
