"""Converts weights to ONNX graphs and reference outputs."""
