"""A node's process: start, spin, and end with a clean exit or one message."""

import logging
import signal
import sys
from collections.abc import Callable
from typing import Any

import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.logging import get_logger

from dinodepth_ros.core.errors import DinoDepthError, format_error
from dinodepth_ros.ros.topics import NODE_NAME


class _RosLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # rclpy ties each call site to one severity.
        if record.levelno >= logging.ERROR:
            get_logger(NODE_NAME).error(self.format(record))
        elif record.levelno >= logging.WARNING:
            get_logger(NODE_NAME).warning(record.getMessage())
        else:
            get_logger(NODE_NAME).info(record.getMessage())


def run_node(create_node: Callable[[], Any]) -> int:
    try:
        rclpy.init()
    except RuntimeError as error:  # an unreadable parameter or parameter file
        print(f"{NODE_NAME}: {error}", file=sys.stderr)
        return 1
    logger = logging.getLogger("dinodepth_ros")
    logger.setLevel(logging.INFO)
    logger.addHandler(_RosLogHandler())
    node = None
    try:
        node = create_node()
        node.spin()
    except (KeyboardInterrupt, ExternalShutdownException):
        pass
    except Exception as error:
        if not rclpy.ok():  # a signal closed the context under a running callback
            return 0
        if not isinstance(error, DinoDepthError | OSError | ImportError):
            raise
        print(f"{NODE_NAME}: {format_error(error)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal and launch may each send one
        if node is not None:
            node.destroy_node()
        rclpy.try_shutdown()
    return 0
