"""Creates recording directories, and enforces `record_max_gb` and a minimum of free disk space."""

import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import sync_directory

MIN_FREE_BYTES = 10**9
FINALIZATION_BYTES = 10**6  # reserved for the open file's index and the metadata files
_PREFIX = "recording_"


class QuotaExceededError(DinoDepthError):
    """`record_max_gb` is reached, or the disk is nearly full."""


class DiskQuota:
    def __init__(self, root: Path, max_gb: float) -> None:
        self._root, self._max_gb = root, max_gb
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is a file" if root.is_file() else error.strerror
            raise DinoDepthError(f"cannot record into {root}: {cause}") from None
        if not os.access(root, os.W_OK | os.X_OK):
            raise DinoDepthError(f"cannot record into {root}: it is not writable")
        self.measure_usage()
        self.reserve_bytes(0)

    def create_recording_directory(self) -> Path:
        """Number the directories instead of dating them: a robot's clock may start from 1970."""
        suffixes = [path.name.removeprefix(_PREFIX) for path in self._root.glob(f"{_PREFIX}*")]
        for index in count(max(map(int, filter(str.isdecimal, suffixes)), default=0) + 1):
            with suppress(FileExistsError):  # created by a concurrent recorder
                (path := self._root / f"{_PREFIX}{index:03}").mkdir()
                break
        sync_directory(self._root)
        return path

    def measure_usage(self) -> None:
        """Call this when all reserved bytes are on disk. Other processes may be writing too."""
        self._used_bytes = FINALIZATION_BYTES
        for file in self._root.glob(f"{_PREFIX}*/*"):
            with suppress(OSError):  # moved concurrently
                self._used_bytes += file.stat().st_size
        self._free_bytes = shutil.disk_usage(self._root).free - FINALIZATION_BYTES

    def reserve_bytes(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        self._free_bytes -= size_bytes
        if self._used_bytes > self._max_gb * 1e9:
            raise QuotaExceededError(
                f"the recordings in {self._root} have reached record_max_gb, {self._max_gb:g}: "
                "move some elsewhere, or raise the limit"
            )
        if self._free_bytes < MIN_FREE_BYTES:
            raise QuotaExceededError(
                f"the disk of {self._root} has only {MIN_FREE_BYTES / 1e9:g} GB left: "
                "free some space, or record elsewhere"
            )
