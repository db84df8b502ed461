"""A bag played into the node, with RViz."""

import json
import re
import subprocess
from typing import Any

from launch import LaunchDescription
from launch.actions import ExecuteProcess, OpaqueFunction

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path
from dinodepth_ros.ros.launch.config import (
    NODE_ARGUMENTS,
    LaunchConfig,
    declare_arguments,
)

ARGUMENTS = {
    "bag": "A ROS 2 bag",
    "rate": "Playback speed",
    "loop": "false to play the bag once",
    "image": "Image topics, comma-separated; default the bag's only one",
    **NODE_ARGUMENTS,
    "rviz": "false to start no RViz",
}
START_DELAY_S = 3  # for the node to subscribe


def inspect_bag(config: LaunchConfig) -> Any:
    """Run the python3 on PATH, as the node does: launch's own may lack the bag libraries."""
    bag = expand_user_path(config.arguments["bag"]).absolute()
    command = ["python3", "-m", "dinodepth_ros.tools.replay_settings", str(bag)]
    settings = json.dumps([config.file_parameters, config.overrides])
    process = subprocess.run(command, input=settings, capture_output=True, text=True)
    if process.returncode:  # its message names the options of `dinodepth run`
        message = process.stderr.strip()
        raise DinoDepthError(re.sub(r"with --(image|odom):", r"with \1:= from", message))
    return json.loads(process.stdout)


def create_actions(context: Any) -> list[Any]:
    config = LaunchConfig(context, __file__, ARGUMENTS)
    rate = config.arguments["rate"]
    if not (re.fullmatch(r"\d*\.?\d+", rate) and float(rate)):
        raise DinoDepthError(f"rate is {rate!r}; use a positive number")
    bag = inspect_bag(config)
    config.overrides |= bag["settings"]
    config.arguments["use_sim_time"] = "true"
    command = ["ros2", "bag", "play", bag["path"], "--clock", "--rate", rate]
    command += ["--delay", str(START_DELAY_S), "--disable-keyboard-controls"]
    command += ["--loop"] if config.get_boolean("loop") else []
    command += ["--remap", *bag["remaps"]] if bag["remaps"] else []
    player = ExecuteProcess(cmd=command, output="screen")
    return [*config.create_dinodepth_nodes(), *config.create_rviz_nodes(), player]


def generate_launch_description() -> Any:
    declarations = declare_arguments(ARGUMENTS, bag=None, rate="1.0", loop="true", rviz="true")
    return LaunchDescription([*declarations, OpaqueFunction(function=create_actions)])
