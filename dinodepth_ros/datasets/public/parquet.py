"""Parquet shards of images and depth, in the layout of the Hugging Face Hub.

The schema and units of blanchon/dinodepth-dataset are unconfirmed, so this reader logs its
assumptions and rejects unknown formats.
"""

import io
import logging
import math
import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.public.common import (
    Split,
    create_lazy_dataset,
    get_first_nonempty,
    glob_nested,
    import_optional_module,
    sanitize_depth,
    wrap_read_errors,
)
from dinodepth_ros.datasets.samples import LabeledImage, LazyImageDataset
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size

DATASET_ID = "blanchon/dinodepth-dataset"
DEFAULT_FOV_DEG = 60  # horizontal
COLUMN_ALIASES = ("image", "rgb"), ("depth", "depth_map"), ("intrinsics", "K")  # K is optional
TEST_NAMES = "test", "validation", "val"  # by priority
FORMAT_NAME = "a Parquet shard of images and depth"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RowGroup:
    file: Path
    index: int
    columns: tuple[str, ...]  # image, depth and, optionally, camera matrix
    row_count: int


@dataclass(frozen=True)
class _RowReader:
    groups: list[_RowGroup]
    starts: list[int]  # each group's first row

    def __call__(self, row: int) -> LabeledImage:
        group_index = bisect_right(self.starts, row) - 1
        group = self.groups[group_index]
        with wrap_read_errors(group.file, FORMAT_NAME):
            table, offset = _read_row_group(group), row - self.starts[group_index]
            image, depth, *matrix = (table[name][offset].as_py() for name in group.columns)
            rgb = cv2.cvtColor(_decode_cell(image, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
            depth_m = _decode_depth(depth)
            return LabeledImage(rgb, depth_m, _create_camera_model(get_image_size(rgb), *matrix))


def open_parquet_dataset(path: Path, split: Split) -> LazyImageDataset | None:
    if path.suffix == ".parquet" and path.is_file():
        shards = [path]
    elif all_shards := glob_nested(path, "*.parquet", max_depth=3):
        shards = _select_split(path, sorted(all_shards), split)
    elif path.name == DATASET_ID.partition("/")[2]:
        command = f"hf download {DATASET_ID} --repo-type dataset --local-dir DIRECTORY"
        raise DinoDepthError(
            f"{path} has no .parquet files, the only form of {DATASET_ID} that can be read"
            if path.exists()
            else f"{path} is not on this machine; get it with: {command}"
        )
    else:
        return None
    groups = [group for shard in shards for group in _list_row_groups(shard)]
    *starts, count = accumulate((group.row_count for group in groups), initial=0)
    return create_lazy_dataset(path, split, _RowReader(groups, starts), range(count))


def _select_split(directory: Path, shards: list[Path], split: Split) -> list[Path]:
    """By the Hub's convention, the split's name is a token of the shard's relative path."""
    tokens = {s: set(re.split("[^a-z]", str(s.relative_to(directory)).lower())) for s in shards}
    test_shards = get_first_nonempty([s for s in shards if n in tokens[s]] for n in TEST_NAMES)
    if not test_shards:  # the Hub labels a dataset without splits "train"
        return shards
    if split == "test":
        return test_shards
    return [shard for shard in shards if tokens[shard].isdisjoint(TEST_NAMES)]


def _list_row_groups(file: Path) -> list[_RowGroup]:
    with wrap_read_errors(file, FORMAT_NAME):
        metadata = import_optional_module("pyarrow.parquet").read_metadata(file)
        names = metadata.schema.to_arrow_schema().names
    image, depth, matrix = (
        [name for name in aliases if name in names][:1] for aliases in COLUMN_ALIASES
    )
    if not (image and depth):
        expected = " and ".join(" or ".join(aliases) for aliases in COLUMN_ALIASES[:2])
        raise DinoDepthError(f"{file} needs the columns {expected}, but has {', '.join(names)}")
    return [
        _RowGroup(file, index, (*image, *depth, *matrix), metadata.row_group(index).num_rows)
        for index in range(metadata.num_row_groups)
    ]


@lru_cache(maxsize=1)
def _read_row_group(group: _RowGroup) -> Any:
    """A row group is Parquet's smallest readable unit."""
    with import_optional_module("pyarrow.parquet").ParquetFile(group.file) as shard:
        return shard.read_row_group(group.index, list(group.columns), use_threads=False)


def _decode_cell(cell: Any, flags: int) -> Array:
    """A cell is an encoded file, the Hub's {bytes, path} wrapper of one, or nested lists."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(data, list) and flags == cv2.IMREAD_UNCHANGED:
        return np.array(data)
    if not (data and isinstance(data, bytes)):
        raise ValueError("a cell holds no file")
    if data.startswith(b"\x93NUMPY") and flags == cv2.IMREAD_UNCHANGED:
        return np.asarray(np.load(io.BytesIO(data)))
    if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
        raise ValueError(f"a cell holds a file of unknown format, which begins {data[:8]!r}")
    return pixels


def _decode_depth(cell: Any) -> Array:
    depth = np.squeeze(_decode_cell(cell, cv2.IMREAD_UNCHANGED))
    if depth.ndim != 2 or not (depth.dtype.kind == "f" or depth.dtype == np.uint16):
        raise ValueError(f"its depth is {depth.dtype} of {depth.shape}, not a float or 16-bit map")
    if depth.dtype == np.uint16:
        _warn_once("The shards do not give their 16-bit depth a unit; assuming millimeters")
        return sanitize_depth(depth / 1000)
    return sanitize_depth(depth)


def _create_camera_model(size_px: Size, matrix: Any = None) -> CameraModel:
    if matrix is not None:
        fx, _, cx, _, fy, cy, _, _, _ = np.array(matrix, float).ravel().tolist()
        if not min(fx, fy) > 10:
            raise ValueError(f"its focal length, {fx:g}, is not in pixels")
        return CameraModel(size_px, (fx, fy), (cx, cy))
    _warn_once(f"The shards have no intrinsics; assuming a field of view of {DEFAULT_FOV_DEG}°")
    focal_px = size_px[0] / 2 / math.tan(math.radians(DEFAULT_FOV_DEG) / 2)
    return CameraModel(size_px, (focal_px, focal_px), ((size_px[0] - 1) / 2, (size_px[1] - 1) / 2))


@lru_cache
def _warn_once(text: str) -> None:
    logger.warning(text)
