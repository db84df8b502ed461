"""Selects a bag's camera, odometry and depth sensor topics, given the settings."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import NO_ODOMETRY, Settings, parse_settings
from dinodepth_ros.core.types import normalize_frame_id
from dinodepth_ros.datasets.bags.reader import BagReader, to_absolute_topic
from dinodepth_ros.datasets.bags.recorded_settings import merge_recorded_settings
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.decoding.inputs import InputDecoder

_OUTPUT_PREFIX = f"/{topics.NODE_NAME}/"

logger = logging.getLogger(__name__)


def select_topics(
    bag: BagReader, settings: Settings, explicit_settings: Collection[str]
) -> Settings:
    """Match the topics in `settings` to those of `bag`.

    A topic in `explicit_settings` must exist. A missing default falls back to the only candidate.
    """
    images, selected = list_image_topics(bag), []
    is_explicit = "image_topics" in explicit_settings
    for topic in map(to_absolute_topic, settings.image_topics):
        if topic not in images and f"{topic}/compressed" in images:
            topic += "/compressed"
        selected.append(_select_topic(bag, topic, is_explicit, images, "image", "--image"))
    info = topics.get_camera_info_topic(selected[0])
    infos = _list_input_topics(bag, topics.CAMERA_INFO_TYPE)
    if info not in infos and len(infos) == len(images) == 1 and not settings.calibration_file:
        bag.topic_aliases[_select_topic(bag, info, False, infos, "CameraInfo", "")] = info
    if range_topic := settings.range_topic and to_absolute_topic(settings.range_topic):
        candidates = _list_input_topics(bag, *topics.RANGE_TYPES)
        _select_topic(bag, range_topic, True, candidates, "range", "--set range_topic=")
    odom_topic = _select_odometry_topic(bag, settings, "odom_topic" in explicit_settings)
    return replace(
        settings, image_topics=tuple(selected), odom_topic=odom_topic, range_topic=range_topic
    )


def select_cloud_topic(bag: BagReader, topic: str | None) -> str:
    clouds = _list_topics(bag, topics.POINT_CLOUD_TYPE)
    return _select_topic(bag, topic, bool(topic), clouds, "PointCloud2", "--points")


def select_depth_topic(bag: BagReader, topic: str | None) -> str:
    return _select_topic(bag, topic, bool(topic), list_depth_topics(bag), "depth image", "--depth")


def select_stereo_topics(path: Path, values: Mapping[str, Any]) -> list[str]:
    """Return the two image topics of a stereo bag, or [] for a monocular one."""
    if len(names := get_explicit_image_topics(values)) == 2:
        return names
    with BagReader(path) as bag:
        names = sorted(set(list_image_topics(bag)) - set(list_depth_topics(bag)))
    names = [name for name in names if f"{name}/compressed" not in names]
    if len(names) > 2:
        raise DinoDepthError(f"{path} has {', '.join(names)}: choose two, with --image twice")
    return names if len(names) == 2 else []


def get_explicit_image_topics(values: Mapping[str, Any]) -> list[str]:
    """Parse `image_topics` in `values`: a list from `--image`, or a string from `--set`."""
    if "image_topics" not in values:
        return []
    return list(parse_settings({"image_topics": values["image_topics"]}).image_topics)


def select_camera_overrides(
    values: Mapping[str, Any], image_topics: Sequence[str], index: int
) -> dict[str, Any]:
    """Restrict `values` to the camera on `image_topics[index]`, with its mask and calibration."""
    files = {name: values[name] for name in ("mask_files", "calibration_file") if name in values}
    camera = parse_settings({"image_topics": image_topics, **files}).select_camera(index)
    files = {name: getattr(camera, name) for name in files}
    return {**values, **files, "image_topics": [image_topics[index]]}


def resolve_first_camera_settings(bag: BagReader, values: Mapping[str, Any]) -> Settings:
    """Return the first camera's settings: the recorded ones, overridden by `values`."""
    values = merge_recorded_settings(bag.path, values) | {"pose_net": "shipped"}
    return select_topics(bag, parse_settings(values), values.keys()).select_camera(0)


def resolve_color_camera_settings(bag: BagReader, values: Mapping[str, Any]) -> Settings:
    """Return the first color camera's settings. A depth camera's topics are never selected."""
    all_types, depths = bag.topic_types, set(list_depth_topics(bag))
    colors = set(_list_topics(bag, *topics.IMAGE_TYPES)) - depths
    infos = set(map(get_depth_info_topic, depths)) - set(map(topics.get_camera_info_topic, colors))
    settings = parse_settings(values := merge_recorded_settings(bag.path, values))
    bag.topic_types = {name: all_types[name] for name in all_types if name not in depths | infos}
    try:  # the sensor is metric; a nonzero camera_height suppresses the warning of no metric depth
        selected = select_topics(bag, replace(settings, camera_height=1), values.keys())
        return replace(selected.select_camera(0), camera_height=settings.camera_height)
    finally:
        bag.topic_types = all_types


def read_latched_messages(
    bag: BagReader, *decoders: InputDecoder
) -> Iterator[tuple[str, Any, int]]:
    """Yield each first CameraInfo, and /tf_static. They may be recorded after the first images."""
    for decoder in decoders:
        info_topics = {decoder.info_topic} & decoder.topic_decoders.keys()
        yield from islice(bag.read_timestamped_messages(info_topics), 1)
    yield from bag.read_timestamped_messages({"/tf_static"})


def list_image_topics(bag: BagReader) -> list[str]:
    names = _list_input_topics(bag, *topics.IMAGE_TYPES)
    return [name for name in names if not name.endswith("/compressedDepth")]


def list_depth_topics(bag: BagReader) -> list[str]:
    """Detect depth by encoding. Cameras use mono16 too, so there the topic name decides."""

    def is_depth_topic(topic: str) -> bool:
        _, message = next(bag.read_messages({topic}), (topic, None))
        encoding = getattr(message, "encoding", getattr(message, "format", "")).upper().strip()
        return (
            topic.endswith("/compressedDepth")
            or encoding.startswith(("16UC1", "32FC1"))
            or (encoding.startswith("MONO16") and "depth" in topic.lower())
        )

    return list(filter(is_depth_topic, _list_topics(bag, *topics.IMAGE_TYPES)))


def get_depth_info_topic(topic: str) -> str:
    return topics.get_camera_info_topic(topic.removesuffix("/compressedDepth"))


def _list_topics(bag: BagReader, *message_types: str) -> list[str]:
    return [topic for topic, type_name in bag.topic_types.items() if type_name in message_types]


def _list_input_topics(bag: BagReader, *message_types: str) -> list[str]:
    """Exclude ground truth and the outputs of an earlier run."""
    names = _list_topics(bag, *message_types)
    return [name for name in names if not name.startswith(("/truth/", _OUTPUT_PREFIX))]


def _select_odometry_topic(bag: BagReader, settings: Settings, is_explicit: bool) -> str:
    if (topic := settings.odom_topic) == NO_ODOMETRY:
        return NO_ODOMETRY
    candidates = _list_input_topics(bag, topics.ODOMETRY_TYPE)
    if to_absolute_topic(topic) not in candidates and (is_explicit or not candidates):
        transforms = (t for _, message in bag.read_messages(["/tf"]) for t in message.transforms)
        if any(settings.is_odom_frame(normalize_frame_id(t.header.frame_id)) for t in transforms):
            candidates.append("/tf")
    if candidates or is_explicit:
        return _select_topic(bag, topic, is_explicit, candidates, "odometry", "--odom")
    effect = ", so there will be a preview but no metric depth"
    logger.warning(
        "%s has no odometry%s", bag.path, "" if settings.has_motion_independent_scale else effect
    )
    return NO_ODOMETRY


def _select_topic(
    bag: BagReader,
    topic: str | None,
    is_explicit: bool,
    candidates: list[str],
    description: str,
    option: str,
) -> str:
    """Return `topic` if it is in `candidates`; otherwise the only candidate, unless explicit."""
    if topic and (topic := to_absolute_topic(topic)) in candidates:
        return topic
    candidates = sorted(name for name in candidates if not name.startswith(_OUTPUT_PREFIX))
    if len(candidates) == 1 and not is_explicit:
        if topic:
            logger.info("Using %s, the only %s topic", candidates[0], description)
        return candidates[0]
    if not candidates:
        suffix = f" {topic}, nor any other" if topic else ""
        raise DinoDepthError(f"{bag.path} has no {description} topic{suffix}")
    cause = f"no {description} topic {topic}" if topic else f"several {description} topics"
    raise DinoDepthError(f"{bag.path} has {cause}; choose with {option}: {', '.join(candidates)}")
