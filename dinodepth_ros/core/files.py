"""User path expansion and atomic writes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dinodepth_ros.core.errors import DinoDepthError


def expand_user_path(name: str | Path) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave an unknown `~user` unchanged."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same name, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
        temporary_path, backup = Path(directory, path.name), Path(directory, f"{path.name}.backup")
        yield temporary_path
        try:
            if temporary_path.is_dir() and path.is_dir():  # renaming cannot overwrite a directory
                path.rename(backup)
            temporary_path.replace(path)
        finally:
            if os.path.lexists(backup) and not os.path.lexists(path):
                backup.rename(path)


def require_unused_path(path: Path) -> None:
    if os.path.lexists(path):
        raise DinoDepthError(f"{path} already exists: choose another name, or remove it first")


@contextmanager
def create_output(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Like `stage_output`, but raise if `path` exists, unless `overwrite` is set."""
    if not overwrite:
        require_unused_path(path)
    with stage_output(path) as temporary_path:
        yield temporary_path
        if not overwrite:
            require_unused_path(path)  # another process may have created it meanwhile


def write_file_durably(path: Path, content: bytes) -> None:
    """After a power loss, `path` has either its previous content or `content`."""
    temporary_path = path.with_name(f".{path.name}.partial")
    with temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, if its file system supports that."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
