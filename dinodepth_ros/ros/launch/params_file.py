"""ROS parameter files, as far as the programs beside the node need to know them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path
from dinodepth_ros.ros.topics import NODE_NAME


def require_existing_file(name: str, argument: str) -> Path:
    """launch_ros would only warn of a missing file, and start on the defaults."""
    if not (path := expand_user_path(name)).is_file():
        raise DinoDepthError(f"{argument} {path} does not exist")
    return path


def read_parameters(path: Path, node: str) -> dict[str, Any]:
    """Return, as text and lists of it, what the file gives the node with this full name."""
    try:
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DinoDepthError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    values: dict[str, Any] = {}
    for pattern, section in _find_sections(document, ""):
        if re.fullmatch(pattern, node):
            values |= section
    return values


def build_recorder_parameters(path: Path) -> bytes:
    """Return the file's content, with the depth node's own section made the recorder's."""
    name = rb"""\b%b(?=["']?\s*:)""" % NODE_NAME.encode()
    return re.sub(name, rb"\g<0>_recorder", path.read_bytes())


def _find_sections(tree: Any, pattern: str) -> Iterator[tuple[str, dict[str, Any]]]:
    wildcards = {"**": r"(/\w+)*", "*": r"/\w+"}
    for key, value in tree.items() if isinstance(tree, dict) else ():
        if key == "ros__parameters" and isinstance(value, dict):
            yield pattern, value
        else:
            parts = (wildcards.get(p, f"/{re.escape(p)}") for p in key.strip("/").split("/"))
            yield from _find_sections(value, pattern + "".join(parts))
