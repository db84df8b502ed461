"""Reads compressed, split, truncated and unindexed bags."""

import shutil
import sqlite3
import tracemalloc

import numpy as np
import pytest
import yaml
import zstandard
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore
from support.bridge_harness import MESSAGE_BUILDER

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns

TYPESTORE = get_typestore(Stores.ROS2_JAZZY)
parametrize_storage = pytest.mark.parametrize("storage", list(StoragePlugin))


def generate_noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (200, 500), np.uint8)


def serialize_image(stamp_ns):
    header = MESSAGE_BUILDER.build_header(stamp_ns, "")
    message = MESSAGE_BUILDER.build_image(header, generate_noise(stamp_ns), "mono8")
    return bytes(TYPESTORE.serialize_cdr(message, topics.IMAGE_TYPE))


def write_image_bag(directory, storage, stamps_ns=range(1, 41), mode=CompressionMode.NONE):
    """Return the only storage file of a new bag."""
    writer = Writer(directory, version=9, storage_plugin=storage)
    writer.set_compression(mode, CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection("image", topics.IMAGE_TYPE, typestore=TYPESTORE)
        for stamp_ns in stamps_ns:
            writer.write(connection, stamp_ns, serialize_image(stamp_ns))
    return next(directory.glob(f"{directory.name}*"))


def read_stamps_ns(path):
    with BagReader(path) as bag:
        assert bag.topic_types == {"/image": topics.IMAGE_TYPE}
        messages = [message for _, message in bag.read_messages(["/image"])]
    assert all((m.data == generate_noise(get_message_stamp_ns(m)).ravel()).all() for m in messages)
    return list(map(get_message_stamp_ns, messages))


@parametrize_storage
@pytest.mark.parametrize("mode", list(CompressionMode))
def test_reads_compressed_bag_with_or_without_metadata(tmp_path, storage, mode, caplog):
    if (storage, mode) == (StoragePlugin.SQLITE3, CompressionMode.STORAGE):
        mode = CompressionMode.NONE
    file = write_image_bag(directory := tmp_path / "a b", storage, range(1, 6), mode)
    assert read_stamps_ns(directory) == read_stamps_ns(file) == [1, 2, 3, 4, 5]
    (directory / "metadata.yaml").write_text("rosbag2_bagfile_information: {")
    assert read_stamps_ns(directory) == [1, 2, 3, 4, 5]
    (directory / "metadata.yaml").unlink()
    assert read_stamps_ns(directory) == [1, 2, 3, 4, 5]
    assert not caplog.text


@parametrize_storage
def test_split_files_are_read_in_order_and_once(tmp_path, storage, caplog):
    (directory := tmp_path / "bag").mkdir()
    for index in range(12):
        file = write_image_bag(tmp_path / str(index), storage, [index + 1])
        file.rename(directory / f"bag_{index}{file.suffix}")
    split_file = directory / f"bag_3{file.suffix}"
    split_file.with_name(f"{split_file.name}.zstd").write_bytes(
        zstandard.compress(split_file.read_bytes())
    )
    (directory / f"bag_12{file.suffix}").touch()
    assert read_stamps_ns(directory) == list(range(1, 13))
    assert "bag_12" in caplog.text

    shutil.copy(split_file, directory / f"other{file.suffix}")
    with pytest.raises(DinoDepthError, match="several recordings"):
        BagReader(directory)
    names = [f"bag/bag_{index}{file.suffix}" for index in (0, 20)]
    metadata = {"rosbag2_bagfile_information": {"relative_file_paths": names}}
    (directory / "metadata.yaml").write_text(yaml.dump(metadata))
    assert read_stamps_ns(directory) == list(range(1, 13))
    assert f"bag_20{file.suffix} is missing" in caplog.text


@parametrize_storage
@pytest.mark.parametrize("mode", [CompressionMode.NONE, CompressionMode.FILE])
def test_truncated_file_is_read_up_to_the_truncation(tmp_path, storage, mode, caplog):
    content = (file := write_image_bag(tmp_path / "bag", storage, mode=mode)).read_bytes()
    for fraction in np.random.default_rng(0).uniform(0.4, 0.95, 4):
        file.write_bytes(content[: int(fraction * len(content))])
        caplog.clear()
        stamps_ns = read_stamps_ns(tmp_path / "bag")
        assert stamps_ns == list(range(1, len(stamps_ns) + 1))
        assert len(stamps_ns) >= 40 * fraction - 13  # minus one chunk
        assert "truncated" in caplog.text


def test_reads_humble_sqlite_with_write_ahead_log(tmp_path):
    (tmp_path / "live").mkdir()
    database = sqlite3.connect(tmp_path / "live" / "bag_0.db3", isolation_level=None)
    database.executescript(
        "PRAGMA journal_mode = WAL;"
        "CREATE TABLE topics(id INTEGER PRIMARY KEY, name, type, serialization_format, qos);"
        "CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id, timestamp, data);"
        f"INSERT INTO topics VALUES (1, '/image', '{topics.IMAGE_TYPE}', 'cdr', '');"
        "INSERT INTO topics VALUES (2, '/custom', 'custom_msgs/msg/Custom', 'cdr', '');"
    )
    for stamp_ns in (2, 1, 3):
        data = serialize_image(stamp_ns)[: 50 if stamp_ns == 3 else None]
        database.execute("INSERT INTO messages VALUES (NULL, 1, ?, ?)", (stamp_ns, data))
    killed = shutil.copytree(tmp_path / "live", tmp_path / "killed #1?")
    database.close()
    assert read_stamps_ns(killed) == read_stamps_ns(tmp_path / "live") == [1, 2]


def test_reads_jazzy_range_with_variance_field(tmp_path):
    message_type = "sensor_msgs/msg/Range"
    with Writer(tmp_path / "bag", version=9) as writer:
        message = TYPESTORE.types[message_type](
            MESSAGE_BUILDER.build_header(1, ""), 0, 0.5, 0.1, 4.0, 2.0, 0.0
        )
        connection = writer.add_connection("/sonar", message_type, typestore=TYPESTORE)
        writer.write(connection, 1, TYPESTORE.serialize_cdr(message, message_type))
    with BagReader(tmp_path / "bag") as bag:
        assert [message.range for _, message in bag.read_messages(["/sonar"])] == [2]


@parametrize_storage
@pytest.mark.parametrize("is_truncated", [False, True])
def test_peak_memory_is_independent_of_bag_size(tmp_path, storage, is_truncated):
    file = write_image_bag(tmp_path / "bag", storage, range(1, 401))  # 40 MB
    with file.open("r+b") as stream:
        stream.truncate(39_000_000 if is_truncated else file.stat().st_size)
    read_stamps_ns(write_image_bag(tmp_path / "first", storage, [1]))
    tracemalloc.start()
    with BagReader(file) as bag:
        assert sum(1 for _ in bag.read_messages(["/image"])) > 370
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10e6


def test_writer_metadata_is_compatible_with_humble(write_bag, drive_messages):
    text = (write_bag(drive_messages[:4]) / "metadata.yaml").read_text()
    metadata = yaml.safe_load(text)["rosbag2_bagfile_information"]
    assert metadata["version"] <= 8
    qos_profiles = {
        item["topic_metadata"]["name"]: item["topic_metadata"]["offered_qos_profiles"]
        for item in metadata["topics_with_message_count"]
    }
    assert qos_profiles["/camera/image_raw"] in ("", "[]")
    assert (
        yaml.safe_load(qos_profiles["/tf_static"])[0]["durability"] == 1
    )  # transient local, by number
