"""A frozen ImageNet ResNet (He et al., 2016): `transformers`' model, from a timm checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dinodepth_ros.models.architectures.vit import IMAGENET_MEAN, IMAGENET_STD

_STAGES = "layer1", "layer2", "layer3", "layer4"
_KEY_REPLACEMENTS: dict[str, Any] = {  # from timm's and torchvision's names to transformers'
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def is_resnet(weights: Mapping[str, Tensor]) -> bool:
    return "layer4.0.conv1.weight" in weights


def get_stage_widths(weights: Mapping[str, Tensor]) -> list[int]:
    last_conv = "conv3" if "layer1.0.conv3.weight" in weights else "conv2"
    return [len(weights[f"{stage}.0.{last_conv}.weight"]) for stage in _STAGES]


class ResNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        from transformers import ResNetConfig, ResNetModel  # a slow import, which ViTs do not need

        super().__init__()
        self.register_buffer("mean", 2 * torch.tensor(IMAGENET_MEAN) - 1)
        self.register_buffer("std", 2 * torch.tensor(IMAGENET_STD))
        blocks = [key.partition(".")[0] for key in weights if key.endswith(".conv1.weight")]
        config = ResNetConfig(
            embedding_size=len(weights["conv1.weight"]),
            hidden_sizes=get_stage_widths(weights),
            depths=[blocks.count(stage) for stage in _STAGES],
            layer_type="bottleneck" if "layer1.0.conv3.weight" in weights else "basic",
        )
        state = {key: tensor for key, tensor in weights.items() if not key.startswith("fc.")}
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
        with torch.random.fork_rng(devices=()):  # initialization must not advance training's RNG
            model = ResNetModel(config).eval().requires_grad_(False)
        model.load_state_dict(state)
        self.stem, self.blocks = model.embedder, model.encoder.stages

    def forward(self, image: Tensor) -> list[Tensor]:
        """Map (B, H, W, 3) RGB in [-1, 1] to (B, h, w, C) at strides 4, 8, 16 and 32."""
        grid, features = self.stem(((image - self.mean) / self.std).permute(0, 3, 1, 2)), []
        for stage in self.blocks:
            grid = stage(grid)
            features.append(grid.permute(0, 2, 3, 1))
        return features
