"""The SDT head of AnyDepth (arXiv:2601.02760), with GroupNorm as DinoDepth has it.

`match_state_dict` loads a checkpoint whose key names are unknown. A layer's shapes determine its
role, the numbers in its name its order among layers of equal shape, and a norm belongs to the
convolution with the longest common name prefix. Every tensor is used once, or matching fails.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.core.errors import DinoDepthError

TAP_COUNT, SAMPLE_GROUPS = 4, 4
_ORDINALS = {"first": 1, "second": 2, "third": 3, "fourth": 4, "a": 1, "b": 2, "c": 3, "d": 4}

_Shapes = tuple[tuple[int, ...], ...]


def create_subpixel_offsets() -> Tensor:
    """Return DySample's initial offsets in input pixels: (axis, group, sub-row, sub-column)."""
    x = torch.tensor([-0.25, 0.25]).expand(SAMPLE_GROUPS, 2, 2)
    return torch.stack([x, x.transpose(1, 2)])


class DySample(nn.Module):
    """Upsamples by 2, by sampling at learned offsets (Liu et al., 2023)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offset = nn.Conv2d(width, 8 * SAMPLE_GROUPS, 1)
        self.scope = nn.Conv2d(width, 8 * SAMPLE_GROUPS, 1, bias=False)

    def forward(self, grid: Tensor) -> Tensor:  # (B, C, h, w) -> (B, C, 2h, 2w)
        batch, _, rows, columns = grid.shape
        offsets = 0.5 * self.offset(grid).float() * self.scope(grid).float().sigmoid()  # in pixels
        offsets = functional.pixel_shuffle(offsets, 2).reshape(
            batch, 2, SAMPLE_GROUPS, 2 * rows, -1
        )
        y, x = (
            (torch.arange(2 * size, device=grid.device) + 0.5) / size - 1
            for size in (rows, columns)
        )  # the output pixel centers, in [-1, 1]
        coordinates = torch.stack(
            [x + offsets[:, 0] * (2 / columns), y[:, None] + offsets[:, 1] * (2 / rows)], dim=-1
        )
        groups = grid.float().reshape(batch * SAMPLE_GROUPS, -1, rows, columns)
        sampled = functional.grid_sample(
            groups, coordinates.flatten(0, 1), padding_mode="border", align_corners=False
        )
        return sampled.reshape(batch, -1, 2 * rows, 2 * columns)


class NormedConv(nn.Module):
    def __init__(
        self, width: int, groups: int, *, bias: bool = False, depthwise: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            width, width, 3, padding=1, bias=bias, groups=width if depthwise else 1
        )
        self.norm = nn.GroupNorm(groups, width)

    def forward(self, grid: Tensor) -> Tensor:
        result: Tensor = self.norm(self.conv(grid))
        return result


def _build_4x_upsampler(width: int, groups: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(2):
        layers += [DySample(width), NormedConv(width, groups), nn.ReLU()]
    return nn.Sequential(*layers, NormedConv(width, groups, bias=True), nn.ReLU())


def build_fast_tail(width: int) -> nn.Sequential:
    """Approximates the full tail at 1/500 of its cost and half its resolution."""
    return nn.Sequential(
        nn.Conv2d(width, 64, 1),
        nn.GELU(),
        nn.Conv2d(64, 32, 3, padding=1, padding_mode="replicate"),
        nn.GELU(),
        nn.Conv2d(32, 4, 3, padding=1, padding_mode="replicate"),
        nn.PixelShuffle(2),
    )


class SdtHead(nn.Module):
    """Its modules are declared in execution order, which `match_state_dict` relies on."""

    def __init__(self, feature_width: int, width: int = 256, groups: int = 32) -> None:
        super().__init__()
        self.fusion = nn.Parameter(torch.zeros(TAP_COUNT))
        self.readouts = nn.ModuleList(
            nn.Linear(2 * feature_width, feature_width) for _ in range(TAP_COUNT)
        )
        self.projections = nn.ModuleList(
            nn.Linear(feature_width, width, bias=False) for _ in range(TAP_COUNT)
        )
        self.enhancer = NormedConv(width, groups, depthwise=True)
        self.to_quarter = _build_4x_upsampler(width, groups)
        self.tail = nn.Sequential(
            _build_4x_upsampler(width, groups),
            nn.Conv2d(width, width // 2, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width // 2, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 1, 1),
        )

    def forward_trunk(self, features: Sequence[Tensor], rows: int) -> Tensor:
        """Map (B, 1 + patches, C) taps to (B, width, 4 rows, 4 columns)."""
        tap_weights = self.fusion.softmax(0)
        parts = []
        for index, tokens in enumerate(features):
            patches = tokens[:, 1:]
            tokens = torch.cat([patches, tokens[:, :1].expand_as(patches)], -1)
            projected = self.projections[index](functional.gelu(self.readouts[index](tokens)))
            parts.append(tap_weights[index] * functional.gelu(projected))
        grid = sum(parts[1:], parts[0]).unflatten(1, (rows, -1)).permute(0, 3, 1, 2)
        result: Tensor = self.to_quarter(functional.relu(grid + self.enhancer(grid)))
        return result

    def forward(self, features: Sequence[Tensor], rows: int) -> Tensor:
        """Return (B, 16 rows, 16 columns) disparity, before any final activation."""
        result: Tensor = self.tail(self.forward_trunk(features, rows))[:, 0]
        return result


def infer_head_width(checkpoint: Mapping[str, Tensor]) -> int:
    """Return the channel count of the detail enhancer, the only depthwise convolution."""
    for tensor in checkpoint.values():
        if tensor.shape[1:] == (1, 3, 3):
            return len(tensor)
    raise DinoDepthError("it has no depthwise 3x3 convolution, so it is not an SDT head")


def match_state_dict(checkpoint: Mapping[str, Tensor], head: SdtHead) -> dict[str, Tensor]:
    """Return the tensors of `checkpoint` under the keys of `head`."""
    targets = _group_by_layer(head.state_dict())
    sources = _group_by_layer({k: v for k, v in checkpoint.items() if not _is_offset_table(v)})
    targets_by_shapes, sources_by_shapes = _group_by_shapes(targets), _group_by_shapes(sources)
    for shapes in [*sources_by_shapes, *targets_by_shapes]:
        expected, actual = targets_by_shapes.get(shapes, []), sources_by_shapes.get(shapes, [])
        if len(expected) != len(actual):
            raise DinoDepthError(
                f"the SDT head has {len(expected)} layers of shape {' and '.join(map(str, shapes))}"
                f", and the checkpoint {len(actual)} ({', '.join(actual or expected)})"
            )

    source_names: dict[str, str] = {}  # by target layer
    target_norms = targets_by_shapes.pop(_get_shapes(targets["enhancer.norm"]))
    for shapes, layers in targets_by_shapes.items():
        source_names |= zip(layers, _sort_by_number(sources_by_shapes.pop(shapes)), strict=True)
    convolutions = [source_names[name.replace(".norm", ".conv")] for name in target_norms]
    (source_norms,) = sources_by_shapes.values()
    source_names |= zip(target_norms, _match_norms(convolutions, source_norms), strict=True)
    return {
        f"{layer}{suffix}": sources[source_names[layer]][suffix].reshape(tensor.shape)
        for layer, tensors in targets.items()
        for suffix, tensor in tensors.items()
    }


def _is_offset_table(tensor: Tensor) -> bool:
    """Some checkpoints store this constant. With other values, it is an unmatched tensor."""
    return torch.equal(tensor.flatten().float(), create_subpixel_offsets().flatten())


def _group_by_layer(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Group each weight with its bias, by key suffix. Any other tensor is a layer by itself."""
    layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        layer = key.rpartition(".")[0]
        if key.endswith((".weight", ".bias")) and (tensor.ndim > 1 or f"{layer}.bias" in tensors):
            layers[layer][key.removeprefix(layer)] = tensor
        else:
            layers[key][""] = tensor
    return layers


def _get_shapes(tensors: Mapping[str, Tensor]) -> _Shapes:
    """Omit singleton dimensions, so that a linear layer may be stored as a 1x1 convolution."""
    return tuple(tuple(tensors[key].squeeze().shape) for key in sorted(tensors, reverse=True))


def _group_by_shapes(layers: Mapping[str, Mapping[str, Tensor]]) -> dict[_Shapes, list[str]]:
    groups: dict[_Shapes, list[str]] = {}
    for name, tensors in layers.items():
        groups.setdefault(_get_shapes(tensors), []).append(name)
    return groups


def _tokenize_name(name: str) -> tuple[str | int, ...]:
    tokens = re.findall(r"\d+|[a-z]+", name.lower())
    return tuple(int(token) if token.isdigit() else _ORDINALS.get(token, token) for token in tokens)


def _sort_by_number(names: Sequence[str]) -> list[str]:
    """Sort `names`, which must be distinct and differ only in their numbers."""
    tokenized = set(map(_tokenize_name, names))
    patterns = {tuple(isinstance(t, str) and t for t in tokens) for tokens in tokenized}
    if len(patterns) > 1 or len(tokenized) < len(names):
        raise DinoDepthError(f"the order of {', '.join(sorted(names))} is ambiguous")
    return sorted(names, key=_tokenize_name)


def _match_norms(convolutions: Sequence[str], norms: Sequence[str]) -> list[str]:
    """Return each convolution's norm, matching the names with the longest common prefix first."""
    tokens = {name: _tokenize_name(name) for name in (*convolutions, *norms)}
    matches: dict[str, str] = {}  # norm by convolution
    for length in range(max(len(tokens[name]) for name in norms), -1, -1):
        for prefix in {tokens[name][:length] for name in norms}:
            matched = {*matches, *matches.values()}
            left, right = (
                [name for name in names if name not in matched and tokens[name][:length] == prefix]
                for names in (convolutions, norms)
            )
            if left and len(left) == len(right):
                matches |= zip(left, _sort_by_number(right), strict=True)
    return [matches[name] for name in convolutions]
