"""Reads one MCAP, sqlite3 or ROS 1 file. No file stays open between reads.

The ROS 2 readers of `rosbags` reject truncated files, so only ROS 1 bags go through it.
"""

import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from mcap.reader import NonSeekingReader, SeekingReader
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

MessageRecord = tuple[str, str, int, Callable[[], Any]]  # topic, type, arrival_ns, deserializer
MessageCounts = Counter[tuple[str, str]]  # by topic and type
get_cached_typestore = cache(get_typestore)


class Storage(NamedTuple):
    message_counts: MessageCounts  # of a corrupt file, up to the first error
    read_records: Callable[[Collection[str]], Iterator[MessageRecord]]  # takes the topics


def open_storage(path: Path, temporary_directory: Path) -> Storage:
    """Open `path`. If rosbag2 compressed the whole file, decompress it up to the first error."""
    if path.suffix in (".zstd", ".zst"):
        compressed_path, path = path, temporary_directory / path.stem
        with (
            zstandard.open(compressed_path, "rb") as source,
            path.open("wb") as target,
            suppress(zstandard.ZstdError),
        ):
            shutil.copyfileobj(source, target)
    with path.open("rb") as file:
        magic = file.read(5)
    openers = {b"\x89MCAP": _open_mcap, b"SQLit": _open_sqlite, b"#ROSB": _open_ros1}
    if magic not in openers:
        raise ValueError("it is not MCAP, sqlite3 or a ROS 1 bag" if magic else "it is empty")
    return openers[magic](path)


def _deserialize_cdr(data: bytes, message_type: str) -> Any:
    """Use the standard type definitions, since Humble's bags contain none."""
    if data.startswith(zstandard.FRAME_HEADER):  # rosbag2's per-message compression
        data = zstandard.decompress(data)
    try:
        return get_cached_typestore(Stores.ROS2_HUMBLE).deserialize_cdr(data, message_type)
    except Exception:  # Range has one more field in Jazzy
        return get_cached_typestore(Stores.ROS2_JAZZY).deserialize_cdr(data, message_type)


def _open_mcap(path: Path) -> Storage:
    def read_records(is_indexed: bool, topics: Collection[str] | None) -> Iterator[MessageRecord]:
        with path.open("rb") as file:
            reader = (SeekingReader if is_indexed else NonSeekingReader)(file, validate_crcs=True)
            # Without an index, sorting would load the whole file into memory.
            for schema, channel, message in reader.iter_messages(topics, log_time_order=is_indexed):
                message_type = schema.name if schema else ""
                deserialize = partial(_deserialize_cdr, message.data, message_type)
                yield channel.topic, message_type, message.log_time, deserialize

    counts: MessageCounts = Counter()
    with path.open("rb") as file, suppress(Exception):  # a truncated file has no index
        summary = SeekingReader(file).get_summary()
        if summary and summary.statistics and summary.chunk_indexes:
            for channel_id, count in summary.statistics.channel_message_counts.items():
                channel = summary.channels[channel_id]
                if schema := summary.schemas.get(channel.schema_id):
                    counts[channel.topic, schema.name] += count
            return Storage(counts, partial(read_records, True))
    with suppress(Exception):
        counts.update(record[:2] for record in read_records(False, None))
    return Storage(counts, partial(read_records, False))


def _open_sqlite(path: Path) -> Storage:
    def read_records(topics: Collection[str]) -> Iterator[MessageRecord]:
        ids = [topic_id for topic_id, (topic, _) in topics_by_id.items() if topic in topics]
        query = "SELECT topic_id, timestamp, data FROM messages WHERE topic_id IN ({}) ORDER BY {}"
        with _connect_read_only(path) as database:
            rows = database.execute(query.format(",".join("?" * len(ids)), sort_column), ids)
            for topic_id, time_ns, data in rows:
                topic, message_type = topics_by_id[topic_id]
                yield topic, message_type, time_ns, partial(_deserialize_cdr, data, message_type)

    counts: MessageCounts = Counter()
    sort_column = "id"
    with _connect_read_only(path) as database:
        rows = database.execute("SELECT id, name, type FROM topics")
        topics_by_id = {row[0]: row[1:] for row in rows}
        with suppress(sqlite3.DatabaseError):  # the table or its timestamp index is truncated
            rows = database.execute("SELECT topic_id FROM messages ORDER BY id")
            counts.update(topics_by_id[topic_id] for (topic_id,) in rows)
            database.execute("SELECT sum(timestamp > 0) FROM messages").fetchall()
            sort_column = "timestamp"
    return Storage(counts, read_records)


@contextmanager
def _connect_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    # A killed recorder leaves its last messages in the write-ahead log, which `immutable` ignores.
    is_immutable = not Path(f"{path}-wal").exists()
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable={is_immutable:d}"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        database.execute("PRAGMA writable_schema = ON")  # lets a truncated file open
        yield database


def _open_ros1(path: Path) -> Storage:
    def read_records(topics: Collection[str]) -> Iterator[MessageRecord]:
        with AnyReader([path]) as reader:
            selected = [item for item in reader.connections if item.topic in topics]
            for connection, time_ns, data in reader.messages(selected):
                deserialize = partial(reader.deserialize, data, connection.msgtype)
                yield connection.topic, connection.msgtype, time_ns, deserialize

    if path.suffix != ".bag":
        raise ValueError("a ROS 1 bag's name must end in .bag; repair it with rosbag reindex")
    counts: MessageCounts = Counter()
    with AnyReader([path]) as reader:
        for connection in reader.connections:
            counts[connection.topic, connection.msgtype] += connection.msgcount
    return Storage(counts, read_records)
