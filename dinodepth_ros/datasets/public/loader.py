"""Opens public datasets in their published layouts."""

from collections.abc import Sequence
from pathlib import Path

from dinodepth_ros.datasets.labeled_directory import CAMERA_TABLE_FILE
from dinodepth_ros.datasets.public.common import Split
from dinodepth_ros.datasets.public.kitti import open_kitti_dataset
from dinodepth_ros.datasets.public.nyu import open_nyu_dataset
from dinodepth_ros.datasets.public.parquet import open_parquet_dataset
from dinodepth_ros.datasets.samples import LabeledImage


def open_public_dataset(path: Path, split: Split) -> Sequence[LabeledImage] | None:
    """Return a lazily loaded dataset, or None if `path` matches no known layout.

    Without an official split, both splits contain all images. A single KITTI drive, and drives
    without annotated depth, give None: they are read as bags.
    """
    if any((path / name).is_file() for name in ("metadata.yaml", CAMERA_TABLE_FILE)):
        return None  # a bag or a labeled directory, regardless of its other files
    for open_dataset in (open_nyu_dataset, open_kitti_dataset, open_parquet_dataset):
        if (dataset := open_dataset(path, split)) is not None:
            dataset[0]  # fail early on an invalid layout, not during training
            return dataset
    return None
