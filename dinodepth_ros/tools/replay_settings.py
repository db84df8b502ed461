"""Chooses a bag's topics for replay.launch.py, as `dinodepth run` does. It runs as a program."""

import json
import sys
from pathlib import Path
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError, format_error


def resolve_bag_settings(
    path: Path, file_parameters: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Return the bag's path, its remappings, and the settings that override `file_parameters`."""
    from dinodepth_ros.core.settings import Settings, parse_settings
    from dinodepth_ros.datasets.bags.discovery import find_single_bag
    from dinodepth_ros.datasets.bags.reader import BagReader
    from dinodepth_ros.datasets.bags.recorded_settings import merge_recorded_settings
    from dinodepth_ros.datasets.bags.topic_selection import select_topics

    # A parameter file lists the defaults too, and may serve other nodes.
    defaults = vars(Settings())
    parsed = vars(
        parse_settings(
            {name: file_parameters[name] for name in file_parameters.keys() & defaults.keys()}
        )
    )
    changed = {name: value for name, value in parsed.items() if value != defaults[name]}
    values = merge_recorded_settings(path := find_single_bag(path), changed | overrides)
    with BagReader(path) as bag:
        if path.suffix not in (".mcap", ".db3") and not (path / "metadata.yaml").is_file():
            raise DinoDepthError(f"ros2 bag cannot play {path}, but dinodepth run can read it")
        selected = vars(select_topics(bag, parse_settings(values), explicit_settings=values.keys()))
        return {
            "path": str(path),
            "remaps": [f"{actual}:={expected}" for actual, expected in bag.topic_aliases.items()],
            "settings": {k: v for k, v in selected.items() if v != parsed[k] or k in overrides},
        }


if __name__ == "__main__":
    try:
        print(json.dumps(resolve_bag_settings(Path(sys.argv[1]), *json.load(sys.stdin))))
    except (DinoDepthError, OSError, ImportError) as error:
        sys.exit(format_error(error))
