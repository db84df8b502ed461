"""Utilities shared by the dataset readers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from glob import glob
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError, format_error
from dinodepth_ros.datasets.samples import LabeledImage, LazyImageDataset
from dinodepth_ros.geometry.arrays import Array

Split = Literal["train", "test"]


def create_lazy_dataset(
    path: Path, split: Split, load_sample: Callable[[Any], LabeledImage], keys: Sequence[Any]
) -> LazyImageDataset:
    if not keys:
        raise DinoDepthError(f"{path} has no labeled images of the {split} split")
    return LazyImageDataset(load_sample, keys)


def import_optional_module(name: str) -> Any:
    """Import a package that only some datasets need."""
    try:
        return import_module(name)
    except ImportError as error:
        raise DinoDepthError(format_error(error, name)) from None


@contextmanager
def wrap_read_errors(file: Path, expected_format: str) -> Iterator[None]:
    try:
        yield
    except DinoDepthError:
        raise
    except Exception as error:  # each library has its own exception types
        raise DinoDepthError(f"cannot read {file} as {expected_format}: {error}") from None


def glob_non_hidden(directory: Path, pattern: str) -> list[Path]:
    """Unlike Path.glob, skip dotfiles such as macOS's `._` metadata and download caches."""
    return [directory / name for name in sorted(glob(pattern, root_dir=directory, recursive=True))]


def glob_nested(directory: Path, pattern: str, max_depth: int) -> list[Path]:
    patterns = ("*/" * depth + pattern for depth in range(max_depth + 1))
    return [path for nested in patterns for path in glob_non_hidden(directory, nested)]


def get_first_nonempty(candidates: Iterable[list[Path]]) -> list[Path]:
    return next(filter(None, candidates), [])


def sanitize_depth(depth_m: Array) -> Array:
    return np.where(depth_m > 0, depth_m, 0).astype(np.float32)  # also replaces NaN
