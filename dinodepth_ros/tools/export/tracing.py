"""Traces a torch module into an ONNX graph whose attention is written out explicitly."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnxscript import opset18 as op

OPSET_VERSION = 18


def trace_module(
    module: torch.nn.Module,
    inputs: tuple[Any, ...],
    *,
    input_names: Sequence[str],
    output_names: Sequence[str],
    dynamic_shapes: tuple[Any, ...] | None = None,
) -> onnx.ModelProto:
    """Return the graph of `module(*inputs)`, with each node named after its submodule."""
    program = torch.onnx.export(
        module,
        inputs,
        input_names=input_names,
        output_names=output_names,
        dynamic_shapes=dynamic_shapes,
        opset_version=OPSET_VERSION,
        custom_translation_table={
            torch.ops.aten.scaled_dot_product_attention.default: _emit_explicit_attention
        },
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for index, node in enumerate(graph.node):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        # "namespace" is "name: class/name: class/.../node: operator", outermost first.
        *scopes, _ = metadata.get("namespace", "").split("/")
        node.name = f"{scopes[-1].partition(':')[0] if scopes else ''}/{index}"
    # The metadata holds stack traces, with the paths of the machine that exported the graph.
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del item.metadata_props[:]
    return model


def _emit_explicit_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Emit softmax((query * scale) @ key^T) @ value for (B, heads, tokens, width) operands.

    The exporter's default form multiplies both query and key by sqrt(scale), which TensorRT is
    reported to fuse incorrectly even in FP32 (NVIDIA/TensorRT issues 4328 and 4333).
    """
    if dropout_p or is_causal or enable_gqa:
        raise ValueError(f"cannot export attention with {dropout_p=}, {is_causal=}, {enable_gqa=}")
    factor = op.Constant(value_float=query.shape[-1] ** -0.5 if scale is None else scale)
    scores = op.MatMul(op.Mul(query, factor), op.Transpose(key, perm=[0, 1, 3, 2]))
    if attn_mask is not None:
        if attn_mask.dtype == onnx.TensorProto.BOOL:
            unmasked, masked = (op.Constant(value_float=bias) for bias in (0.0, -torch.inf))
            attn_mask = op.Where(attn_mask, unmasked, masked)
        scores = op.Add(scores, attn_mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)
