import logging
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from dinodepth_ros.core.errors import DinoDepthError, EngineError
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.inference import session as network_module
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.backends.cpu_backend import CpuBackend
from dinodepth_ros.inference.backends.tensorrt_engine import get_or_build_engine
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.inference.validation import validate_backend
from dinodepth_ros.models.architectures.depth_networks import MixedPrecisionWrapper
from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.models.cache import get_cache_directory
from dinodepth_ros.models.registry import open_model

SIZE = (378, 280)
no_gpu = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine with no GPU")


@pytest.fixture(scope="module")
def inputs(lite):
    return lite.spec.prepare_inputs(SimulatedDrive().render_frame(0)[0])


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("fp16", 5e-3), ("int8", 0.04)])
def test_each_graph_matches_torch(lite, inputs, precision, limit):
    inverse_depth, *others = load_network(lite, SIZE)(torch.from_numpy(inputs["image"]))
    outputs = CpuBackend(ArtifactCache(lite, SIZE), precision).run(inputs)
    error = np.log(outputs["inverse_depth"] / inverse_depth.numpy())
    assert np.abs(error - np.median(error)).mean() < limit
    for name, expected in zip(("sky", "floor", "error"), others, strict=True):
        assert np.abs(outputs[name] - expected.numpy()).mean() < limit


def test_int8_quantizes_four_linear_layers_per_block(lite):
    operators = [
        node.op_type
        for node in onnx.load(ArtifactCache(lite, SIZE).get_or_export_graph("int8")).graph.node
    ]
    assert operators.count("MatMulInteger") == 4 * (max(lite.source.backbone.taps) + 1)


def test_fp16_keeps_the_residual_stream_and_the_norms_in_fp32(lite):
    nodes = onnx.load(ArtifactCache(lite, SIZE).get_or_export_graph("fp16")).graph.node
    producers = {node.output[0]: node.op_type for node in nodes}
    norms = [node for node in nodes if node.op_type == "LayerNormalization"]
    assert len(norms) > 24
    assert {producers[node.input[0]] for node in norms} <= {"Add", "Concat"}
    half_operators = {n.op_type for n in nodes if n.output[0].endswith("/half")}
    assert {"MatMul", "Softmax"} <= half_operators
    assert all(n.output[0].endswith("/half") for n in nodes if n.op_type in ("MatMul", "Softmax"))


def test_torch_fp16_passes_validation(lite):
    cache, network = ArtifactCache(lite, SIZE), MixedPrecisionWrapper(load_network(lite, SIZE))
    reference = cache.load_reference()
    outputs = [output.numpy() for output in network(torch.from_numpy(reference["image"]))]
    backend = SimpleNamespace(run=lambda _: dict(zip(list(reference)[1:], outputs, strict=True)))
    assert validate_backend(backend, reference, "fp16") > 0


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda o: o["inverse_depth"].__imul__(1.03),
        lambda o: o["inverse_depth"][0, 126:133, 70:77].__imul__(0.8),  # one patch
        lambda o: o["floor"].fill(0),
        lambda o: o.pop("sky"),
    ],
)
def test_validation_detects_small_errors(lite, corrupt):
    outputs = ArtifactCache(lite, SIZE).load_reference()
    corrupt(outputs)
    with pytest.raises(EngineError):
        validate_backend(
            SimpleNamespace(run=lambda _: outputs),
            ArtifactCache(lite, SIZE).load_reference(),
            "fp16",
        )


@pytest.mark.parametrize(("variant", "size_mb"), [("fp16", 45), ("fp32-unfused", 90)])
def test_tensorrt_builds_an_engine_once(lite, variant, size_mb):
    pytest.importorskip("tensorrt_rtx")
    engine = get_or_build_engine(ArtifactCache(lite, SIZE), variant, gpu_name=None)
    built_ns = engine.stat().st_mtime_ns
    assert size_mb < engine.stat().st_size / 1e6 < 1.7 * size_mb
    assert (
        get_or_build_engine(ArtifactCache(lite, SIZE), variant, gpu_name=None).stat().st_mtime_ns
        == built_ns
    )


def test_exported_model_accepts_only_similar_aspect_ratios(lite):
    spec = replace(lite.spec, exported_px=(SIZE, (448, 238)))
    assert spec.compute_input_size((1280, 1024)) == SIZE
    assert spec.compute_input_size((1920, 1080)) == (448, 238)
    with pytest.raises(DinoDepthError, match="--size 1242x375"):
        spec.compute_input_size((1242, 375))


@no_gpu
def test_auto_logs_why_it_selected_the_cpu(lite, inputs, caplog):
    with (
        caplog.at_level(logging.INFO, "dinodepth_ros"),
        closing(InferenceSession(lite, "auto")) as network,
    ):
        network.run(inputs)
    assert "Back end: cpu in int8 (tensorrt: no CUDA device" in caplog.text
    assert not network.status.fallback_error


@no_gpu
@pytest.mark.parametrize(("backend", "faulty"), [("auto", True), ("cpu", False)])
def test_unused_gpu_is_an_error_unless_cpu_is_requested(
    lite, inputs, tmp_path, monkeypatch, backend, faulty
):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(network_module, "GPU_DEVICE_FILES", (str(tmp_path / "nvidia*"),))
    with closing(InferenceSession(lite, backend)) as network:
        network.run(inputs)
    assert ("has a GPU" in network.status.fallback_error) == faulty


@no_gpu
@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_explicit_back_end_never_falls_back(lite, inputs, backend):
    with pytest.raises(DinoDepthError, match=f"backend {backend} cannot run here"):
        InferenceSession(lite, backend).run(inputs)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("head.safetensors", "cut short", "head.safetensors is corrupt"),
        ("model.json", "{", "model.json is corrupt"),
        ("model.json", '{"format_version": 5}', "format version 5"),
        ("model.json", '{"format_version": 2, "taps": [1]}', "it has no 'backbone'"),
    ],
)
def test_invalid_model_is_reported_and_not_cached(
    lite, tmp_path, monkeypatch, file, content, message
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directory = shutil.copytree(lite.source.head_path.parent, tmp_path / "model")
    (directory / file).write_text(content)
    with pytest.raises(DinoDepthError, match=message):
        ArtifactCache(open_model(str(directory)), SIZE).get_or_export_graph("int8")
    assert not list(get_cache_directory().glob("*/[!.]*"))
