import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.model_files import save_transformers_model
from support.portability import assert_portable

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.models.architectures.vit import IMAGENET_MEAN, IMAGENET_STD
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.tools.cli.main import main


@pytest.mark.parametrize(
    ("architecture", "output", "size_px"),
    [
        ("relative", "disparity", (112, 84)),
        ("metric", "metres", (112, 84)),
        ("dpt", "disparity", (96, 96)),
        ("dpt-dinov2", "metres", (112, 84)),
        pytest.param("glpn", "metres", (640, 480), marks=pytest.mark.slow),
        pytest.param("zoedepth", "metres", (160, 96), marks=pytest.mark.slow),
    ],
)
def test_each_architecture_exports_and_runs(
    architecture, output, size_px, tmp_path, drive_messages, write_bag, capsys
):
    reference_model = save_transformers_model(architecture, tmp_path / architecture)
    model = open_model(str(tmp_path / architecture))
    assert (model.spec.output, model.spec.compute_input_size((640, 480))) == (output, size_px)
    assert_portable(
        model, size_px, uses_sdpa=architecture != "glpn"
    )  # GLPN writes out its own attention

    reference = ArtifactCache(model, size_px).load_reference()
    pixels = reference["image"] / 255
    pixels = pixels if architecture == "glpn" else (pixels - IMAGENET_MEAN) / IMAGENET_STD
    expected = reference_model(
        torch.tensor(pixels).float().permute(0, 3, 1, 2)
    ).predicted_depth.numpy()
    assert np.abs(reference["prediction"] - expected).max() < 1e-3 * np.ptp(expected)

    source = write_bag(drive_messages[:30])
    assert main(["run", str(source), str(tmp_path / "out"), "--set", f"model={model.name}"]) == 0
    assert "4 frames" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("removed_key", "is_loadable"), [("layers.0.residual_layer1", True), ("conv2", False)]
)
def test_missing_weights_are_rejected_unless_they_are_unused(tmp_path, removed_key, is_loadable):
    save_transformers_model("relative", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    remaining = {key: tensor for key, tensor in weights.items() if removed_key not in key}
    assert len(remaining) < len(weights)
    save_file(remaining, tmp_path / "model.safetensors", {"format": "pt"})
    if is_loadable:
        network = load_network(open_model(str(tmp_path)), (56, 42))
        assert network(torch.zeros(1, 42, 56, 3))[0].isfinite().all()
    else:
        with pytest.raises(DinoDepthError, match=r"lack head\.conv2\.bias"):
            load_network(open_model(str(tmp_path)), (56, 42))


def test_truncated_checkpoint_is_reported(tmp_path):
    save_transformers_model("relative", tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:50_000])
    with pytest.raises(DinoDepthError, match="corrupt or truncated"):
        load_network(open_model(str(tmp_path)), (56, 42))


def test_pickled_weights_are_rejected(tmp_path):
    save_transformers_model("relative", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(DinoDepthError, match="safetensors"):
        load_network(open_model(str(tmp_path)), (56, 42))


def test_unsupported_model_type_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(DinoDepthError, match="has model_type bert"):
        open_model(str(tmp_path))
