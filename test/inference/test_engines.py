"""Engine validation and recovery, through the command line, with a fake GPU."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from support.model_files import create_fake_gpu_environment, run_cli, save_small_onnx

from dinodepth_ros.models.cache import compute_sha256, get_checksum_path
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.tools.export.exporter import export_artifacts

EXPORT_MODULES = "torch onnx onnxruntime onnxscript safetensors huggingface_hub scipy"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    export_artifacts(model := open_model(str(save_small_onnx(tmp_path))), (64, 48), "fp16")
    return model


@pytest.fixture
def predict(model, tmp_path):
    """Returns the status, the output, the engines built and the image."""
    rng, count = np.random.default_rng(0), iter(range(99))
    cv2.imwrite(str(tmp_path / "glare.png"), rng.integers(210, 256, (48, 64, 3), np.uint8))

    def run(*options, name=model.name, hidden_modules="", **settings):
        out = tmp_path / f"{next(count)}.png"
        (log := out.with_suffix(".log")).touch()
        command = "predict", tmp_path / "glare.png", out, "--set", f"model={name}", *options
        status, output = run_cli(
            *command,
            **create_fake_gpu_environment(log=str(log), **settings),
            STAND_IN_BARE=hidden_modules,
        )
        return status, output, log.read_text().split(), None if status else cv2.imread(str(out))

    return run


@pytest.mark.parametrize(
    ("faults", "used", "cause"),
    [
        ({"fp16": "nan"}, "tensorrt in fp32 ", "is NaN or infinite"),
        (
            dict.fromkeys(["fp16", "fp32"], "nan in glare"),
            "tensorrt in fp32-unfused",
            "is NaN or infinite",
        ),
        ({"fp16": "crash", "fp32": "wrong"}, "tensorrt in fp32-unfused", "crashed"),
        (dict.fromkeys(["fp16", "fp32", "fp32-unfused"], "wrong"), "cpu in fp32", "differs from"),
    ],
)
def test_invalid_engine_is_replaced_and_logged(predict, faults, used, cause):
    status, output, _, image = predict(**faults)
    assert status == 0
    assert all(f"The tensorrt engine in {build} is rejected" in output for build in faults)
    assert cause in output
    assert output.rpartition("Back end: ")[2].startswith(used)
    assert (image == predict("--set", "backend=cpu")[3]).all()


def test_explicit_back_end_without_a_valid_engine_fails(predict):
    faults = dict.fromkeys(["fp16", "fp32", "fp32-unfused"], "wrong")
    status, output, *_ = predict("--set", "backend=tensorrt", **faults)
    assert status == 1
    assert "backend tensorrt cannot run here" in output.splitlines()[-1]


def test_failed_build_is_not_repeated(predict):
    assert predict(fp16="refusal")[2] == ["fp16", "fp32"]
    _, output, built, _ = predict()
    assert not built
    assert ".failed to try again" in output


def test_export_succeeds_despite_invalid_engines(model, tmp_path):
    faults = create_fake_gpu_environment(**dict.fromkeys(["fp16", "fp32", "fp32-unfused"], "wrong"))
    assert run_cli("export", model.name, tmp_path / "made", **faults)[0] == 0
    assert {path.suffix for path in (tmp_path / "made").iterdir()} == {
        ".json",
        ".npz",
        ".onnx",
        ".sha256",
    }


def test_concurrent_processes_build_one_engine(predict):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: predict(build_s=3), range(2))
    assert (first[0], second[0], first[2] + second[2]) == (0, 0, ["fp16"])
    assert "Another process is creating" in first[1] + second[1]
    _, output, built, _ = predict()
    assert not built
    assert "Back end: tensorrt in fp16" in output


def test_engine_is_rebuilt_for_another_tensorrt_version(predict):
    assert predict()[2] == predict(version="10.7.0")[2] == ["fp16"]


@pytest.mark.parametrize("pattern", ["*.engine", "*fp16.onnx", "*.npz", "unloadable"])
def test_corrupt_artifact_is_regenerated(model, predict, pattern):
    before = predict()[3]
    (path,) = model.cache_directory.glob(pattern.replace("unloadable", "*.engine"))
    path.write_bytes(b"\0" + path.read_bytes()[1:])
    if pattern == "unloadable":
        get_checksum_path(path).write_text(compute_sha256(path))
    status, output, built, after = predict()
    assert (status, built) == (0, ["fp16"] * (path.suffix == ".engine"))
    assert ("is corrupt" in output) == (pattern != "unloadable")
    assert "Back end: tensorrt in fp16" in output
    assert (after == before).all()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_exported_directory_needs_no_torch_onnx_runtime_or_hub(model, predict, tmp_path, on_gpu):
    assert (
        run_cli(
            "export",
            model.name,
            tmp_path / "made",
            **create_fake_gpu_environment() if on_gpu else {},
        )[0]
        == 0
    )
    directory = shutil.move(tmp_path / "made", tmp_path / "robot")
    shutil.rmtree(tmp_path / "cache")
    assert (
        "onnx" in predict(hidden_modules=EXPORT_MODULES)[1].splitlines()[-1]
    )  # so they are hidden
    status, output, built, _ = predict(name=directory, hidden_modules=EXPORT_MODULES)
    assert (status, built) == (0, [] if on_gpu else ["fp16"])
    assert "Back end: tensorrt in fp16" in output

    (directory / "64x48-reference.npz").write_text("cut short")
    status, output, *_ = predict(name=directory, hidden_modules=EXPORT_MODULES)
    assert status == 1
    assert "copy the whole directory again" in output.splitlines()[-1]
