"""One camera and its odometry, optionally with RViz and a recorder."""

from typing import Any

from launch import LaunchDescription
from launch.actions import OpaqueFunction

from dinodepth_ros.ros.launch.config import (
    ROBOT_ARGUMENTS,
    LaunchConfig,
    declare_arguments,
)

ARGUMENTS = {"image": "Image topic; default /camera/image_raw", **ROBOT_ARGUMENTS}


def create_actions(context: Any) -> list[Any]:
    config = LaunchConfig(context, __file__, ARGUMENTS)
    return [*config.create_dinodepth_nodes(), *config.create_rviz_nodes()]


def generate_launch_description() -> Any:
    declarations = declare_arguments(ARGUMENTS)
    return LaunchDescription([*declarations, OpaqueFunction(function=create_actions)])
