import platform
import sys

import pytest
from support.model_files import run_cli

from dinodepth_ros.core.dependencies import get_install_hint
from dinodepth_ros.core.errors import format_error


def make_missing_error(module_name):
    return ModuleNotFoundError(f"No module named {module_name!r}", name=module_name)


@pytest.mark.parametrize("module_name", ["torch", "tensorboard", "h5py", "pyarrow.parquet"])
def test_missing_training_library_names_its_extra(monkeypatch, module_name):
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-51-generic")
    message = format_error(make_missing_error(module_name))
    assert "'.[train]'" in message
    assert ("`export` extra" in message) == (module_name == "torch")


def test_failed_import_shows_its_cause_in_one_line_and_no_install_command():
    message = format_error(ImportError("pyarrow requires NumPy 2,\n  found 1.26.4"), "pyarrow")
    assert "cannot import pyarrow (pyarrow requires NumPy 2, found 1.26.4)" in message
    assert "pip install" not in message


@pytest.mark.parametrize("kernel", ["5.15.148-tegra", "6.8.12-l4t-r38.2.1-1009.9"])
@pytest.mark.parametrize("module_name", ["onnxruntime", "tensorrt", "torch"])
def test_jetson_hint_omits_incompatible_wheels(monkeypatch, kernel, module_name):
    monkeypatch.setattr(platform, "release", lambda: kernel)
    message = format_error(make_missing_error(module_name))
    assert "pip install" not in message
    assert "install it there" not in message


@pytest.mark.parametrize(("python_version", "cuda_major"), [((3, 10, 12), 12), ((3, 12, 3), 13)])
def test_cuda_bindings_hint_matches_the_jetpack(monkeypatch, python_version, cuda_major):
    with monkeypatch.context() as patch:
        patch.setattr(platform, "release", lambda: "5.15.148-tegra")
        patch.setattr(sys, "version_info", python_version)
        hint = get_install_hint("cuda.bindings")
    assert f"cuda-bindings=={cuda_major}.*" in hint


@pytest.mark.parametrize(
    ("command", "module_name"),
    [("train bag", "torch"), ("train bag", "tensorboard"), ("train-pose", "torch")],
)
def test_command_without_its_library_fails_in_one_line(tmp_path, command, module_name):
    (tmp_path / f"{module_name}.py").write_text(f"raise ModuleNotFoundError(name={module_name!r})")
    arguments = *command.split(), "--out", tmp_path / "output.npz"
    status, output = run_cli(*arguments, PYTHONPATH=str(tmp_path))
    assert (status, output.count("\n")) == (1, 1)
    assert f"cannot import {module_name}" in output
    assert "'.[train]'" in output
