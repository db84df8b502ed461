import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.models.cache import get_or_create_file


def test_concurrent_caller_waits_for_the_lock_and_reuses_the_file(tmp_path, caplog):
    caplog.set_level(logging.INFO, "dinodepth_ros")
    path, futures = tmp_path / "artifact", []

    def write_during_contention(temporary_path):
        futures.append(executor.submit(get_or_create_file, path, lambda p: p.write_text("second")))
        deadline_s = time.monotonic() + 10
        while "Another process" not in caplog.text and time.monotonic() < deadline_s:
            time.sleep(0.01)
        temporary_path.write_text("first")

    with ThreadPoolExecutor() as executor:
        get_or_create_file(path, write_during_contention)
    assert "Another process" in caplog.text
    assert futures[0].result().read_text() == "first"


def test_unwritable_cache_names_the_environment_variable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DinoDepthError, match="set XDG_CACHE_HOME"):
        get_or_create_file(tmp_path / "file" / "artifact", lambda path: path.touch())
