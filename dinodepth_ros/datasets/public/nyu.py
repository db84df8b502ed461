"""NYU Depth v2: the labeled .mat file, FastDepth's HDF5 files, and BTS's image pairs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.image_files import read_rgb_image, read_uint16_image
from dinodepth_ros.datasets.public.common import (
    Split,
    create_lazy_dataset,
    get_first_nonempty,
    glob_non_hidden,
    import_optional_module,
    sanitize_depth,
    wrap_read_errors,
)
from dinodepth_ros.datasets.samples import LabeledImage, LazyImageDataset
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel

CAMERA_MODEL = CameraModel((640, 480), (518.8579, 519.4696), (325.5824, 253.7362))  # NYU toolbox
VALID_REGION = np.s_[44:471, 40:601]  # the depth camera's field of view in the color image
LABELED_FILE, SPLITS_FILE = "nyu_depth_v2_labeled.mat", "splits.mat"
SPLIT_DIRECTORIES = {"train": ("sync", "train"), "test": ("test", "val")}  # by priority

logger = logging.getLogger(__name__)


def open_nyu_dataset(path: Path, split: Split) -> LazyImageDataset | None:
    if path.suffix == ".mat" and path.is_file():
        return _open_mat_file(path, split)
    loaders = {"*.h5": _read_fastdepth_sample, "sync_depth_*.png": _read_bts_sample}
    for pattern, load_sample in loaders.items():
        if (files := _find_split_files(path, pattern, split)) is not None:
            return create_lazy_dataset(path, split, load_sample, files)
    return _open_mat_file(path / LABELED_FILE, split) if (path / LABELED_FILE).is_file() else None


def _find_split_files(directory: Path, pattern: str, split: Split) -> list[Path] | None:
    """Return None if no scene in `directory` has files that match `pattern`."""
    by_split = {
        key: get_first_nonempty(
            glob_non_hidden(directory, f"{prefix}{name}/*/{pattern}")
            for name in names
            for prefix in ("", "official_splits/", "nyudepthv2/")
        )
        for key, names in SPLIT_DIRECTORIES.items()
    }
    if any(by_split.values()):
        return by_split[split]
    if any(directory.resolve().name in names for names in SPLIT_DIRECTORIES.values()):
        return glob_non_hidden(directory, f"*/{pattern}") or None
    return None


@contextmanager
def _open_hdf5(file: Path) -> Iterator[Any]:
    with (
        wrap_read_errors(file, "NYU data"),
        import_optional_module("h5py").File(file, "r") as content,
    ):
        yield content


def _open_mat_file(file: Path, split: Split) -> LazyImageDataset:
    with _open_hdf5(file) as content:
        indices: Sequence[int] = range(len(content["images"]))
    if (splits_file := file.with_name(SPLITS_FILE)).is_file():
        with wrap_read_errors(splits_file, "NYU's split"):
            # MATLAB's indices are one-based.
            split_indices = (loadmat(splits_file)[f"{split}Ndxs"].ravel().astype(int) - 1).tolist()
            if not set(split_indices) <= set(indices):
                raise ValueError(f"it indexes images beyond the {len(indices)} of {file.name}")
        indices = split_indices
    else:
        logger.warning("With no %s beside %s, both splits contain all images", SPLITS_FILE, file)
    return create_lazy_dataset(file, split, partial(_read_mat_sample, file), indices)


def _read_mat_sample(file: Path, index: int) -> LabeledImage:
    with _open_hdf5(file) as content:
        # MATLAB is column-major: (3, W, H) and (W, H).
        return _create_labeled_image(file, content["images"][index].T, content["depths"][index].T)


def _read_fastdepth_sample(file: Path) -> LabeledImage:
    with _open_hdf5(file) as content:
        rgb, depth_m = content["rgb"][()].transpose(1, 2, 0), content["depth"][()]
        return _create_labeled_image(file, rgb, depth_m)


def _read_bts_sample(file: Path) -> LabeledImage:
    image_file = file.with_name(file.name.replace("sync_depth", "rgb")).with_suffix(".jpg")
    return _create_labeled_image(file, read_rgb_image(image_file), read_uint16_image(file) / 1000)


def _create_labeled_image(file: Path, rgb: Array, depth_m: Array) -> LabeledImage:
    if rgb.dtype != np.uint8 or (rgb.shape, depth_m.shape) != ((480, 640, 3), (480, 640)):
        raise DinoDepthError(
            f"{file} is not from NYU's 8-bit 640x480 camera: it has a {rgb.dtype} image of "
            f"{rgb.shape} and depth of {depth_m.shape}"
        )
    labels_m = np.zeros(depth_m.shape, np.float32)
    labels_m[VALID_REGION] = sanitize_depth(depth_m[VALID_REGION])
    return LabeledImage(np.ascontiguousarray(rgb), labels_m, CAMERA_MODEL)
