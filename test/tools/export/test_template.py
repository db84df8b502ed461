import json
import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.model_files import create_fake_gpu_environment, run_cli
from support.portability import assert_explicit_attention

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.tools.export.execution import execute_with_numpy, execute_with_onnxruntime
from dinodepth_ros.tools.export.reference_image import REFERENCE_IMAGE_PATH, load_reference_image
from dinodepth_ros.tools.export.template import (
    TEMPLATE_PATH,
    instantiate_template,
    matches_template,
)


def assert_matches_torch(model, size_px, execute):
    image = load_reference_image(size_px)
    (outputs,) = execute(instantiate_template(model.source, size_px), [image])
    expected_outputs = load_network(model, size_px)(torch.from_numpy(image))
    for output, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(output, expected.numpy(), rtol=3e-4, atol=3e-4, strict=True)


def copy_with_head(model, directory, transform):
    shutil.copytree(model.source.head_path.parent, directory)
    save_file(transform(load_file(model.source.head_path)), directory / "head.safetensors")
    return open_model(str(directory))


# The smallest input, a portrait one, and one wider than the backbone's 37 x 37 position table.
@pytest.mark.parametrize("size_px", [(28, 28), (126, 238), (588, 182)])
def test_template_equals_the_torch_module(lite, size_px):
    """On failure, run `python -m dinodepth_ros.tools.export.template_generation`."""
    assert_matches_torch(lite, size_px, execute_with_onnxruntime)


def test_numpy_executor_equals_torch_with_another_head(lite, tmp_path):
    rng = np.random.default_rng(0)
    model = copy_with_head(
        lite,
        tmp_path / "model",
        lambda head: {
            k: v * rng.uniform(0.9, 1.1, v.shape).astype(v.dtype) for k, v in head.items()
        },
    )
    assert_matches_torch(model, (154, 98), execute_with_numpy)


def test_template_has_explicit_attention_and_no_weights_or_paths():
    graph = onnx.load(TEMPLATE_PATH).graph
    assert_explicit_attention(graph)
    assert sum(np.prod(tensor.dims) for tensor in graph.initializer) < 5000
    assert b".py" not in TEMPLATE_PATH.read_bytes()


def test_released_model_directory_uses_the_template(data):
    assert matches_template(open_model(str(data / "released" / "model")).source)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda head: head | {"norm.bias": head["norm.bias"][:5]}, r"\(5,\), expected \(192,\)"),
        (lambda head: head | {"extra": head["norm.bias"]}, r"extra has shape \(192,\), expected"),
        (lambda head: {k: v for k, v in head.items() if k != "norm.bias"}, "norm.bias has shape"),
    ],
)
def test_mismatched_head_is_rejected(lite, tmp_path, transform, message):
    model = copy_with_head(lite, tmp_path / "model", transform)
    with pytest.raises(DinoDepthError, match=rf"head\.safetensors is corrupt.*{message}"):
        instantiate_template(model.source, (28, 28))


def hide_modules(directory, *names):
    """Return an environment in which no process can import `names`."""
    for name in names:
        error = f'ModuleNotFoundError("No module named {name!r}", name={name!r})'
        (directory / f"{name}.py").write_text(f"raise {error}\n")
    return {"PYTHONPATH": str(directory), "XDG_CACHE_HOME": str(directory / "cache")}


@pytest.fixture
def small_model(lite, tmp_path):
    directory = shutil.copytree(lite.source.head_path.parent, tmp_path / "model")
    manifest = directory / "model.json"
    manifest.write_text(manifest.read_text().replace('"patches": 540', '"patches": 48'))
    return directory


def test_first_start_needs_no_torch(small_model, tmp_path):
    status, output = run_cli(
        *("predict", REFERENCE_IMAGE_PATH, tmp_path / "depth.png"),
        *("--set", f"model={small_model}", "--set", "backend=cpu"),
        **hide_modules(tmp_path, "torch"),
    )
    assert status == 0, output
    assert "Back end: cpu in int8" in output
    assert np.ptp(cv2.imread(str(tmp_path / "depth.png"))) > 100


def test_first_start_on_a_jetson_needs_no_torch_or_onnxruntime(small_model, tmp_path):
    status, output = run_cli(
        *("predict", REFERENCE_IMAGE_PATH, tmp_path / "depth.png", "--set", f"model={small_model}"),
        **create_fake_gpu_environment(),
        STAND_IN_BARE="torch onnxruntime",
        XDG_CACHE_HOME=str(tmp_path / "cache"),
    )
    assert status == 0, output
    assert "Back end: tensorrt in fp16" in output


def test_model_that_needs_torch_names_the_extra(small_model, tmp_path):
    manifest = small_model / "model.json"
    manifest.write_text(manifest.read_text().replace("11\n", "10\n"))  # another last tap
    status, output = run_cli(
        *("predict", REFERENCE_IMAGE_PATH, tmp_path / "depth.png", "--set", f"model={small_model}"),
        **hide_modules(tmp_path, "torch"),
    )
    assert status == 1
    assert "cannot import torch" in output.splitlines()[-1]
    assert "`export` extra" in output.splitlines()[-1]


@pytest.mark.slow
def test_traced_graph_quantizes_only_the_backbone_blocks(small_model):
    manifest = small_model / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"taps": [0, 1, 2, 3]}))
    model = open_model(str(small_model))
    assert not matches_template(model.source)
    graph = onnx.load(ArtifactCache(model, (112, 84)).get_or_export_graph("int8")).graph
    assert [node.op_type for node in graph.node].count("MatMulInteger") == 4 * 4
    assert_explicit_attention(graph)
