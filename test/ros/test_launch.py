"""The launch files' actions, checked against the real node.

launch_ros has no wheel, so its actions are recorded. The last test uses it if it is installed.
"""

import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.recorded_settings import write_recorded_settings
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.ros.encoding import MessageBuilder

ROOT = Path(__file__).parents[2]
FILES = "dinodepth", "rig", "replay", "rtabmap"
CONFIG_MODULE = "dinodepth_ros.ros.launch.config"


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture(scope="module")
def messages():
    recording = SimulatedRecording(SimulatedDrive(size_px=(64, 48)), frame_count=2, rate_hz=8)
    return list(recording.generate_messages(MessageBuilder(create_rosbags_message)))


def record_node(parameters, remappings, name=None, **options):
    *files, values = parameters
    return SimpleNamespace(
        params_files=files, parameters=values, remappings=dict(remappings), name=name, **options
    )


def check_parameter_type(value, value_type):
    assert value_type == (list[str] if isinstance(value, list) else type(value))
    return value


def load_launch_file(file):
    """Return the defaults of the file's arguments, and the function that creates its actions."""
    fake = SimpleNamespace(
        LaunchDescription=list,
        DeclareLaunchArgument=lambda name, default_value, description: (name, default_value),
        OpaqueFunction=lambda function: function,
        ExecuteProcess=lambda cmd, output: cmd,
        Node=record_node,
        ParameterValue=check_parameter_type,
    )
    names = "launch", "launch.actions", "launch_ros.actions", "launch_ros.parameter_descriptions"
    with mock.patch.dict(sys.modules, dict.fromkeys(names, fake)):
        sys.modules.pop(CONFIG_MODULE, None)
        content = runpy.run_path(str(ROOT / f"launch/{file}.launch.py"))
    *declarations, create_actions = content["generate_launch_description"]()
    return dict(declarations), create_actions


def launch_file(file, pushed_namespace="", params=None, **arguments):
    """Return the actions by executable name."""
    defaults, create_actions = load_launch_file(file)
    if params:
        Path(arguments.setdefault("params_file", "robot.yaml")).write_text(params)
    values = defaults | arguments | {"ros_namespace": pushed_namespace}
    actions = create_actions(SimpleNamespace(launch_configurations=values))
    return {p[0] if isinstance(p, list) else p.executable: p for p in actions}


def load_rviz_layout(actions):
    return yaml.safe_load(Path(actions["rviz2"].arguments[1]).read_text())["Visualization Manager"]


def get_node_publishers(action):
    """Create the real node from `action`, and return each topic's type and QoS."""
    rclpy = pytest.importorskip("rclpy")
    from dinodepth_ros.ros.node.depth_node import DepthNode
    from dinodepth_ros.tools.node_harness import restrict_to_loopback

    restrict_to_loopback()
    Path("own.yaml").write_text(yaml.safe_dump({"/**": {"ros__parameters": action.parameters}}))
    files = [w for file in (*action.params_files, "own.yaml") for w in ("--params-file", file)]
    rclpy.init(
        args=["--ros-args", "-r", f"__ns:={action.namespace}", *files],
        signal_handler_options=rclpy.SignalHandlerOptions.NO,
    )
    try:
        node = DepthNode()
        found = {p.topic_name: (p.msg_type.__name__, p.qos_profile) for p in node.publishers}
        node.destroy_node()
        return found
    finally:
        rclpy.shutdown()


@pytest.mark.live
@pytest.mark.parametrize(
    ("file", "arguments", "count"),
    [
        ("dinodepth", {}, 4),
        ("dinodepth", {"namespace": "fleet/dinodepth_1", "image": "camera/image"}, 4),
        ("rtabmap", {"namespace": "one"}, 4),
        ("rig", {"images": "/camera_01/image_raw,/camera_05/image_raw/compressed"}, 7),
        ("rig", {"namespace": "one", "images": "front/left/image, front/right/image"}, 7),
    ],
)
def test_rviz_shows_topics_that_the_node_publishes(file, arguments, count):
    actions = launch_file(file, rviz="true", use_sim_time="false", **arguments)
    published = get_node_publishers(actions["depth_node"])
    displays = [
        d for d in load_rviz_layout(actions)["Displays"] if "Topic" in d and d["Name"] != "Map"
    ]
    assert len({display["Topic"]["Value"] for display in displays}) == count
    for display in displays:
        message_type, qos = published[display["Topic"]["Value"]]
        assert display["Class"] == f"rviz_default_plugins/{message_type}"
        assert display["Topic"]["Reliability Policy"].upper() == qos.reliability.name
        assert display["Topic"]["Durability Policy"].upper() == qos.durability.name
    if file == "rtabmap":
        inputs = {name: published[to][0] for name, to in actions["rtabmap"].remappings.items()}
        assert inputs == {
            "rgb/image": "Image",
            "depth/image": "Image",
            "rgb/camera_info": "CameraInfo",
        }


@pytest.mark.parametrize(
    ("pushed_namespace", "own", "namespace"),
    [("", "", "/"), ("", "/a/", "/a"), ("/a", "", "/a"), ("/a", "a", "/a"), ("/ab", "b", "/ab/b")],
)
def test_all_nodes_start_in_the_namespace(pushed_namespace, own, namespace):
    actions = launch_file(
        "dinodepth", pushed_namespace, namespace=own, namespaced_tf="1", rviz="True", record="d"
    )
    assert [action.namespace for action in actions.values()] == [namespace] * 3
    assert {p.remappings["/tf"] for p in actions.values()} == {f"{namespace.rstrip('/')}/tf"}


@pytest.mark.parametrize(
    ("images", "names"),
    [
        ("front/image,/one/rear/left/image", ["front", "rear/left"]),
        ("image,/oneself/image", ["one", "oneself"]),
        ("front/image,/front/image", ["one/front", "front"]),
    ],
)
def test_rig_topics_do_not_repeat_the_namespace(images, names):
    displays = load_rviz_layout(launch_file("rig", namespace="one", images=images, rviz="true"))[
        "Displays"
    ]
    topics = [d["Topic"]["Value"] for d in displays if d["Name"].startswith("Depth preview")]
    assert topics == [f"/one/dinodepth/{name}/depth/preview" for name in names]


def test_only_given_arguments_override_the_file():
    (node,) = launch_file("dinodepth").values()
    assert (node.params_files, node.parameters) == ([str(ROOT / "config/dinodepth.yaml")], {})
    (node,) = launch_file("rig", images="/a/i,/b/i", masks="a 1.png, b.png", odom="none").values()
    assert node.parameters == {
        "image_topics": ["/a/i", "/b/i"],
        "mask_files": ["a 1.png", "b.png"],
        "odom_topic": "none",
    }


@pytest.mark.parametrize(
    ("section", "frame"),
    [
        ("/**: {%s}", "body"),
        ("/*/dinodepth: {%s}", "body"),
        ("a: {dinodepth: {%s}}", "body"),
        ("dinodepth: {%s}", "base_link"),  # ROS takes that for /dinodepth
    ],
)
def test_rviz_uses_the_matching_section_of_the_file(section, frame):
    params = section % "ros__parameters: {base_frame: body}"
    actions = launch_file("dinodepth", "/a", params, rviz="true")
    assert load_rviz_layout(actions)["Global Options"]["Fixed Frame"] == frame


def test_recorder_gets_the_depth_node_settings():
    params = "dinodepth: {ros__parameters: {camera_height: 0.3}}"
    recorder = launch_file("dinodepth", params=params, record="007", odom="/wheels")["record_node"]
    content = yaml.safe_load(Path(*recorder.params_files).read_text())
    assert content == {recorder.name: {"ros__parameters": {"camera_height": 0.3}}}
    assert recorder.parameters == {"record": "007", "odom_topic": "/wheels"}


def test_rtabmap_takes_its_frames_from_the_settings():
    Path("slam.yaml").write_text("/**: {ros__parameters: {map_frame_id: a/map}}")
    params = "/**: {ros__parameters: {odom_topic: none, publish_tf: true}}"
    arguments = {"base_frame": "a/base", "rtabmap_params_file": "slam.yaml", "rviz": "true"}
    actions = launch_file("rtabmap", "/a", params, **arguments)
    values, layout = actions["rtabmap"].parameters, load_rviz_layout(actions)
    assert (values["frame_id"], values["odom_frame_id"]) == ("a/base", "visual_odom")
    assert layout["Global Options"]["Fixed Frame"] == "a/map"
    assert layout["Displays"][-1]["Topic"]["Value"] == "/a/rtabmap/cloud_map"


def test_replay_selects_topics_and_recorded_settings(write_bag, messages):
    names = {"/camera/image_raw": "/eye/image", "/camera/camera_info": "/info", "/odom": "/wheels"}
    bag = write_bag((names.get(topic, topic), message) for topic, message in messages)
    with pytest.raises(
        DinoDepthError, match="no odometry topic /odom; choose with odom:= from /wh"
    ):
        launch_file("replay", bag="in", odom="/odom")
    write_recorded_settings(
        bag, Settings(("/eye/image",), camera_height=0.6), inactive_topics={"/odom"}
    )
    actions = launch_file("replay", bag=".", rate="0.5")
    assert actions["depth_node"].parameters == {
        "image_topics": ["/eye/image"],
        "odom_topic": "/wheels",
        "camera_height": 0.6,
        "use_sim_time": True,
    }
    assert actions["rviz2"].parameters == {"use_sim_time": True}
    assert actions["ros2"][:7] == ["ros2", "bag", "play", str(bag), "--clock", "--rate", "0.5"]
    assert actions["ros2"][-3:] == ["--loop", "--remap", "/info:=/eye/camera_info"]


@pytest.mark.parametrize(
    ("file", "arguments", "message"),
    [
        ("dinodepth", {"params_file": "no.yaml"}, "params_file no.yaml does not exist"),
        ("dinodepth", {"rviz": "yes"}, "rviz is 'yes'; use true or false"),
        ("rig", {"params": "a: ["}, "robot.yaml is not YAML"),
        ("rig", {}, "two cameras or more"),
        ("replay", {"bag": "nothing"}, "nothing does not exist"),
        ("replay", {"bag": ".", "rate": "0"}, "rate is '0'"),
        ("rtabmap", {"odom": "none"}, "set publish_tf"),
        ("rtabmap", {"image": "/a/i,/b/i"}, "takes one camera"),
    ],
)
def test_invalid_arguments_are_rejected(file, arguments, message):
    with pytest.raises(DinoDepthError, match=message):
        launch_file(file, **arguments)


def test_documentation_lists_every_argument():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/launch.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", "".join(rows)))
    assert listed == {name for file in FILES for name in load_launch_file(file)[0]}


@pytest.mark.parametrize("file", FILES)
def test_launch_ros_accepts_the_file(file, write_bag, messages):
    pytest.importorskip("launch_ros")
    from launch import LaunchContext

    context = LaunchContext()
    context.launch_configurations.update(images="/a/i,/b/i", rviz="true")
    context.launch_configurations["bag"] = str(write_bag(messages))
    content = runpy.run_path(str(ROOT / f"launch/{file}.launch.py"))
    *declarations, function = content["generate_launch_description"]().entities
    assert [declaration.name for declaration in declarations] == list(content["ARGUMENTS"])
    for declaration in declarations:
        declaration.execute(context)
    assert len(function.execute(context)) == (2 if file in ("dinodepth", "rig") else 3)
