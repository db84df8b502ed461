"""Converts a KITTI raw drive (Geiger et al., 2013) to ROS messages."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.types import Transform
from dinodepth_ros.datasets import kitti_files as kitti
from dinodepth_ros.datasets.bags.storage import MessageRecord, Storage
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import from_xyz_rpy, invert_pose
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.ros.topics import CAMERA_INFO_TYPE, COMPRESSED_IMAGE_TYPE, ODOMETRY_TYPE, TF_TYPE

CAMERA_NAMES = {kitti.LEFT_CAMERA: "camera", kitti.RIGHT_CAMERA: "camera_right"}
BASE_FRAME = "base_link"  # the GPS/INS unit
EARTH_RADIUS_M = 6378137.0
_TWIST_INDICES = [8, 9, 10, 20, 21, 22]  # vf, vl, vu, wf, wl and wu in an OXTS packet
_BUILDER = MessageBuilder(create_rosbags_message)
_create_compressed_image = partial(create_rosbags_message, COMPRESSED_IMAGE_TYPE)


def open_kitti_drive(drive: Path) -> Storage:
    if drive.resolve().name.endswith("_extract"):
        raise DinoDepthError("it is not rectified; download the synced+rectified drive")
    # The cameras are triggered together, so both use the left camera's stamps.
    stamps_ns = _read_stamps_ns(drive / kitti.LEFT_CAMERA)
    reference_from_base = kitti.read_reference_from_imu(drive)
    ground_truth_directory = kitti.find_ground_truth_directory(drive)
    records: list[MessageRecord] = []
    extrinsics = []
    for directory, name in CAMERA_NAMES.items():
        if not (images := kitti.list_image_files(drive, directory)):
            continue
        camera, frame_id = kitti.read_camera(drive, directory), f"{name}_optical_frame"
        base_from_camera = invert_pose(camera.camera_from_reference @ reference_from_base)
        extrinsics.append(Transform(None, BASE_FRAME, frame_id, base_from_camera))
        generate_records = partial(_generate_records, stamps_ns, frame_id)
        build_info = partial(_build_camera_info, camera.camera_model)
        records += generate_records(f"/{name}/camera_info", CAMERA_INFO_TYPE, images, build_info)
        if ground_truth_directory and directory == kitti.LEFT_CAMERA:
            files = kitti.list_frame_files(ground_truth_directory / directory)
            files = {index: file for index, file in files.items() if index in images}
            topic = f"/truth/{name}/depth/compressedDepth"
            records += generate_records(topic, COMPRESSED_IMAGE_TYPE, files, _read_depth)
        topic = f"/{name}/image_raw/compressed"
        records += generate_records(topic, COMPRESSED_IMAGE_TYPE, images, _read_image)
    if not records:
        raise DinoDepthError(f"{drive / kitti.LEFT_CAMERA} has no image with a timestamp")
    if files := kitti.list_frame_files(drive / "oxts" / "data", ".txt"):
        read = partial(_read_odometry, _read_first_packet(files))
        stamps_ns = _read_stamps_ns(drive / "oxts")
        records += _generate_records(stamps_ns, "odom", "/odom", ODOMETRY_TYPE, files, read)
    records.sort(key=lambda record: record[2])
    start_ns = records[0][2]
    build_transforms = partial(_BUILDER.build_transforms, start_ns, extrinsics)
    records.insert(0, ("/tf_static", TF_TYPE, start_ns, build_transforms))
    return Storage(
        Counter(record[:2] for record in records),
        lambda topics: (record for record in records if record[0] in topics),
    )


def _generate_records(
    stamps_ns: Mapping[int, int],
    frame_id: str,
    topic: str,
    message_type: str,
    files: Mapping[int, Path],
    read_message: Callable[[Any, Path], Any],
) -> Iterator[MessageRecord]:
    """Yield a record for each frame index that has a stamp and a file, to be read on demand."""

    def read_frame(index: int) -> Any:
        return read_message(_BUILDER.build_header(stamps_ns[index], frame_id), files[index])

    for index in sorted(files.keys() & stamps_ns.keys()):
        yield topic, message_type, stamps_ns[index], partial(read_frame, index)


def _read_stamps_ns(sensor_directory: Path) -> dict[int, int]:
    """Return stamps by frame index, reading local time as UTC. A lost frame has an empty line."""
    file = sensor_directory / "timestamps.txt"
    try:
        lines = enumerate(map(str.strip, file.read_text("utf-8-sig").splitlines()))
        return {i: int(np.datetime64(line, "ns").astype(np.int64)) for i, line in lines if line}
    except (OSError, ValueError):
        raise DinoDepthError(f"{file} must have a date and time on each line") from None


def _build_camera_info(camera_model: CameraModel, header: Any, _: Path) -> Any:
    return _BUILDER.build_camera_info(header, camera_model)


def _read_image(header: Any, file: Path) -> Any:
    encoding = f"bgr8; {'png' if file.suffix == '.png' else 'jpeg'} compressed bgr8"
    data = np.fromfile(file, np.uint8)
    return _create_compressed_image(header=header, format=encoding, data=data)


def _read_depth(header: Any, file: Path) -> Any:
    depth_mm = np.rint(kitti.read_depth_m(file) * 1000)
    png = cv2.imencode(".png", np.where(depth_mm < 2**16, depth_mm, 0).astype(np.uint16))[1]
    data = np.concatenate([np.zeros(12, np.uint8), np.ravel(png)])  # image_transport's header
    return _create_compressed_image(header=header, format="16UC1; compressedDepth png", data=data)


def _read_packet(file: Path) -> Array:
    """Return latitude and longitude in degrees, altitude, roll, pitch, yaw, and 24 more values."""
    return np.array(file.read_text("utf-8-sig").split(), float).reshape(30)


def _read_first_packet(files: Mapping[int, Path]) -> Array:
    for file in files.values():
        with suppress(ValueError):
            return _read_packet(file)
    raise DinoDepthError(f"no file in {file.parent} has the 30 numbers of an OXTS packet")


def _read_odometry(origin: Array, header: Any, file: Path) -> Any:
    """Return an east-north-up pose, by a Mercator projection scaled at the `origin` packet."""
    packet = _read_packet(file)
    latitudes, longitudes = np.radians([origin[:2], packet[:2]]).T
    radius_m = EARTH_RADIUS_M * math.cos(latitudes[0])
    east_m, north_m = radius_m * np.diff([longitudes, np.arcsinh(np.tan(latitudes))])[:, 0]
    pose = from_xyz_rpy([east_m, north_m, packet[2] - origin[2], *packet[3:6]])
    zeros = np.zeros((6, 6))  # unknown covariance
    return _BUILDER.build_odometry(header, BASE_FRAME, pose, packet[_TWIST_INDICES], (zeros, zeros))
