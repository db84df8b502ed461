"""The DINOv2 (Oquab et al., 2023) and DINOv3 (Siméoni et al., 2025) vision transformers.

Checkpoints in the layouts of transformers and timm are converted to one canonical layout.
"""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.core.errors import DinoDepthError

HEAD_WIDTH = 64
ROTARY_BASE = 100
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# From checkpoint key patterns to canonical names.
_KEY_REPLACEMENTS = {
    r"^(model\.|encoder\.)?layer\.": "blocks.",
    r"^(embeddings\.patch_embeddings(\.projection)?|patch_embed\.proj)\.": "embed.",
    r"^(embeddings\.)?cls_token": "class_token",
    r"^(embeddings\.register_tokens|reg_token)": "registers",
    r"^embeddings\.position_embeddings": "positions",
    r"^layernorm\.": "norm.",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.": r"\1.",
    r"attn\.([qv])_bias": r"\1.bias",
    r"attn\.qkv\.": "qkv.",
    r"(attention\.(output\.dense|o_proj)|attn\.proj)\.": "out.",
    r"mlp\.(fc1|up_proj)\.": "expand.",
    r"mlp\.(fc2|down_proj)\.": "contract.",
    r"(?:layer_scale(\d)\.lambda1|gamma_(\d))": r"gain\1\2",
}
_CANONICAL_KEY = re.compile(
    r"class_token|registers|positions|(embeddings\.)?mask_token|(embed|norm)\.(weight|bias)"
    r"|blocks\.\d+\.(gain[12]|(norm[12]|q|k|v|qkv|out|expand|contract)\.(weight|bias))"
)


def convert_vit_checkpoint(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return FP32 tensors under canonical names, with each block's query, key and value fused."""
    weights = {}
    for key, tensor in checkpoint.items():
        name = key
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            name = re.sub(pattern, replacement, name)
        if not _CANONICAL_KEY.fullmatch(name):
            raise DinoDepthError(f"the backbone is not a plain DINOv2 or DINOv3 ViT: it has {key}")
        weights[name] = tensor.float()
    for block in [name.removesuffix("gain1") for name in weights if name.endswith("gain1")]:
        if f"{block}qkv.weight" not in weights:
            weights[f"{block}qkv.weight"] = torch.cat(
                [weights.pop(f"{block}{part}.weight") for part in "qkv"]
            )
        zero = torch.zeros_like(weights[f"{block}gain1"])  # DINOv3 omits zero biases
        weights.setdefault(
            f"{block}qkv.bias", torch.cat([weights.get(f"{block}{p}.bias", zero) for p in "qkv"])
        )
    return weights


def _create_frozen_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _create_frozen_norm(weights: Mapping[str, Tensor], name: str, epsilon: float) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights[f"{name}.bias"]), eps=epsilon, device="meta")
    state = {key: weights[f"{name}.{key}"] for key in ("weight", "bias")}
    layer.load_state_dict(state, assign=True)
    return layer.requires_grad_(False)


class RotaryEmbedding(nn.Module):
    """DINOv3's 2D rotary embedding (Su et al., 2021), precomputed. It skips prefix tokens."""

    cosine: Tensor
    sine: Tensor

    def __init__(self, rows: int, columns: int, prefix_count: int) -> None:
        super().__init__()
        y, x = ((torch.arange(count) + 0.5) * 2 / count - 1 for count in (rows, columns))
        frequencies = 2 * math.pi / ROTARY_BASE ** torch.arange(0, 1, 4 / HEAD_WIDTH)
        angles = (torch.cartesian_prod(y, x)[..., None] * frequencies).flatten(1)  # (patches, 32)
        angles = functional.pad(angles, (0, 0, prefix_count, 0))
        self.register_buffer("cosine", torch.cat([angles.cos(), angles.cos()], 1))
        self.register_buffer("sine", torch.cat([-angles.sin(), angles.sin()], 1))

    def forward(self, heads: Tensor) -> Tensor:  # (B, heads, T, 64) -> the same
        swapped = torch.cat(heads.chunk(2, dim=-1)[::-1], dim=-1)
        return heads * self.cosine + swapped * self.sine


class TransformerBlock(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], prefix: str, epsilon: float) -> None:
        super().__init__()

        def create_linear(name: str, gain: Tensor) -> nn.Linear:
            weight, bias = weights[f"{prefix}{name}.weight"], weights[f"{prefix}{name}.bias"]
            return _create_frozen_linear(weight * gain[:, None], bias * gain)

        self.attention_norm = _create_frozen_norm(weights, f"{prefix}norm1", epsilon)
        self.mlp_norm = _create_frozen_norm(weights, f"{prefix}norm2", epsilon)
        self.qkv = create_linear("qkv", torch.ones(1))
        self.expand = create_linear("expand", torch.ones(1))
        # LayerScale is folded into the preceding linear layer.
        self.attention_out = create_linear("out", weights[f"{prefix}gain1"])
        self.contract = create_linear("contract", weights[f"{prefix}gain2"])

    def forward(self, tokens: Tensor, rotary: nn.Module) -> Tensor:  # (B, T, C) -> (B, T, C)
        qkv = self.qkv(self.attention_norm(tokens))
        query, key, value = (
            part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in qkv.chunk(3, dim=-1)
        )  # (B, heads, T, 64) each
        attended = functional.scaled_dot_product_attention(rotary(query), rotary(key), value)
        tokens = tokens + self.attention_out(attended.transpose(1, 2).flatten(2))
        result: Tensor = tokens + self.contract(functional.gelu(self.expand(self.mlp_norm(tokens))))
        return result


class VisionTransformer(nn.Module):
    """A frozen backbone for one input size, truncated after the last of its `taps`."""

    positions: Tensor
    leading: Tensor

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        *,
        taps: Sequence[int],
        size_px: tuple[int, int],
        imagenet_normalization: bool = True,
    ) -> None:
        """`weights` are in the canonical layout. Unnormalized, the backbone gets RGB in [0, 1]."""
        super().__init__()
        kernel = weights["embed.weight"]  # (C, 3, patch, patch)
        self.taps, self.patch_px = tuple(taps), kernel.shape[-1]
        columns, self.rows = (side // self.patch_px for side in size_px)

        # The normalization is folded into the patch embedding, which then takes [-1, 1].
        statistics = (IMAGENET_MEAN, IMAGENET_STD) if imagenet_normalization else ((0.0,), (1.0,))
        mean, std = (torch.tensor(values)[:, None, None] for values in statistics)
        self.embed = _create_frozen_linear(
            (kernel * 0.5 / std).permute(0, 2, 3, 1).flatten(1),
            weights["embed.bias"] + (kernel * (0.5 - mean) / std).sum((1, 2, 3)),
        )

        leading = weights["class_token"]
        if "registers" in weights:
            leading = torch.cat([leading, weights["registers"]], dim=1)
        self.rotary: nn.Module = nn.Identity()
        if "positions" in weights:  # DINOv2
            table, epsilon = weights["positions"], 1e-6  # (1, 1 + side², C)
            side = round((table.shape[1] - 1) ** 0.5)
            grid = table[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
            grid = functional.interpolate(
                grid, (self.rows, columns), mode="bicubic", antialias="registers" in weights
            )
            positions = grid.flatten(2).transpose(1, 2).contiguous()
            leading = torch.cat([leading[:, :1] + table[:, :1], leading[:, 1:]], dim=1)
        else:
            positions, epsilon = torch.zeros(len(kernel)), 1e-5
            self.rotary = RotaryEmbedding(self.rows, columns, leading.shape[1])
        self.register_buffer("positions", positions)
        self.register_buffer("leading", leading)
        self.blocks = nn.ModuleList(
            TransformerBlock(weights, f"blocks.{index}.", epsilon) for index in range(max(taps) + 1)
        )
        self.final_norm = _create_frozen_norm(weights, "norm", epsilon)  # optional: heads apply it

    def forward(self, image: Tensor) -> list[Tensor]:
        """Map (B, H, W, 3) RGB in [-1, 1] to (B, 1 + patches, C) per tap, the class token first."""
        side, prefix_count = self.patch_px, self.leading.shape[1]
        rows, columns = image.shape[1] // side, image.shape[2] // side
        patches = image.reshape(-1, rows, side, columns, side * 3).transpose(2, 3)
        patches = patches.reshape(-1, rows * columns, side * side * 3)
        tokens = self.embed(patches) + self.positions
        tokens = torch.cat([self.leading.expand(len(tokens), -1, -1), tokens], dim=1)
        features = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, self.rotary)
            if index in self.taps:
                features.append(tokens)
        if prefix_count > 1:  # drop the register tokens
            return [torch.cat([tap[:, :1], tap[:, prefix_count:]], 1) for tap in features]
        return features
