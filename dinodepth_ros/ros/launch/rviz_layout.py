"""RViz layouts, made from the one for a single camera in config/dinodepth.rviz."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from dinodepth_ros.ros.topics import NODE_NAME

RIG_VIEW_DISTANCE_M = 20

Display = dict[str, Any]


class RvizLayout:
    def __init__(self, template: Path, node: str, fixed_frame: str) -> None:
        """`node` is the depth node's full name."""
        self._node, self._content = node, yaml.safe_load(template.read_bytes())
        self._manager = self._content["Visualization Manager"]
        self._manager["Global Options"]["Fixed Frame"] = fixed_frame
        self._displays: dict[str, Display] = {d["Name"]: d for d in self._manager["Displays"]}
        for topic in (d["Topic"] for d in self._displays.values() if "Topic" in d):
            topic["Value"] = node + topic["Value"].removeprefix(f"/{NODE_NAME}")

    def add_rig_displays(self, cameras: Sequence[str]) -> None:
        """Show the panorama and each camera's preview. Add the color images disabled."""
        preview, color = self._displays.pop("Depth preview"), self._displays.pop("Camera")
        panorama = self._add_display(preview, "Panorama", f"{self._node}/panorama/range")
        panorama |= {
            "Normalize Range": False,
            "Max Value": RIG_VIEW_DISTANCE_M,
        }  # or +Inf turns it black
        for camera in cameras:
            for template in (preview, color):
                topic = template["Topic"]["Value"].replace(self._node, f"{self._node}/{camera}", 1)
                self._add_display(template, f"{template['Name']} of {camera}", topic)["Enabled"] = (
                    template is preview
                )
        self._manager["Views"]["Current"] |= {
            "Distance": RIG_VIEW_DISTANCE_M,
            "Focal Point": dict.fromkeys("XYZ", 0),
        }

    def add_map_display(self, topic: str, frame: str) -> None:
        """Add a latched cloud, make `frame` the fixed frame, and let the view follow the robot."""
        display = self._add_display(self._displays["Points"], "Map", topic)
        display["Topic"]["Durability Policy"] = "Transient Local"
        options = self._manager["Global Options"]
        self._manager["Views"]["Current"]["Target Frame"] = options["Fixed Frame"]
        options["Fixed Frame"] = frame

    def to_yaml(self) -> str:
        self._manager["Displays"] = list(self._displays.values())
        return yaml.safe_dump(self._content, sort_keys=False)

    def _add_display(self, template: Display, name: str, topic: str) -> Display:
        display = self._displays[name] = copy.deepcopy(template) | {"Name": name}
        display["Topic"]["Value"] = topic
        return display
