import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def machine(tmp_path):
    """A checkout's scripts, and a PATH whose python3 is 3.15."""
    shutil.copytree(ROOT / "scripts", tmp_path / "checkout/scripts")
    shutil.copy(ROOT / ".python-version", tmp_path / "checkout")
    write_interpreter(tmp_path / "bin/python3", 15)
    for name in ("bash", "dirname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def write_executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_interpreter(path, minor_version, has_rclpy=False, has_venv=True):
    """Write a wrapper of this interpreter that reports another version and path."""
    setup = (
        f"import sys, sysconfig; sysconfig.get_config_vars(); sys.executable = '{path}'; "
        f"sys.version_info = (3, {minor_version}, 0); "
        f"sys.modules['rclpy'] = sys if {has_rclpy} else None; "
        f"sys.modules['ensurepip'] = sys if {has_venv} else None"
    )
    return write_executable(path, f'exec {sys.executable} -S -c "{setup}\n$2"')


def run_script(machine, name="find_python"):
    environment = {"PATH": str(machine / "bin"), "HOME": str(machine)}
    checkout = machine / "checkout"
    return subprocess.run(
        [checkout / "scripts" / name], env=environment, cwd=checkout, capture_output=True, text=True
    )


def test_the_newest_supported_interpreter_is_selected(machine):
    write_interpreter(machine / "bin/python3.10", 10)
    write_interpreter(machine / "bin/python3.15", 15)
    expected = write_interpreter(machine / "bin/python3.12", 12)
    assert run_script(machine).stdout == f"{expected}\n"


def test_a_pyenv_version_is_found_behind_a_failing_shim(machine):
    write_executable(machine / "bin/python3.14", "echo 'pyenv: command not found' >&2; exit 127")
    expected = write_interpreter(machine / ".pyenv/versions/3.14.8/bin/python3", 14)
    result = run_script(machine)
    assert (result.stdout, result.stderr) == (f"{expected}\n", "")


def test_the_interpreter_of_a_sourced_ros_takes_precedence(machine):
    write_interpreter(machine / "bin/python3.14", 14)
    expected = write_interpreter(machine / "bin/python3", 12, has_rclpy=True)
    assert run_script(machine).stdout == f"{expected}\n"


@pytest.mark.parametrize("script", ["find_python", "demo", "test"])
def test_one_line_names_the_interpreter_to_install(machine, script):
    write_interpreter(machine / "bin/python3.14", 14, has_venv=False)
    result = run_script(machine, script)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert "install Python 3.14" in line
    assert not (machine / "checkout/.venv").exists()
