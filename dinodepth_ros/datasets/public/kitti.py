"""KITTI's depth benchmark: annotated depth over the raw drives, and the cropped selection."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets import kitti_files as kitti
from dinodepth_ros.datasets.image_files import read_rgb_image
from dinodepth_ros.datasets.public.common import (
    Split,
    create_lazy_dataset,
    glob_nested,
    glob_non_hidden,
    wrap_read_errors,
)
from dinodepth_ros.datasets.samples import LabeledImage, LazyImageDataset
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size

SampleKey = tuple[str, str, CameraModel]  # image and depth files; str is smaller than Path
SELECTION_DIRECTORY = "val_selection_cropped"
# Monodepth2 writes "DAY/DRIVE 69 l", and BTS "DAY/DRIVE/image_02/data/0000000069.png ...".
SPLIT_LINE_PATTERN = re.compile(
    r"(?P<drive>\d{4}_\d\d_\d\d_drive_\d{4}_sync)"
    r"(?:/image_0(?P<camera>[23])/data/|[ \t]+)(?P<frame>\d+)(?:[ \t]+(?P<side>[lr]))?"
)

logger = logging.getLogger(__name__)


def open_kitti_dataset(path: Path, split: Split) -> LazyImageDataset | None:
    if path.suffix == ".txt" and path.is_file():
        return _open_split_file(path, split)
    if not path.is_dir() or kitti.is_drive(path):
        return None
    selection = glob_nested(path, f"{SELECTION_DIRECTORY}/groundtruth_depth/*.png", max_depth=2)
    selection = selection or glob_non_hidden(path, "groundtruth_depth/*_groundtruth_depth_*.png")
    if selection and split == "test":
        return LazyImageDataset(_read_selection_sample, selection)
    if not (drives := _find_annotated_drives(path)):
        return LazyImageDataset(_read_selection_sample, selection) if selection else None
    excluded_split = "val" if split == "train" else "train"
    samples = [
        sample
        for drive, depth_directory in drives
        if depth_directory.absolute().parents[2].name != excluded_split
        for camera in (kitti.LEFT_CAMERA, kitti.RIGHT_CAMERA)
        for _, sample in _list_samples(drive, depth_directory, camera)
    ]
    return create_lazy_dataset(path, split, _read_sample, samples)


def _find_annotated_drives(directory: Path) -> list[tuple[Path, Path]]:
    """Pair raw drives with depth directories. Either may be inside `directory` or beside it."""
    candidates = ((d, kitti.find_ground_truth_directory(d)) for d in kitti.find_drives(directory))
    if drives := [
        (drive, depth_directory) for drive, depth_directory in candidates if depth_directory
    ]:
        return drives
    paths = glob_nested(directory, f"{kitti.DRIVE_PATTERN}/{kitti.GROUND_TRUTH_PATH}", max_depth=2)
    drives = [(drive, p) for p in paths if (drive := _find_raw_drive(directory, p.parents[1].name))]
    if paths and not drives:
        raise DinoDepthError(
            f"{directory} has KITTI's annotated depth but no images: unpack the raw drives, such "
            f"as {paths[0].parents[1].name}.zip, beside it"
        )
    return drives


def _find_raw_drive(start_directory: Path, name: str) -> Path | None:
    day = name.partition("_drive")[0]
    candidates = kitti.find_in_ancestors(start_directory, f"{day}/{name}")
    return next(filter(kitti.is_drive, candidates), None)


def _list_samples(
    drive: Path, depth_directory: Path, camera: str
) -> Iterator[tuple[int, SampleKey]]:
    image_files = kitti.list_image_files(drive, camera)
    depth_files = kitti.list_frame_files(depth_directory / camera)
    if frames := sorted(image_files.keys() & depth_files.keys()):
        camera_model = kitti.read_camera(drive, camera).camera_model
        yield from ((i, (str(image_files[i]), str(depth_files[i]), camera_model)) for i in frames)


def _open_split_file(file: Path, split: Split) -> LazyImageDataset | None:
    """`file` lists the frames of one split, such as that of Eigen et al. (2014)."""
    lines = file.read_text("utf-8-sig", "replace").splitlines()
    if not (matches := list(filter(None, map(SPLIT_LINE_PATTERN.search, lines)))):
        return None
    cache: dict[tuple[str, str], dict[int, SampleKey]] = {}  # by drive and camera
    samples = []
    for match in matches:
        is_right = match["side"] == "r" or match["camera"] == "3"
        camera = kitti.RIGHT_CAMERA if is_right else kitti.LEFT_CAMERA
        if (key := (match["drive"], camera)) not in cache:
            drive = _find_raw_drive(file.parent, match["drive"])
            cache[key] = {}
            if drive and (depth_directory := kitti.find_ground_truth_directory(drive)):
                cache[key] = dict(_list_samples(drive, depth_directory, camera))
        if sample := cache[key].get(int(match["frame"])):
            samples.append(sample)
    if not samples:
        raise DinoDepthError(
            f"no frame in {file} has an image and annotated depth: put it in the KITTI directory"
        )
    if missing_count := len(matches) - len(samples):
        logger.warning(
            "%d of the %d frames in %s lack an image or depth", missing_count, len(matches), file
        )
    return create_lazy_dataset(file, split, _read_sample, samples)


def _read_sample(sample: SampleKey) -> LabeledImage:
    image_file, depth_file, camera_model = sample
    rgb = read_rgb_image(Path(image_file))
    return _load_labeled_image(Path(depth_file), rgb, camera_model.resize_to(get_image_size(rgb)))


def _read_selection_sample(depth_file: Path) -> LabeledImage:
    name = depth_file.stem.replace("groundtruth_depth", "image")
    rgb = read_rgb_image(depth_file.parents[1] / "image" / f"{name}.png")
    file = depth_file.parents[1] / "intrinsics" / f"{name}.txt"
    with wrap_read_errors(file, "a camera matrix"):
        fx, _, cx, _, fy, cy, _, _, _ = map(float, file.read_text("utf-8-sig").split())
    camera_model = CameraModel(get_image_size(rgb), (fx, fy), (cx, cy))
    return _load_labeled_image(depth_file, rgb, camera_model)


def _load_labeled_image(depth_file: Path, rgb: Array, camera_model: CameraModel) -> LabeledImage:
    depth_m = kitti.read_depth_m(depth_file)
    scale_x, scale_y = np.divide(get_image_size(rgb), get_image_size(depth_m))
    if abs(scale_x / scale_y - 1) > 0.01:
        raise DinoDepthError(f"{depth_file} and its image differ in aspect ratio: was one cropped?")
    return LabeledImage(rgb, depth_m, camera_model)
