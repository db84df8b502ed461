"""The settings as ROS parameters."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.exceptions import NameValidationException
from rclpy.node import Node
from rclpy.validate_topic_name import validate_topic_name

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings, parse_settings

logger = logging.getLogger(__name__)


def validate_topic_names(topics: Iterable[str], prefix: str = "") -> None:
    try:
        for topic in topics:
            validate_topic_name(topic)
    except NameValidationException as error:
        raise DinoDepthError(f"{prefix}{error}") from None


class NodeParameters:
    def __init__(self, node: Node) -> None:
        self._node, self._values = node, {}
        for setting in fields(Settings):
            default = setting.default
            if isinstance(default, tuple):
                default = list(default) or ""  # ROS has no type for an empty list
            # Dynamic typing, so that `max_range:=10` and a list for `mount` are accepted.
            descriptor = ParameterDescriptor(
                description=setting.metadata["help"],
                read_only=not setting.metadata.get("live"),
                dynamic_typing=True,
            )
            self._values[setting.name] = node.declare_parameter(
                setting.name, default, descriptor
            ).value
        # ROS ignores a name that no one declares, and a file may be shared with other nodes.
        for name in node._parameter_overrides.keys() - self._values.keys():
            for suggestion in get_close_matches(name, self._values, 1, 0.8):
                logger.warning("There is no parameter %s; did you mean %s?", name, suggestion)
        self.settings = self._parse_values(self._values)

    def add_change_callback(self, apply: Callable[[Settings], None]) -> None:
        """A change is refused, with the reason, if it is invalid or `apply` raises."""

        def on_set_parameters(parameters: list[Any]) -> SetParametersResult:
            values = self._values | {p.name: p.value for p in parameters if p.name in self._values}
            try:
                apply(settings := self._parse_values(values))
            except DinoDepthError as error:
                return SetParametersResult(successful=False, reason=str(error))
            self._values, self.settings = values, settings
            return SetParametersResult(successful=True)

        self._node.add_on_set_parameters_callback(on_set_parameters)

    def _parse_values(self, values: Mapping[str, Any]) -> Settings:
        # An empty list reads as None.
        settings = parse_settings({k: "" if v is None else v for k, v in values.items()})
        validate_topic_names(
            filter(None, (*settings.image_topics, settings.odom_topic, settings.range_topic))
        )
        # After remapping, so that camera_info follows the image.
        resolved = tuple(map(self._node.resolve_topic_name, settings.image_topics))
        return replace(settings, image_topics=resolved)
