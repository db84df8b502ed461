"""The directory of an unfinished training run: its checkpoint and its TensorBoard events."""

import fcntl
import os
import pickle
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import stage_output

FORMAT_VERSION = 2
TENSORBOARD_DIRECTORY = "curves"


class RunDirectory:
    def __init__(self, directory: Path, options: Mapping[str, str]) -> None:
        """A checkpoint resumes only with the `options` that it was saved with."""
        self._directory, self._options = directory, dict(options)
        self._checkpoint_path = directory / "checkpoint.pt"
        self.tensorboard_directory = directory / TENSORBOARD_DIRECTORY

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not (path := self._checkpoint_path).exists():
            return None
        hint = f"remove {self._directory} to restart"
        try:
            checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        except (EOFError, KeyError, OSError, RuntimeError, pickle.UnpicklingError):
            raise DinoDepthError(f"{path} is corrupt: {hint}") from None
        if (version := checkpoint["format_version"]) != FORMAT_VERSION:
            raise DinoDepthError(
                f"{path} has format version {version}, not {FORMAT_VERSION}: resume it with the "
                f"release that wrote it, or {hint}"
            )
        for name, value in checkpoint["options"].items():
            if self._options.get(name) != value:
                raise DinoDepthError(
                    f"{self._directory} holds an unfinished run with {name} {value}, not "
                    f"{self._options.get(name)}: repeat its command to resume it, or {hint}"
                )
        return checkpoint

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        with stage_output(self._checkpoint_path) as path, path.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, "options": self._options, **state}, file)
            file.flush()
            os.fsync(file.fileno())  # before the rename, or a power failure could lose both

    def remove_files(self) -> None:
        """Remove only the files that training wrote."""
        self._checkpoint_path.unlink(missing_ok=True)
        for directory in (self.tensorboard_directory, *self._directory.glob(".partial-*")):
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def open_run_directory(
    output_directory: Path, options: Mapping[str, str]
) -> Iterator[RunDirectory]:
    """Create and lock `output_directory`.training. Remove it on exit if it is empty."""
    directory = output_directory.with_name(f"{output_directory.name}.training")
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DinoDepthError(f"another process is training {output_directory}") from None
        try:
            yield RunDirectory(directory, options)
        finally:
            with suppress(OSError):
                directory.rmdir()
