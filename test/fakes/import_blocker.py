"""ONNX Runtime for the fake alone. The product cannot import STAND_IN_BARE's modules."""

import os
import sys

import onnxruntime

__all__ = ["onnxruntime"]

sys.modules.update(dict.fromkeys(os.environ.get("STAND_IN_BARE", "").split()))
