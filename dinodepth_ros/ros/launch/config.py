"""The launch arguments and actions that all launch files share."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from posixpath import dirname, join
from tempfile import NamedTemporaryFile
from typing import Any

from launch.actions import DeclareLaunchArgument
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.tokens import split_tokens
from dinodepth_ros.ros.launch.params_file import (
    build_recorder_parameters,
    read_parameters,
    require_existing_file,
)
from dinodepth_ros.ros.launch.rviz_layout import RvizLayout
from dinodepth_ros.ros.topics import NODE_NAME, get_output_namespaces

# Name: description. All default to empty, which keeps the value in `params_file`.
NODE_ARGUMENTS = {
    "odom": "Odometry topic, or none; default /odom",
    "model": "lite, another model's name, or a model directory",
    "base_frame": "The robot's frame, which RViz shows; default base_link",
    "params_file": "The node's settings; default config/dinodepth.yaml",
    "namespace": "For all nodes, and for topics without a leading slash",
}
ROBOT_ARGUMENTS = NODE_ARGUMENTS | {
    "namespaced_tf": "true if TF is on NAMESPACE/tf and NAMESPACE/tf_static",
    "use_sim_time": "true to follow /clock",
    "rviz": "true to start RViz",
    "record": "A directory, to which each launch adds a recording for training",
    "record_topics": "Additional topics to record, such as lidar or depth, comma-separated",
    "record_max_gb": "Quota for all recordings in that directory; default 20",
}
_SETTINGS = {"odom": "odom_topic", "model": "model", "base_frame": "base_frame"}  # by argument
_TF_TOPICS = "tf", "tf_static"


def declare_arguments(descriptions: Mapping[str, str], **defaults: str | None) -> list[Any]:
    """A default of None makes an argument required."""
    return [
        DeclareLaunchArgument(name, default_value=defaults.get(name, ""), description=description)
        for name, description in descriptions.items()
    ]


def parse_boolean(text: str, name: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise DinoDepthError(f"{name} is {text!r}; use true or false")
    return text.lower() in ("true", "1")


class LaunchConfig:
    """The values of a launch file's declared `arguments`, over those of its parameter file."""

    def __init__(self, context: Any, launch_file: str, arguments: Mapping[str, str]) -> None:
        values = self.arguments = {name: context.launch_configurations[name] for name in arguments}
        self._config_directory = Path(launch_file).parents[1] / "config"
        outer = join("/", (context.launch_configurations.get("ros_namespace") or "").strip("/"))
        own = values["namespace"].strip("/")
        # An including file shares its arguments with this one, and often pushes `namespace` too.
        self.namespace = outer if not own or outer.endswith(f"/{own}") else join(outer, own)
        self.node_name = join(self.namespace, NODE_NAME)
        default = str(self._config_directory / f"{NODE_NAME}.yaml")
        self._params_file = require_existing_file(values["params_file"] or default, "params_file")
        self.overrides = {setting: values[a] for a, setting in _SETTINGS.items() if values[a]}
        if images := values.get("image") or values.get("images"):
            self.overrides["image_topics"] = list(split_tokens(images))
        if masks := values.get("masks"):
            self.overrides["mask_files"] = [name.strip() for name in masks.split(",")]

    @cached_property
    def file_parameters(self) -> dict[str, Any]:
        return read_parameters(self._params_file, self.node_name)

    @property
    def settings(self) -> dict[str, Any]:
        return self.file_parameters | self.overrides

    @property
    def camera_names(self) -> list[str]:
        """The namespaces in which a rig's cameras publish."""
        value = self.settings.get("image_topics", "camera/image_raw")
        topics = split_tokens(value) if isinstance(value, str) else value
        resolved = (join(self.namespace, topic).removesuffix("/compressed") for topic in topics)
        return get_output_namespaces([dirname(t).strip("/") for t in resolved], self.namespace)

    @property
    def base_frame(self) -> str:
        return str(self.settings.get("base_frame") or "base_link").lstrip("/")

    def get_boolean(self, argument: str) -> bool:
        return parse_boolean(self.arguments.get(argument) or "false", argument)

    def create_node(
        self,
        package: str,
        executable: str,
        files: Sequence[str] = (),
        parameters: Mapping[str, Any] = {},
        remappings: Mapping[str, str] = {},
        **options: Any,
    ) -> Any:
        """Return a Node with the launch's clock and TF topics. `parameters` override `files`."""
        if self.arguments.get("use_sim_time"):
            parameters = {**parameters, "use_sim_time": self.get_boolean("use_sim_time")}
        if self.get_boolean("namespaced_tf"):
            remappings = {**remappings, **{f"/{t}": join(self.namespace, t) for t in _TF_TOPICS}}
        # Without a type, launch_ros parses text as YAML: a directory named 007 would become 7.
        typed = {
            name: ParameterValue(v, value_type=list[str] if isinstance(v, list) else type(v))
            for name, v in parameters.items()
        }
        # Only with the node's full name do `parameters` override a file that names the node.
        options.setdefault("namespace", self.namespace)
        return Node(
            package=package,
            executable=executable,
            parameters=[*files, typed],
            remappings=list(remappings.items()),
            output="screen",
            **options,
        )

    def create_dinodepth_nodes(self) -> list[Any]:
        """Return the depth node, and the recorder if `record` is set."""
        package, files = "dinodepth_ros", [str(self._params_file)]
        nodes = [self.create_node(package, "depth_node", files, self.overrides, name=NODE_NAME)]
        if self.arguments.get("record"):
            own = {k: v for k, v in self.arguments.items() if k.startswith("record") and v}
            files = [_write_temporary_file(build_recorder_parameters(self._params_file), ".yaml")]
            parameters, name = self.overrides | own, f"{NODE_NAME}_recorder"
            nodes.append(self.create_node(package, "record_node", files, parameters, name=name))
        return nodes

    def create_rviz_nodes(self, map_topic: str = "", map_frame: str = "") -> list[Any]:
        if not self.get_boolean("rviz"):
            return []
        template = self._config_directory / f"{NODE_NAME}.rviz"
        layout = RvizLayout(template, self.node_name, self.base_frame)
        if len(self.camera_names) > 1:
            layout.add_rig_displays(self.camera_names)
        if map_topic:
            layout.add_map_display(map_topic, map_frame)
        path = _write_temporary_file(layout.to_yaml().encode(), ".rviz")
        return [self.create_node("rviz2", "rviz2", arguments=["-d", path])]


def _write_temporary_file(content: bytes, suffix: str) -> str:
    """The file must outlive this call, as launch_ros's own parameter files do."""
    with NamedTemporaryFile(prefix=f"{NODE_NAME}_", suffix=suffix, delete=False) as file:
        file.write(content)
    return file.name
