import platform

import pytest
from support.model_files import create_fake_gpu_environment, run_cli, save_small_onnx

from dinodepth_ros.core.dds import PROFILE_PATH, PROFILE_VARIABLES, get_profile_variable
from dinodepth_ros.core.errors import BackendUnavailableError
from dinodepth_ros.tools.doctor import inference, libraries, transport

OLD_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
NEW_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"


def test_doctor_builds_and_validates_an_engine(tmp_path):
    arguments = "doctor", "--set", f"model={save_small_onnx(tmp_path)}"
    status, output = run_cli(
        *arguments, **create_fake_gpu_environment(fp16="wrong"), XDG_CACHE_HOME=str(tmp_path)
    )
    assert status == 0
    assert "GPU: Stand-in GPU" in output
    assert "tensorrt in fp32 at 64x48: 0.00% from the reference" in output
    assert "rejected tensorrt fp16" in output
    assert "-Stand-in_GPU_1SM-tensorrt-10.3.0.engine" in output.splitlines()[-1]


@pytest.mark.slow
def test_always_invalid_tensorrt_is_a_fault(tmp_path):
    faults = create_fake_gpu_environment(**dict.fromkeys(["fp16", "fp32", "fp32-unfused"], "wrong"))
    arguments = "doctor", "--set", f"model={save_small_onnx(tmp_path)}"
    status, output = run_cli(*arguments, **faults, XDG_CACHE_HOME=str(tmp_path))
    assert status == 1
    assert "FAULT model" in output


@pytest.fixture
def _shadow_slow_imports(tmp_path):
    for name in ("torch", "transformers", "onnxscript"):
        (tmp_path / f"{name}.py").touch()


@pytest.mark.usefixtures("_shadow_slow_imports")
def test_crashing_library_is_a_fault(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    status, output = run_cli("doctor", PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert "FAULT onnxruntime: it crashes" in output
    assert "none can run here" in output


@pytest.mark.usefixtures("_shadow_slow_imports")
def test_broken_opencv_is_a_fault(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('built for another NumPy')")
    status, output = run_cli("doctor", PYTHONPATH=str(tmp_path))
    assert status == 1
    assert "FAULT cv2: ImportError: built for another NumPy" in output


def test_missing_library_has_a_suggested_fix(monkeypatch):
    monkeypatch.setattr(libraries, "LIBRARIES", ["absent"])
    monkeypatch.setattr(libraries, "get_install_hint", {"absent": "get it"}.get)
    _, result = libraries.check_libraries()
    assert (result.severity, result.description, result.suggested_fix) == (
        "note",
        "not installed",
        "get it",
    )


def test_library_with_a_missing_dependency_shows_the_cause(monkeypatch, tmp_path):
    (tmp_path / "onnx.py").write_text("import onnx_dependency")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(libraries, "LIBRARIES", ["onnx"])
    _, result = libraries.check_libraries()
    assert result.severity == "FAULT"
    assert "No module named 'onnx_dependency'" in result.description


@pytest.mark.parametrize("source", ["raise ModuleNotFoundError({!r})", "import os; os.abort()"])
def test_jetson_fixes_install_no_unsafe_wheel(monkeypatch, tmp_path, source):
    def reject_backend(name):
        raise BackendUnavailableError(name)

    module_names = ["onnxruntime", "torch"]
    for name in module_names:
        (tmp_path / f"{name}.py").write_text(source.format(f"No module named {name!r}"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(platform, "release", lambda: "5.15.148-tegra")
    monkeypatch.setattr(libraries, "LIBRARIES", module_names)
    monkeypatch.setattr(inference, "load_backend_class", reject_backend)
    _, *results = *libraries.check_libraries(), *inference.check_backends((), has_gpu=True)
    assert len(results) == 5
    for result in results:
        assert result.suggested_fix
        assert "pip install" not in result.suggested_fix
        assert "torch" not in result.suggested_fix or "NVIDIA's build" in result.suggested_fix


@pytest.mark.parametrize(
    ("distribution", "variable", "expected_variable"),
    [
        ("", NEW_VARIABLE, OLD_VARIABLE),
        ("humble", NEW_VARIABLE, OLD_VARIABLE),
        ("humble", OLD_VARIABLE, OLD_VARIABLE),
        ("jazzy", NEW_VARIABLE, OLD_VARIABLE),
        ("jazzy", OLD_VARIABLE, OLD_VARIABLE),
        ("kilted", NEW_VARIABLE, NEW_VARIABLE),
        ("kilted", OLD_VARIABLE, OLD_VARIABLE),
        ("lyrical", NEW_VARIABLE, NEW_VARIABLE),
        ("lyrical", OLD_VARIABLE, NEW_VARIABLE),
    ],
)
def test_profile_variable_depends_on_the_distribution(
    monkeypatch, distribution, variable, expected_variable
):
    for name in ("RMW_IMPLEMENTATION", *PROFILE_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ROS_DISTRO", distribution)
    monkeypatch.setenv(variable, str(PROFILE_PATH))
    result = transport.check_transport()
    if variable == expected_variable:
        assert "25.2 MB" in result.description
    else:
        assert result.severity == "note"
        assert variable in result.description
        assert result.suggested_fix.startswith(f"export {expected_variable}=")


@pytest.mark.parametrize(
    ("profile", "text"), [("", "0.5 MB"), (PROFILE_PATH, "25.2 MB"), ("/nowhere", "cannot read")]
)
def test_fast_dds_profiles(monkeypatch, profile, text):
    monkeypatch.delenv("RMW_IMPLEMENTATION", raising=False)
    monkeypatch.setenv(get_profile_variable(), str(profile))
    result = transport.check_transport()
    assert text in result.description
    assert (str(PROFILE_PATH) in result.suggested_fix) == (profile != PROFILE_PATH)


@pytest.mark.parametrize(("limit", "severity"), [(212992, "note"), (2**24, "ok")])
def test_cyclone_receive_buffer(monkeypatch, tmp_path, limit, severity):
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_cyclonedds_cpp")
    monkeypatch.setattr(transport, "RMEM_MAX_PATH", tmp_path / "limit")
    transport.RMEM_MAX_PATH.write_text(f"{limit}\n")
    assert transport.check_transport().severity == severity
