import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("is_mounted", [False, True])
def test_jetson_image_launches_the_mounted_model_or_lite(tmp_path, is_mounted):
    model_directory = tmp_path / "model"
    if is_mounted:
        model_directory.mkdir()
    (tmp_path / "ros2").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "ros2").chmod(0o755)
    instruction = (ROOT / "docker/Dockerfile.jetson").read_text().rpartition("\nCMD ")[2]
    command = json.loads(instruction.replace("/model", str(model_directory)))
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output(command, env=environment, text=True)
    expected_model = model_directory if is_mounted else "lite"
    assert output == f"launch dinodepth_ros dinodepth.launch.py model:={expected_model}\n"
