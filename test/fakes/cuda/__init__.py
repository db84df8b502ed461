"""Stands in for NVIDIA's package; see ../tensorrt.py."""
