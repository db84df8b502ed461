"""Finds recordings and their split files. A metadata.yaml may be missing or out of date."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.kitti_files import find_drives, is_drive

SETTINGS_FILE = "dinodepth_settings.yaml"  # written by the recorder node
_SPLIT_NAME = re.compile(
    r"(?!\.)(?P<name>.*?)(?:_(?P<index>\d+))?\.(?:mcap|db3|bag)(?:\.zstd?|\.active)?"
)


def find_bags(path: Path) -> list[Path]:
    """Return the recordings in a `record:=` directory, the drives in a KITTI one, or `[path]`."""
    if not path.is_dir() or is_drive(path) or any(map(_parse_split_name, path.iterdir())):
        return [path]
    recordings = sorted(file.parent for file in path.glob(f"*/{SETTINGS_FILE}"))
    return recordings or find_drives(path) or [path]


def find_single_bag(path: Path) -> Path:
    if len(bags := find_bags(path)) > 1:
        names = ", ".join(str(bag.relative_to(path)) for bag in bags[:20])
        raise DinoDepthError(f"{path} contains {len(bags)} recordings; specify one of: {names}")
    return bags[0]


def list_split_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the files in recording order, and the missing ones that metadata.yaml lists."""
    if not path.exists():
        raise DinoDepthError(f"{path} does not exist")
    path = find_single_bag(path.parent if path.name == "metadata.yaml" else path)
    if not path.is_dir() or is_drive(path):
        return [path], []
    listed = _read_listed_files(path)
    # Of a file and its compressed copy, either may be incomplete: prefer listed, then uncompressed.
    files = sorted(path.iterdir(), key=lambda file: (file in listed, -len(file.name)))
    splits = {key: file for file in files if (key := _parse_split_name(file))}
    if bag_names := {name for name, _ in splits.keys() & map(_parse_split_name, listed)}:
        splits = {key: file for key, file in splits.items() if key[0] in bag_names}
    elif len({name for name, _ in splits}) > 1:
        names = ", ".join(sorted(file.name for file in splits.values()))
        raise DinoDepthError(f"{path} contains several recordings; specify one of: {names}")
    if not splits:
        raise DinoDepthError(f"{path} is not a bag: it has no .mcap, .db3 or .bag file")
    missing = [file for file in listed if bag_names and _parse_split_name(file) not in splits]
    return [splits[key] for key in sorted(splits)], missing


def _parse_split_name(file: Path) -> tuple[str, int] | None:
    """Return the bag name and the split index (-1 if absent), or None for any other file."""
    match = _SPLIT_NAME.fullmatch(file.name)
    return (match["name"], int(match["index"] or -1)) if match else None


def _read_listed_files(directory: Path) -> list[Path]:
    with suppress(OSError, yaml.YAMLError, TypeError, KeyError):
        document = yaml.safe_load((directory / "metadata.yaml").read_bytes())
        names = document["rosbag2_bagfile_information"]["relative_file_paths"]
        return [directory / Path(name).name for name in names]
    return []
