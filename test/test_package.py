import fnmatch
import os
import re
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from support.costmap import load_ros_parameters

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.ros.encoding import get_output_types

ROOT = Path(__file__).parents[1]


DESKTOP_KERNEL = "6.8.0-51-generic"
JETSON_KERNELS = [  # with the Python version and the major CUDA version of each
    ("5.15.148-tegra", "3.10", 12),
    ("5.15.148-rt-tegra", "3.10", 12),
    ("6.8.12-tegra", "3.12", 13),
    ("6.8.12-1021-tegra", "3.12", 13),
    ("6.8.12-l4t-r38.2.1-1009.9", "3.12", 13),
]


def copy_checkout(directory):
    leave_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "install", "log")
    return shutil.copytree(ROOT, directory / "src" / "dinodepth_ros", ignore=leave_out)


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path)


@pytest.fixture(scope="module")
def built_wheel(tmp_path_factory):
    """Yield the open wheel, and the names of the package's files in its source tree."""
    checkout = copy_checkout(directory := tmp_path_factory.mktemp("wheel"))
    for name in ("tools/page.html", "tools/static/page.js", "page.css"):
        (file := checkout / "dinodepth_ros" / name).parent.mkdir(exist_ok=True)
        file.touch()
    files = {str(f.relative_to(checkout)) for f in checkout.glob("dinodepth_ros/**/*.*")}
    command = ["-m", "pip", "wheel", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, *command, "-w", directory, checkout], check=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        yield wheel, files


@pytest.fixture(scope="module")
def requirements(built_wheel):
    wheel, _ = built_wheel
    metadata = message_from_bytes(wheel.read(*fnmatch.filter(wheel.namelist(), "*/METADATA")))
    return metadata.get_all("Requires-Dist")


def select_requirements(requirements, kernel=DESKTOP_KERNEL, python_version="3.14", extra=""):
    """Return the allowed versions by package name, for the requirements whose markers hold."""
    environment = {"platform_release": kernel, "python_version": python_version, "extra": extra}
    specifiers = {}
    for item in map(Requirement, requirements):
        if not item.marker or item.marker.evaluate(environment):
            specifiers[item.name] = item.specifier & specifiers.get(item.name, "")
    return specifiers


def test_wheel_contains_every_package_file(built_wheel):
    wheel, files = built_wheel
    assert wheel.getinfo("dinodepth_ros/models/lite/head.safetensors").file_size < 5e6
    assert files - set(wheel.namelist()) == set()


def test_only_extras_require_torch(requirements):
    base, export, train = (
        select_requirements(requirements, extra=extra).keys() for extra in ("", "export", "train")
    )
    assert {"onnx", "onnxruntime", "onnxscript"} <= base
    assert export - base == {"torch", "transformers"}
    assert train - base == {"h5py", "pyarrow", "tensorboard", "torch", "transformers"}


@pytest.mark.parametrize(("kernel", "python_version", "cuda_major"), JETSON_KERNELS)
@pytest.mark.parametrize("extra", ["", "export", "gpu", "test", "train"])
def test_jetson_requirements(requirements, kernel, python_version, cuda_major, extra):
    selected = select_requirements(requirements, kernel, python_version, extra)
    assert not {"torch", "onnxruntime", "tensorrt"} & selected.keys()
    assert {"onnx", "onnxscript"} <= selected.keys()
    assert max(selected["cuda-bindings"].filter(["12.9", "13.2"])).startswith(str(cuda_major))


@pytest.mark.parametrize(
    ("python_version", "ros_numpy_version"),
    [("3.10", "1.21.5"), ("3.12", "1.26.4"), ("3.14", "2.3.5")],
)
def test_ros_workspace_keeps_its_major_numpy_version(
    requirements, python_version, ros_numpy_version
):
    lines = (ROOT / "ros-constraints.txt").read_text().splitlines()
    constraints = [line for line in lines if not line.startswith("#")]
    selected = select_requirements(
        requirements + constraints, python_version=python_version, extra="train"
    )
    has_numpy_2 = ros_numpy_version.startswith("2")
    assert ros_numpy_version in selected["numpy"]
    assert ("2.0" in selected["numpy"]) == has_numpy_2
    assert ("26.0" in selected["pyarrow"]) == has_numpy_2


def test_inference_leaves_no_telemetry_store(network, recording):
    network.run(network.model.spec.prepare_inputs(next(iter(recording.images.values()))))
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).glob("Microsoft*"))


def test_colcon_installs_what_ros2_launch_looks_for(checkout, tmp_path):
    pytest.importorskip("colcon_ros")
    subprocess.run([sys.executable, "-m", "colcon", "build"], cwd=tmp_path, check=True)
    prefix = tmp_path / "install" / "dinodepth_ros"
    for name in ("depth_node", "record_node"):
        assert os.access(prefix / "lib/dinodepth_ros" / name, os.X_OK)
    for file in (
        "ament_index/resource_index/packages/dinodepth_ros",
        "dinodepth_ros/launch/dinodepth.launch.py",
        "dinodepth_ros/config/dinodepth.rviz",
    ):
        assert (prefix / "share" / file).is_file()
    assert list(prefix.glob("**/models/lite/head.safetensors"))
    assert (prefix / "bin/dinodepth").read_text().startswith("#!/usr/bin/env python3")


def test_rig_costmap_repeats_the_camera_layer():
    one, rig = (
        load_ros_parameters(f"nav2{suffix}_costmap.yaml", "local_costmap", "local_costmap")
        for suffix in ("", "_rig")
    )
    published = get_output_types(Settings(image_topics=("/front/image", "/rear/image")))
    for name in ("front", "rear"):
        own = yaml.safe_dump(one["camera_layer"]).replace("/dinodepth/", f"/dinodepth/{name}/")
        assert rig[f"{name}_layer"] == yaml.safe_load(own)
        for source in ("marks", "beams"):
            assert rig[f"{name}_layer"][source]["topic"].replace("/dinodepth", "~") in published


def test_each_reported_problem_names_existing_tests():
    table = (ROOT / "test/reported_problems.md").read_text()
    sources = "".join(file.read_text() for file in ROOT.glob("test/**/*.py"))
    named = set(re.findall(r"`(test_\w+)`", table))
    assert len(named) > 20
    assert named - set(re.findall(r"def (\w+)", sources)) == set()
