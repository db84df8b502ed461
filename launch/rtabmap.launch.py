"""One camera as RTAB-Map's RGB-D sensor."""

from posixpath import join
from typing import Any

from launch import LaunchDescription
from launch.actions import OpaqueFunction

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path
from dinodepth_ros.ros.launch.config import (
    ROBOT_ARGUMENTS,
    LaunchConfig,
    declare_arguments,
    parse_boolean,
)
from dinodepth_ros.ros.launch.params_file import read_parameters, require_existing_file

ARGUMENTS = {
    "image": "Image topic; default /camera/image_raw",
    **ROBOT_ARGUMENTS,
    "database": "The map's file, which is created or extended; default ~/.ros/rtabmap.db",
    "rtabmap_params_file": "RTAB-Map's own parameters",
}
INPUT_TOPICS = {
    "rgb/image": "color/image_rect",
    "rgb/camera_info": "color/camera_info",
    "depth/image": "depth/image_rect",
}


def create_actions(context: Any) -> list[Any]:
    config = LaunchConfig(context, __file__, ARGUMENTS)
    if len(config.camera_names) > 1:
        raise DinoDepthError("rtabmap.launch.py takes one camera")
    # From TF, RTAB-Map can look up odometry at each image's stamp, whatever the depth's latency.
    odom_frame = config.settings.get("odom_frame", "odom")
    if parse_boolean(config.settings.get("publish_tf", "false"), "publish_tf"):
        odom_frame = "visual_odom"
    elif config.settings.get("odom_topic") == "none":
        raise DinoDepthError("RTAB-Map needs odometry in TF; without any, set publish_tf to true")
    parameters = {"frame_id": config.base_frame, "odom_frame_id": odom_frame}
    parameters |= {"subscribe_depth": True, "approx_sync": False}  # the inputs have equal stamps
    if database := config.arguments["database"]:
        parameters["database_path"] = str(expand_user_path(database).absolute())
    namespace, files, map_frame = join(config.namespace, "rtabmap"), [], "map"
    if name := config.arguments["rtabmap_params_file"]:
        files = [str(path := require_existing_file(name, "rtabmap_params_file"))]
        map_frame = read_parameters(path, f"{namespace}/rtabmap").get("map_frame_id", map_frame)
    topics = {name: f"{config.node_name}/{topic}" for name, topic in INPUT_TOPICS.items()}
    slam = config.create_node(
        "rtabmap_slam", "rtabmap", files, parameters, topics, name="rtabmap", namespace=namespace
    )
    rviz = config.create_rviz_nodes(f"{namespace}/cloud_map", map_frame)
    return [*config.create_dinodepth_nodes(), slam, *rviz]


def generate_launch_description() -> Any:
    declarations = declare_arguments(ARGUMENTS)
    return LaunchDescription([*declarations, OpaqueFunction(function=create_actions)])
