"""Synthetic checkpoints in the published formats, and a runner for the command line."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from dinodepth_ros.models.architectures.sdt_head import create_subpixel_offsets

# The functions below map `SdtHead`'s keys to the naming schemes of other implementations.
_STAGE_PATTERN = r"^(?:to_quarter|(tail)\.0)\."


def _to_nested_key(key):
    """As in the AnyDepth repository: numbered blocks, each a Sequential."""
    if match := re.match(_STAGE_PATTERN + r"(\d)\.(\w+)\.(\w+)", key):
        stage, index, part = 1 + bool(match[1]), int(match[2]), match[3]
        if index == 6:
            return f"refinement_{stage}.{int(part == 'norm')}.{match[4]}"
        suffix = {"conv": "1", "norm": "2"}.get(part, f"0.{part}")
        return f"upsample_{stage}.dysample{index // 3 + 1}.{suffix}.{match[4]}"
    key = re.sub(r"^tail\.(\d)", lambda m: f"output_conv.{int(m[1]) - 1}", key)
    key = re.sub(r"^(readouts|projections)\.(\d)", r"weighted_fusion.\1.\2.0", key)
    return re.sub("^fusion", "weighted_fusion.layer_weights", key).replace(".conv.", ".dwconv.")


def _to_flat_key(key):
    """One long Sequential, whose indices exceed 9, and taps named by their blocks."""
    if match := re.match(_STAGE_PATTERN + r"(\d)\.(\w+)\.(\w+)", key):
        index = 2 * (8 * bool(match[1]) + int(match[2])) + (match[3] == "norm")
        part = f".{match[3]}" * (match[3] in ("offset", "scope"))
        return f"module.decoder.{index}{part}.{match[4]}"
    key = re.sub(r"^tail\.(\d)", r"decoder.4\1", key)
    key = re.sub(r"^(readouts|projections)\.(\d)", lambda m: f"{m[1]}.tap{3 * int(m[2]) + 2}", key)
    return "module." + re.sub("^fusion", "mix.weight", key)


def _to_attribute_key(key):
    """Sibling attributes, with letters for the stages."""
    if match := re.match(_STAGE_PATTERN + r"(\d)\.(\w+)\.(\w+)", key):
        stage, number, part = f"up_{'ab'[bool(match[1])]}", int(match[2]) // 3 + 1, match[3]
        name = {"conv": "refine" if number == 3 else f"conv{number}", "norm": f"gn{number}"}
        return f"{stage}.{name.get(part, f'sample{number}.{part}')}.{match[4]}"
    return key.replace("enhancer.conv", "dw").replace("enhancer.norm", "dw_norm")


KEY_NAMING_SCHEMES = {
    "nested": _to_nested_key,
    "flat": _to_flat_key,
    "attributes": _to_attribute_key,
}


def rename_checkpoint_keys(head, naming):
    checkpoint = {
        KEY_NAMING_SCHEMES[naming](k): v.contiguous() for k, v in head.state_dict().items()
    }
    for key in [key for key in checkpoint if naming == "nested" and key.endswith("offset.bias")]:
        offsets = create_subpixel_offsets().reshape(1, -1, 1, 1)
        checkpoint[key.replace("offset.bias", "init_pos")] = offsets
    return checkpoint


def perturb_parameters(module):
    """Add noise, so that identically initialized norms, gains and tokens are distinguishable."""
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return module.eval()


def create_dinov3_model(blocks):
    """Return a narrow transformers model, and its checkpoint in timm's layout."""
    from transformers import DINOv3ViTConfig, DINOv3ViTModel

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    model = perturb_parameters(
        DINOv3ViTModel(DINOv3ViTConfig(**sizes, num_hidden_layers=blocks, num_register_tokens=4))
    )
    names = {
        r"^(model\.)?layer": "blocks",
        r"embeddings\.patch_embeddings": "patch_embed.proj",
        r"embeddings\.register_tokens": "reg_token",
        r"embeddings\.": "",
        r"attention\.o_proj": "attn.proj",
        "up_proj": "fc1",
        "down_proj": "fc2",
        r"layer_scale(\d)\.lambda1": r"gamma_\1",
    }
    state, timm = model.state_dict(), {}
    for key, tensor in state.items():
        if re.search(r"[qv]_proj\.bias", key):
            tensor.zero_()  # as in the published weights, where timm omits them
        if key.endswith("q_proj.weight"):
            tensor = torch.cat([state[key.replace("q_proj", f"{part}_proj")] for part in "qkv"])
            key = key.replace("attention.q_proj", "attn.qkv")
        for pattern, name in names.items():
            key = re.sub(pattern, name, key)
        if not re.search("[qkv]_proj|mask_token", key):
            timm[key] = tensor
    return model, timm


def save_transformers_model(architecture, directory):
    """Save a tiny model of one architecture with random weights, and return it."""
    import transformers as hf

    vit = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    taps = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
    neck = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 16}
    dinov2 = hf.Dinov2Config(**vit, **taps, image_size=70, patch_size=14)
    depth_anything = {"backbone_config": dinov2, "reassemble_hidden_size": 32, **neck}
    vit["intermediate_size"] = 64
    beit = hf.BeitConfig(**vit, **taps, image_size=96, use_relative_position_bias=True)
    config, side = {
        "relative": (hf.DepthAnythingConfig(**depth_anything), 98),
        "metric": (
            hf.DepthAnythingConfig(**depth_anything, depth_estimation_type="metric", max_depth=20),
            98,
        ),
        "dpt": (hf.DPTConfig(**vit, **neck, image_size=96, backbone_out_indices=[0, 1, 2, 3]), 96),
        "dpt-dinov2": (hf.DPTConfig(backbone_config=dinov2, **neck), 98),
        "glpn": (
            hf.GLPNConfig(depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=8),
            0,
        ),
        "zoedepth": (hf.ZoeDepthConfig(backbone_config=beit, **neck, bottleneck_features=16), 128),
    }[architecture]
    torch.manual_seed(0)
    model = hf.AutoModelForDepthEstimation.from_config(config).eval().requires_grad_(False)
    for layer in model.modules():  # the default initialization gives a constant output
        if isinstance(layer, torch.nn.Conv2d):
            layer.reset_parameters()
            layer.weight *= 1.5
            if layer.out_channels == 1:
                layer.weight.abs_()
    model.save_pretrained(directory)
    processor = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor |= {"size": {"height": side, "width": side}, "do_normalize": True}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor if side else {}))
    return model


def save_onnx(path, nodes, weights, shape=(1, 3, 48, 64)):
    graph = helper.make_graph(
        [
            helper.make_node(op, inputs.split(), [output], **attrs)
            for op, inputs, output, attrs in nodes
        ],
        "user",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path
    )
    return path


def save_small_onnx(
    directory, description="output: disparity\ninput_range: 1\n", shape=(1, 3, 48, 64)
):
    """Save an ONNX model that sums its three channels with weights 1, 2 and 4."""
    (directory / "net.yaml").write_text(description)
    channels_first = shape[1] == 3
    weights = {"w": np.reshape([1, 2, 4], (1, 3, 1, 1) if channels_first else (3, 1))}
    nodes = [("Conv" if channels_first else "MatMul", "image w", "y", {})]
    return save_onnx(directory / "net.onnx", nodes, weights, shape)


def create_fake_gpu_environment(**settings):
    """Return the environment in which test/fakes replaces CUDA and TensorRT."""
    return {
        "PYTHONPATH": str(Path(__file__).parents[1] / "fakes"),
        "STAND_IN": json.dumps(settings),
    }


def run_cli(*arguments, **environment):
    """Run the command in a subprocess. Return its exit status and its combined output."""
    process = subprocess.run(
        [sys.executable, "-m", "dinodepth_ros", *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert "Traceback" not in process.stdout
    return process.returncode, process.stdout
