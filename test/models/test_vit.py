import pytest
import torch
from safetensors.torch import load_file
from support.model_files import create_dinov3_model
from transformers import Dinov2Config, Dinov2Model

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.models.architectures.depth_networks import standardize_features, to_unit_range
from dinodepth_ros.models.architectures.vit import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    VisionTransformer,
    convert_vit_checkpoint,
)
from dinodepth_ros.models.hub import fetch_file
from dinodepth_ros.models.model import BackboneSource

DINOV2_SMALL_CONFIG = {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "image_size": 518,
    "patch_size": 14,
}
SIZE_PX = (224, 112)


@pytest.fixture(scope="module")
def image():
    return torch.from_numpy(SimulatedDrive(size_px=SIZE_PX).render_frame(0)[0][None])


def normalize_image(image):
    pixels = (image / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    return pixels.permute(0, 3, 1, 2)


def test_dinov2_matches_the_transformers_implementation(image):
    weights = load_file(
        fetch_file(BackboneSource.name, "model.safetensors", BackboneSource.revision)
    )
    reference = Dinov2Model.from_pretrained(
        None, config=Dinov2Config(**DINOV2_SMALL_CONFIG), state_dict=weights
    )
    with torch.no_grad():
        hidden = reference(normalize_image(image), output_hidden_states=True).hidden_states
    actual = VisionTransformer(convert_vit_checkpoint(weights), taps=(2, 11), size_px=SIZE_PX)(
        to_unit_range(image)
    )
    expected = standardize_features([hidden[3], hidden[12]])
    torch.testing.assert_close(standardize_features(actual), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("layout", ["facebook", "timm"])
@pytest.mark.parametrize("imagenet", [True, False])
def test_dinov3_matches_the_transformers_implementation(image, tmp_path, layout, imagenet):
    reference, weights = create_dinov3_model(blocks=3)
    if layout == "facebook":
        reference.save_pretrained(tmp_path)
        weights = load_file(tmp_path / "model.safetensors")
    pixels = normalize_image(image) if imagenet else image.permute(0, 3, 1, 2) / 255
    expected = reference(pixels).last_hidden_state
    backbone = VisionTransformer(
        convert_vit_checkpoint(weights), taps=(2,), size_px=SIZE_PX, imagenet_normalization=imagenet
    )
    actual = backbone.final_norm(backbone(to_unit_range(image))[0])
    torch.testing.assert_close(actual, expected[:, [0, *range(5, 103)]], atol=1e-4, rtol=0)


def test_backbone_with_unknown_layers_is_rejected():
    with pytest.raises(DinoDepthError, match=r"it has layer\.0\.mlp\.gate_proj"):
        convert_vit_checkpoint({"layer.0.mlp.gate_proj.weight": torch.ones(1)})
