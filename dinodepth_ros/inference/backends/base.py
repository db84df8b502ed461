"""The back end interface."""

from collections.abc import Mapping
from typing import Protocol

from dinodepth_ros.geometry.arrays import Array


class Backend(Protocol):
    """One model at one input size. Use it from one thread at a time."""

    @staticmethod
    def check_availability() -> None:
        """Raise BackendUnavailableError unless this machine has what the back end needs."""

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Take a batch of any number of images. Return outputs that the caller may keep."""

    def close(self) -> None: ...
