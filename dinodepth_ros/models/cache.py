"""Checksummed cache files, written atomically by one process at a time."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from dinodepth_ros.core.errors import DinoDepthError

logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dinodepth"


def compute_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def get_checksum_path(path: Path) -> Path:
    """The checksum file is in the format of sha256sum."""
    return path.with_name(f"{path.name}.sha256")


def read_checksum(path: Path) -> str:
    """Return the digest that was recorded when `path` was written."""
    return get_checksum_path(path).read_text(errors="replace")[:64]


def has_valid_checksum(path: Path) -> bool:
    return (
        path.is_file()
        and get_checksum_path(path).is_file()
        and read_checksum(path) == compute_sha256(path)
    )


def get_or_create_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Return `path`. If it is missing or corrupt, first create it with `write(temporary_path)`."""
    if has_valid_checksum(path):
        return path
    from filelock import FileLock, Timeout  # a robot with a complete export does not need it

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        locked = lock.acquire(timeout=0)
    except Timeout:
        logger.info("Another process is creating %s", path.name)
        locked = lock.acquire()
    except OSError as error:
        raise DinoDepthError(f"cannot write the cache ({error}): set XDG_CACHE_HOME") from None
    with locked:
        if has_valid_checksum(path):
            return path
        if path.exists():
            logger.warning("%s is corrupt (checksum mismatch), and is regenerated", path)
        temporary_path = path.with_name(f".{path.name}.partial") / path.name
        temporary_path.parent.mkdir(exist_ok=True)  # a killed process may have left it
        try:
            write(temporary_path)
            checksum_path = get_checksum_path(temporary_path)
            checksum_path.write_text(f"{compute_sha256(temporary_path)}  {path.name}\n")
            checksum_path.replace(get_checksum_path(path))
            temporary_path.replace(path)
        finally:
            shutil.rmtree(temporary_path.parent)
    return path
