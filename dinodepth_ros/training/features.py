"""Feature extraction with the frozen backbone, at any image size."""

import copy
from functools import lru_cache

import torch
from torch import Tensor, nn

from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.architectures.depth_networks import standardize_features, to_unit_range
from dinodepth_ros.models.architectures.loading import FrozenEncoder
from dinodepth_ros.models.architectures.resnet import ResNet
from dinodepth_ros.models.architectures.vit import VisionTransformer
from dinodepth_ros.models.model import BackboneSource

MAX_CACHED_BACKBONES = 16

Backbone = VisionTransformer | ResNet


class FeatureExtractor:
    def __init__(self, source: BackboneSource, device: torch.device, head_type: str) -> None:
        self.device, self.encoder = device, FrozenEncoder(source, head_type)
        self._get_backbone = lru_cache(MAX_CACHED_BACKBONES)(self._build_backbone)

    def __call__(self, image: Tensor, *, quantized: bool = False) -> list[Tensor]:
        """Map (B, H, W, 3) uint8 images to FP16 feature maps."""
        backbone = self._get_backbone((image.shape[2], image.shape[1]), quantized)
        with create_autocast_context(self.device):
            return [maps.half() for maps in standardize_features(backbone(to_unit_range(image)))]

    def _build_backbone(self, size_px: Size, quantized: bool) -> Backbone:
        backbone = self.encoder.build_backbone(size_px)
        return (_simulate_int8_quantization(backbone) if quantized else backbone).to(self.device)


def create_autocast_context(device: torch.device) -> torch.autocast:
    """Enable bfloat16 mixed precision if `device` supports it natively."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)


def _simulate_int8_quantization(backbone: Backbone) -> Backbone:
    """Return a copy with fake quantization that matches the CPU backend's INT8 graph."""

    def quantize_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        (x,) = inputs
        scale = (x.amax((1, 2), keepdim=True) - x.amin((1, 2), keepdim=True).clamp(max=0)) / 255
        return (x / scale).round() * scale

    backbone = copy.deepcopy(backbone)
    for layer in backbone.blocks.modules():
        if isinstance(layer, nn.Linear):
            scale = (layer.weight.abs().amax(1, keepdim=True) / 64).clamp(min=1e-7)
            layer.weight.copy_((layer.weight / scale).round() * scale)
            layer.register_forward_pre_hook(quantize_input)
    return backbone
