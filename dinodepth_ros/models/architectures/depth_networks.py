"""Backbones and heads as complete networks, from (B, H, W, 3) uint8 RGB to (B, h, w) maps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.models.architectures.ground_flattening import flatten_ground
from dinodepth_ros.models.architectures.lite_head import NOMINAL_RELATIVE_ERROR
from dinodepth_ros.models.architectures.sdt_head import SdtHead
from dinodepth_ros.models.architectures.vit import VisionTransformer

ACTIVATIONS = {  # in descending prior probability
    "relu": nn.ReLU(),
    "none": nn.Identity(),
    "softplus": nn.Softplus(),
    "sigmoid": nn.Sigmoid(),
}


def to_unit_range(image: Tensor) -> Tensor:
    """Convert uint8 pixels to floats in [-1, 1]."""
    return image.to(torch.float32) / 127.5 - 1


def standardize_features(features: Sequence[Tensor]) -> list[Tensor]:
    return [functional.layer_norm(tokens, tokens.shape[-1:]) for tokens in features]


def decode_head_output(output: Tensor) -> tuple[Tensor, ...]:
    """Map a head's (B, 4, h, w) logs and logits to inverse depth, sky, ground and error."""
    log_inverse_depth, sky, ground, error = output.float().unbind(1)
    ground = ground.sigmoid()
    inverse_depth = flatten_ground(log_inverse_depth.exp()[:, None], ground[:, None])[:, 0]
    return inverse_depth, sky.sigmoid(), ground, NOMINAL_RELATIVE_ERROR * error.exp()


class LiteNet(nn.Module):
    """A frozen backbone with any head that predicts the maps of `LiteHead`."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return inverse depth, sky, ground and error, at half resolution."""
        image = to_unit_range(image)
        return decode_head_output(self.head(standardize_features(self.backbone(image)), image))


@dataclass(frozen=True)
class SdtHyperparameters:
    """What an SDT checkpoint's shapes do not determine. The defaults are the most probable."""

    groups: int = 32  # of GroupNorm
    final_norm: bool = True  # whether the backbone's final norm is applied to each tap
    imagenet: bool = True  # whether the image is normalized with ImageNet statistics
    activation: str = "relu"


class SdtNet(nn.Module):
    def __init__(
        self, backbone: VisionTransformer, head: SdtHead, hyperparameters: SdtHyperparameters
    ) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.tap_norm = backbone.final_norm if hyperparameters.final_norm else nn.Identity()
        self.activation = ACTIVATIONS[hyperparameters.activation]

    def extract_features(self, image: Tensor) -> list[Tensor]:
        return [self.tap_norm(tokens) for tokens in self.backbone(to_unit_range(image))]

    def forward(self, image: Tensor) -> tuple[Tensor]:
        disparity = self.head(self.extract_features(image), self.backbone.rows)
        return (self.activation(disparity.float()),)


class TransformersNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        """`mean` and `std` are in [0, 255]."""
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, image: Tensor) -> tuple[Tensor]:
        pixels = ((image.to(torch.float32) - self.mean) / self.std).permute(0, 3, 1, 2)
        return (self.model(pixel_values=pixels).predicted_depth.float(),)


class MixedPrecisionWrapper(nn.Module):
    """Runs a network's matrix products and convolutions in FP16, and the rest in FP32."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        for layer in network.modules():
            if isinstance(layer, nn.Linear):  # otherwise each run casts the weights
                layer.half()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(image.device.type, torch.float16):
            outputs: tuple[Tensor, ...] = self.network(image)
        return outputs
