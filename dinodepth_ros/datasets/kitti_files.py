"""The directory layout and the calibration files of KITTI's raw and depth archives."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from glob import escape, glob
from itertools import chain
from pathlib import Path

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.image_files import read_uint16_image
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import make_pose

LEFT_CAMERA, RIGHT_CAMERA = "image_02", "image_03"  # the color cameras
DRIVE_PATTERN = "????_??_??_drive_????_sync"
GROUND_TRUTH_PATH = "proj_depth/groundtruth"
_DEPTH_UNITS_PER_M = 256
_MAX_ANCESTOR_COUNT = 4  # enough if each archive was extracted into its own directory


@dataclass(frozen=True)
class KittiCamera:
    camera_model: CameraModel
    camera_from_reference: Pose  # the reference is camera 0 before rectification


def is_drive(path: Path) -> bool:
    return (path / LEFT_CAMERA / "data").is_dir()


def find_drives(root: Path) -> list[Path]:
    """Return the raw drives at most three levels below `root`, unique and sorted by name."""
    paths = (path for depth in (3, 2, 1, 0) for path in root.glob("*/" * depth + DRIVE_PATTERN))
    drives = {path.name: path for path in paths if is_drive(path)}
    return [drives[name] for name in sorted(drives)]


def find_in_ancestors(directory: Path, pattern: str) -> Iterator[Path]:
    """Yield the matches of `pattern` in `directory`, its ancestors and their subdirectories."""
    for start in (Path(os.path.abspath(directory)), directory.resolve()):  # noqa: PTH100 (symlinks)
        for root in (start, *start.parents)[: _MAX_ANCESTOR_COUNT + 1]:
            for prefix in ("", "*/"):  # unlike pathlib's, this glob skips unreadable directories
                yield from (root / match for match in sorted(glob(prefix + pattern, root_dir=root)))


def list_frame_files(directory: Path, suffix: str = ".png") -> dict[int, Path]:
    files = sorted(directory.glob(f"[0-9]*{suffix}"))
    return {int(file.stem): file for file in files if file.stem.isdecimal()}


def list_image_files(drive: Path, camera: str) -> dict[int, Path]:
    """Return the PNG files, or their JPEG conversions, by frame index."""
    directory = drive / camera / "data"
    return list_frame_files(directory, ".jpg") | list_frame_files(directory)


def find_ground_truth_directory(drive: Path) -> Path | None:
    """Return the directory of the drive's annotated depth, with one subdirectory per camera."""
    if (drive / GROUND_TRUTH_PATH).is_dir():
        return drive / GROUND_TRUTH_PATH
    pattern = f"{escape(drive.resolve().name)}/{GROUND_TRUTH_PATH}"
    matches = (find_in_ancestors(drive, f"{split}/{pattern}") for split in ("train", "val"))
    return next(chain.from_iterable(matches), None)


def read_depth_m(file: Path) -> Array:
    """Return depth that is 0 where unknown."""
    return np.asarray(read_uint16_image(file) / np.float32(_DEPTH_UNITS_PER_M), np.float32)


def read_camera(drive: Path, camera: str) -> KittiCamera:
    file, camera_id = _find_calibration_file(drive, "cam_to_cam"), camera[-2:]
    projection = _read_values(file, f"P_rect_{camera_id}", 12).reshape(3, 4)
    width, height = map(round, _read_values(file, f"S_rect_{camera_id}", 2).tolist())
    (fx, _, cx), (_, fy, cy), _ = projection[:, :3].tolist()
    if not min(fx, fy, width, height) > 0:
        raise DinoDepthError(f"{file} gives camera {camera_id} no focal length or size")
    # P = K [I | t] acts on points in the frame of the rectified camera 0.
    translation_m = np.linalg.solve(projection[:, :3], projection[:, 3])
    pose = make_pose(_read_values(file, "R_rect_00", 9).reshape(3, 3), translation_m)
    return KittiCamera(CameraModel((width, height), (fx, fy), (cx, cy)), pose)


def read_reference_from_imu(drive: Path) -> Pose:
    reference_from_lidar, lidar_from_imu = (
        make_pose(_read_values(file, "R", 9).reshape(3, 3), _read_values(file, "T", 3))
        for file in (_find_calibration_file(drive, name) for name in ("velo_to_cam", "imu_to_velo"))
    )
    return np.asarray(reference_from_lidar @ lidar_from_imu)


def _find_calibration_file(drive: Path, sensor_pair: str) -> Path:
    name, date = f"calib_{sensor_pair}.txt", drive.resolve().name[: len("2011_09_26")]
    candidates = (directory / name for directory in (drive, drive.absolute().parent, drive / ".."))
    for file in chain(candidates, find_in_ancestors(drive, f"{escape(date)}/{name}")):
        if file.is_file():
            return file
    raise DinoDepthError(f"{name} is missing: extract {date}_calib.zip where {drive} was extracted")


def _read_values(file: Path, key: str, count: int) -> Array:
    lines = file.read_text("utf-8-sig", "replace").splitlines()
    rows = {name.strip(): text for name, _, text in (line.partition(":") for line in lines)}
    with suppress(KeyError, ValueError):
        values = np.array(rows[key].split(), float).reshape(count)
        if np.isfinite(values).all():
            return values
    raise DinoDepthError(f"{file} lacks {key} with {count} numbers")
