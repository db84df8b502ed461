from itertools import product

import pytest
import torch
from scipy.ndimage import map_coordinates
from support.model_files import KEY_NAMING_SCHEMES, perturb_parameters, rename_checkpoint_keys

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.models.architectures.sdt_head import (
    DySample,
    SdtHead,
    infer_head_width,
    match_state_dict,
)


@pytest.fixture(scope="module")
def head():
    return perturb_parameters(SdtHead(384))


@pytest.mark.parametrize(
    ("feature_width", "parameter_count"), [(384, 5_517_381), (1024, 13_384_261)]
)
def test_parameter_count_equals_the_published_count(feature_width, parameter_count):
    assert (
        sum(parameter.numel() for parameter in SdtHead(feature_width).parameters())
        == parameter_count
    )


def test_dysample_samples_each_group_at_its_offsets():
    layer = perturb_parameters(DySample(8))
    grid = 3 * torch.randn(1, 8, 3, 5)
    offsets = (0.5 * layer.offset(grid) * layer.scope(grid).sigmoid())[0]
    result = layer(grid)[0]
    for channel, y, x, i, j in product(range(8), range(3), range(5), range(2), range(2)):
        dx, dy = (offsets[16 * axis + 4 * (channel // 2) + 2 * i + j, y, x] for axis in range(2))
        coordinates = [[y - 0.25 + i / 2 + dy], [x - 0.25 + j / 2 + dx]]
        expected = map_coordinates(grid[0, channel], coordinates, order=1, mode="nearest")[0]
        assert result[channel, 2 * y + i, 2 * x + j].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("naming", KEY_NAMING_SCHEMES)
def test_renamed_checkpoint_matches_every_tensor(head, naming):
    checkpoint = dict(sorted(rename_checkpoint_keys(head, naming).items()))  # safetensors order
    assert infer_head_width(checkpoint) == 256
    torch.testing.assert_close(
        match_state_dict(checkpoint, head), head.state_dict(), atol=0, rtol=0
    )


def replace_in_keys(checkpoint, old, new):
    return {key.replace(old, new): tensor for key, tensor in checkpoint.items()}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda c: c | {"aux.weight": torch.ones(7, 7)}, r"0 layers of shape \(7, 7\).*aux"),
        (lambda c: c | {"refinement_1.1.running_var": torch.ones(256)}, "running_var"),
        (lambda c: {k: v for k, v in c.items() if "readouts.3" not in k}, "4 layers.*checkpoint 3"),
        (lambda c: {k: v for k, v in c.items() if k != "output_conv.0.bias"}, r"output_conv\.0"),
        (lambda c: c | {"upsample_1.dysample1.0.init_pos": torch.zeros(32)}, "init_pos"),
        (
            lambda c: replace_in_keys(c, "refinement_1", "polish"),
            r"order of polish\.0, ref.* ambiguous",
        ),
        (
            lambda c: replace_in_keys(
                replace_in_keys(c, "refinement_1.1", "x_norm"), "refinement_2.1", "y_norm"
            ),
            "order of x_norm, y_norm is ambiguous",
        ),
    ],
)
def test_mismatched_or_ambiguous_keys_are_reported(head, corrupt, message):
    with pytest.raises(DinoDepthError, match=message):
        match_state_dict(corrupt(rename_checkpoint_keys(head, "nested")), head)
