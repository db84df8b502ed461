"""Several cameras on one robot, optionally with RViz and a recorder."""

from typing import Any

from launch import LaunchDescription
from launch.actions import OpaqueFunction

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.ros.launch.config import (
    ROBOT_ARGUMENTS,
    LaunchConfig,
    declare_arguments,
)

ARGUMENTS = {
    "images": "The cameras' image topics, comma-separated, unless params_file lists them",
    "masks": "A mask image, or none, for each camera, comma-separated",
    **ROBOT_ARGUMENTS,
}


def create_actions(context: Any) -> list[Any]:
    config = LaunchConfig(context, __file__, ARGUMENTS)
    if len(config.camera_names) < 2:
        raise DinoDepthError("name two cameras or more, as in images:=/front/image,/rear/image")
    return [*config.create_dinodepth_nodes(), *config.create_rviz_nodes()]


def generate_launch_description() -> Any:
    declarations = declare_arguments(ARGUMENTS)
    return LaunchDescription([*declarations, OpaqueFunction(function=create_actions)])
