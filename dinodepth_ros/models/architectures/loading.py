"""Builds the torch module of a model."""

from collections.abc import Collection

import torch
from torch import nn

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.architectures.depth_networks import LiteNet, TransformersNet
from dinodepth_ros.models.architectures.eigen_head import EigenHead
from dinodepth_ros.models.architectures.lite_head import LiteHead
from dinodepth_ros.models.architectures.planes_head import PlanesHead
from dinodepth_ros.models.architectures.resnet import ResNet, get_stage_widths, is_resnet
from dinodepth_ros.models.architectures.sdt_loading import load_sdt_network
from dinodepth_ros.models.architectures.vit import VisionTransformer
from dinodepth_ros.models.architectures.weights import load_backbone_weights, read_checkpoint
from dinodepth_ros.models.hub import translate_hub_errors
from dinodepth_ros.models.model import (
    COEFFICIENTS,
    DISTRIBUTION,
    EIGEN,
    LITE,
    MAX_WEIGHT_BYTES,
    BackboneSource,
    Model,
    SdtSource,
    TrainedHeadSource,
    TransformersSource,
)


def load_network(model: Model, size_px: Size) -> nn.Module:
    """Return a module from uint8 images to a tuple of the graph's outputs."""
    network: nn.Module
    if isinstance(source := model.source, TrainedHeadSource):
        encoder = FrozenEncoder(source.backbone, source.head_type)
        network = LiteNet(encoder.build_backbone(size_px), load_head(source, encoder))
    elif isinstance(source, SdtSource):
        network = load_sdt_network(model, source, size_px)
    else:
        assert isinstance(source, TransformersSource)
        network = _load_transformers_network(source, size_px)
    return network.eval().requires_grad_(False)


class FrozenEncoder:
    """A frozen backbone's weights, for any input size."""

    def __init__(self, source: BackboneSource, head_type: str = LITE) -> None:
        self._taps = source.taps
        self._weights = load_backbone_weights(source, allow_resnet=head_type != LITE)
        self.is_vit = not is_resnet(self._weights)
        if self.is_vit:
            self.feature_widths = [len(self._weights["embed.weight"])] * len(source.taps)
        else:
            self.feature_widths = get_stage_widths(self._weights)

    def build_backbone(self, size_px: Size) -> VisionTransformer | ResNet:
        if self.is_vit:
            return VisionTransformer(self._weights, taps=self._taps, size_px=size_px)
        return ResNet(self._weights)

    def build_head(self, head_type: str, disabled_parts: Collection[str] = ()) -> nn.Module:
        if head_type == LITE:
            return LiteHead(taps=len(self.feature_widths), feature_width=self.feature_widths[0])
        if head_type == EIGEN:
            return EigenHead(self.feature_widths[-1])
        return PlanesHead(
            self.feature_widths,
            has_vit_backbone=self.is_vit,
            use_coefficients=COEFFICIENTS not in disabled_parts,
            use_distribution=DISTRIBUTION not in disabled_parts,
        )


def load_head(source: TrainedHeadSource, encoder: FrozenEncoder) -> nn.Module:
    head = encoder.build_head(source.head_type, source.disabled_parts)
    try:
        head.load_state_dict(read_checkpoint(source.head_path))
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise DinoDepthError(f"{source.head_path} is corrupt: {cause}") from None
    return head


def _load_transformers_network(source: TransformersSource, size_px: Size) -> TransformersNet:
    from transformers import AutoConfig, AutoModelForDepthEstimation

    with translate_hub_errors(source.name):
        config = AutoConfig.from_pretrained(source.name, revision=source.revision)
    with torch.device("meta"):
        parameter_count = AutoModelForDepthEstimation.from_config(config).num_parameters()
    if 4 * parameter_count > MAX_WEIGHT_BYTES:
        raise DinoDepthError(f"{source.name} exceeds the limit of {MAX_WEIGHT_BYTES / 1e9} GB")
    with translate_hub_errors(source.name):
        module, loading_info = AutoModelForDepthEstimation.from_pretrained(
            source.name,
            config=config,
            revision=source.revision,
            output_loading_info=True,
            use_safetensors=True,  # a .bin file is a pickle
        )
    network = TransformersNet(module.float(), source.mean, source.std).requires_grad_(False)
    # transformers initializes missing tensors randomly. Some published models omit unused ones.
    if missing_keys := sorted(loading_info["missing_keys"]):
        for name in missing_keys:
            if (tensor := module.state_dict()[name]).is_floating_point():
                tensor.fill_(torch.nan)
        if network(torch.zeros(1, size_px[1], size_px[0], 3))[0].isnan().any():
            raise DinoDepthError(f"the weights of {source.name} lack {', '.join(missing_keys[:3])}")
    return network
