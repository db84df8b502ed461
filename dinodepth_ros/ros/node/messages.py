"""rclpy's message classes and QoS, by name."""

import importlib
from array import array
from functools import cache
from typing import Any

import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile

LATCHED_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)


@cache
def get_message_class(type_name: str) -> Any:
    module, _, name = type_name.rpartition("/")
    return getattr(importlib.import_module(module.replace("/", ".")), name)


def create_ros_message(type_name: str, /, **fields: Any) -> Any:
    message = get_message_class(type_name)()
    for name, value in fields.items():
        default = getattr(message, name)
        if isinstance(default, array):  # assigning would check the items one by one
            default.frombytes(np.ascontiguousarray(value, default.typecode).view("u1").data)
        elif isinstance(default, bytes):
            setattr(message, name, bytes([value]))
        else:
            setattr(message, name, value.tolist() if isinstance(value, np.ndarray) else value)
    return message
