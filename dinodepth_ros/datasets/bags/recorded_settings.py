"""Reads and writes the node settings that are stored with a recording."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from dinodepth_ros.core.calibration import read_calibration, read_mask, split_calibration_name
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path, write_file_durably
from dinodepth_ros.core.settings import CAMERA_PLACEHOLDER, NO_MASK, Settings, parse_settings
from dinodepth_ros.datasets.bags.discovery import SETTINGS_FILE, find_single_bag
from dinodepth_ros.datasets.bags.reader import to_absolute_topic

FORMAT_VERSION = 1
_CAMERA_SETTINGS = {
    "image_topics",
    "calibration_file",
    "mask_files",
    "mount",
    "camera_height",
    "time_offset",
}
_ROBOT_SETTINGS = {"odom_topic", "odom_frame", "base_frame", "range_topic"}


def bundle_settings_files(settings: Settings) -> tuple[Settings, dict[str, bytes]]:
    """Validate the calibration and mask files that `settings` refers to.

    Return settings that refer to copies instead, and the copies' contents by file name.
    """
    bundled, contents, mask_files = settings, {}, list(settings.mask_files)
    if settings.calibration_file:
        suffix = f"_{CAMERA_PLACEHOLDER}" * (CAMERA_PLACEHOLDER in settings.calibration_file)
        fragment = split_calibration_name(settings.calibration_file)[1]
        name = f"calibration{suffix}.yaml#{fragment}".rstrip("#")
        bundled = replace(settings, calibration_file=name)
        for index, topic in enumerate(settings.image_topics):
            names = [item.select_camera(index).calibration_file for item in (settings, bundled)]
            read_calibration(names[0], topic)
            source, copy = (split_calibration_name(name)[0] for name in names)
            contents[copy.name] = source.read_bytes()
    for index, name in enumerate(mask_files):
        if name != NO_MASK:
            read_mask(name)
            mask_files[index] = f"mask_{index}{Path(name).suffix}"
            contents[mask_files[index]] = expand_user_path(name).read_bytes()
    return replace(bundled, mask_files=tuple(mask_files)), contents


def write_recorded_settings(directory: Path, settings: Settings, inactive_topics: set[str]) -> None:
    """Omit `inactive_topics`, so that a reader does not require them."""
    values = asdict(settings)
    active = [i for i, topic in enumerate(settings.image_topics) if topic not in inactive_topics]
    for name in ("image_topics", "mask_files"):
        values[name] = [item for index, item in enumerate(values[name]) if index in active]
    if 0 not in active:  # camera_height applies to the first camera
        values["camera_height"] = 0.0
    for name in ("odom_topic", "range_topic"):
        if values[name] in inactive_topics:
            del values[name]
    text = yaml.safe_dump({"format": FORMAT_VERSION, "settings": values}, sort_keys=False)
    write_file_durably(directory / SETTINGS_FILE, text.encode())


def read_recorded_settings(bag_path: Path) -> dict[str, Any]:
    """Return the input settings of a recording or of one of its files; {} if none are stored."""
    bag_path = find_single_bag(bag_path)
    path = (bag_path.parent if bag_path.is_file() else bag_path) / SETTINGS_FILE
    if not path.is_file():
        return {}
    try:
        document = yaml.safe_load(path.read_bytes())
        if (version := str(document["format"])) != str(FORMAT_VERSION):
            raise DinoDepthError(f"its format is {version}; this dinodepth reads {FORMAT_VERSION}")
        values = {
            name: "" if value is None else value
            for name, value in document["settings"].items()
            if name in _CAMERA_SETTINGS | _ROBOT_SETTINGS
        }
        settings = parse_settings(values)
    except (yaml.YAMLError, TypeError, KeyError, AttributeError):
        raise DinoDepthError(
            f"{path} is not YAML with `format` and `settings`: repair or remove it"
        ) from None
    except (DinoDepthError, OSError) as error:
        raise DinoDepthError(f"cannot use {path}: {error}") from None

    def resolve_path(name: str) -> str:
        return str(path.parent.absolute() / expand_user_path(name))

    if masks := settings.mask_files:
        values["mask_files"] = [name if name == NO_MASK else resolve_path(name) for name in masks]
    if settings.calibration_file:
        values["calibration_file"] = resolve_path(settings.calibration_file.removeprefix("file://"))
    return values


def merge_recorded_settings(bag_path: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """Override the recorded settings with `values`. Other cameras inherit no camera settings."""
    recorded = read_recorded_settings(bag_path)
    if recorded and "image_topics" in values:
        cameras = _list_raw_image_topics(recorded)
        selected = _list_raw_image_topics({"image_topics": values["image_topics"]})
        if not set(selected) <= set(cameras):
            recorded = {name: value for name, value in recorded.items() if name in _ROBOT_SETTINGS}
        elif selected != cameras:  # a subset of a rig
            masks = recorded.get("mask_files")
            recorded["mask_files"] = [masks[cameras.index(t)] for t in selected] if masks else []
            if selected[0] != cameras[0]:
                recorded.pop("camera_height", None)
    return recorded | dict(values)


def _list_raw_image_topics(values: Mapping[str, Any]) -> list[str]:
    topics = parse_settings(values).image_topics
    return [to_absolute_topic(topic).removesuffix("/compressed") for topic in topics]
