"""Writes the graph template from the torch modules. Run it after changing the `lite` network:

python -m dinodepth_ros.tools.export.template_generation
"""

import onnx
import torch
from torch import Tensor, nn

from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.models.architectures.vit import VisionTransformer, convert_vit_checkpoint
from dinodepth_ros.models.architectures.weights import read_checkpoint
from dinodepth_ros.models.model import TrainedHeadSource
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import IMAGE_INPUT, MAP_OUTPUTS
from dinodepth_ros.tools.export.template import TEMPLATE_PATH, fetch_checkpoints
from dinodepth_ros.tools.export.tracing import trace_module

EXAMPLE_SIZE_PX = (378, 280)


class _WeightlessNetwork(nn.Module):
    """`LiteNet` as a function of its image and of both checkpoints, as they are stored.

    The backbone's constructor runs inside the trace, so its weight folding and position table
    interpolation become part of the graph.
    """

    def __init__(self, network: nn.Module, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.network, self._taps = network, taps

    def forward(self, image: Tensor, checkpoints: list[dict[str, Tensor]]) -> tuple[Tensor, ...]:
        head_state, backbone_checkpoint = checkpoints
        size_px = image.shape[2], image.shape[1]
        backbone = VisionTransformer(
            convert_vit_checkpoint(backbone_checkpoint), taps=self._taps, size_px=size_px
        )
        state = backbone.state_dict(prefix="backbone.")
        state |= {f"head.{key}": tensor for key, tensor in head_state.items()}
        maps: tuple[Tensor, ...] = torch.func.functional_call(
            self.network, state, image, strict=True
        )
        return maps


def generate_template() -> onnx.ModelProto:
    model = open_model("lite")
    assert isinstance(model.source, TrainedHeadSource)
    checkpoints = {
        prefix: {key: tensor.float() for key, tensor in sorted(read_checkpoint(path).items())}
        for prefix, path in fetch_checkpoints(model.source).items()
    }
    rows, columns = (torch.export.Dim(name, min=2) for name in ("rows", "columns"))
    patch_px = model.spec.patch_px
    image = torch.zeros(1, *EXAMPLE_SIZE_PX[::-1], 3, dtype=torch.uint8)
    template = trace_module(
        _WeightlessNetwork(load_network(model, EXAMPLE_SIZE_PX), model.source.backbone.taps).eval(),
        (image, list(checkpoints.values())),
        input_names=[
            IMAGE_INPUT,
            *(prefix + key for prefix in checkpoints for key in checkpoints[prefix]),
        ],
        output_names=MAP_OUTPUTS,
        dynamic_shapes=(
            {1: patch_px * rows, 2: patch_px * columns},
            list(map(dict.fromkeys, checkpoints.values())),
        ),
    )
    # Symbolic shapes would take precedence over those inferred for a concrete image size.
    del template.graph.value_info[:]
    for output in template.graph.output:
        output.type.tensor_type.ClearField("shape")
    return template


if __name__ == "__main__":
    onnx.save(generate_template(), TEMPLATE_PATH)
