"""A fake TensorRT with fault injection, so that the code around it runs without a GPU.

An "engine" is the ONNX graph on ONNX Runtime. This shows nothing about TensorRT itself.
STAND_IN is JSON: {"fp16" or another build: a fault, "build_s": seconds, "log": a file}.
"""

import ctypes
import json
import os
import pickle
import time
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.bindings.driver import enqueue
from import_blocker import onnxruntime

SETTINGS = json.loads(os.environ.get("STAND_IN", "{}"))
__version__ = SETTINGS.get("version", "10.3.0")
TensorIOMode = Enum("TensorIOMode", "INPUT OUTPUT")
NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
LayerType = SimpleNamespace(SOFTMAX="softmax")
IProgressMonitor = object
nptype = np.dtype


class ILogger:
    Severity = SimpleNamespace(ERROR=1)


class OnnxParser:
    def __init__(self, network, _logger):
        self.network = network

    def parse_from_file(self, path):
        self.network.path = Path(path)
        return True


class Builder:
    def __init__(self, _logger):
        self.marked = []

    def create_network(self, _flags):
        tensor = SimpleNamespace(is_network_output=False)
        layer = SimpleNamespace(type=LayerType.SOFTMAX, get_output=lambda _: tensor)
        return SimpleNamespace(
            num_layers=1, get_layer=lambda _: layer, mark_output=self.marked.append
        )

    def create_builder_config(self):
        return SimpleNamespace()

    def build_serialized_network(self, network, _config):
        build = network.path.stem.partition("-")[2] + "-unfused" * bool(self.marked)
        with Path(SETTINGS.get("log", os.devnull)).open("a") as log:
            print(build, file=log)
        time.sleep(SETTINGS.get("build_s", 0))
        if (fault := SETTINGS.get(build)) == "crash":
            os.abort()
        if fault == "refusal":
            return None
        return pickle.dumps((network.path.read_bytes(), fault, [t.name for t in self.marked]))


class Runtime:
    def __init__(self, _logger):
        pass

    def deserialize_cuda_engine(self, content):
        try:
            return Engine(*pickle.loads(content))
        except pickle.UnpicklingError:
            return None


class Engine:
    """Also its own execution context."""

    def __init__(self, graph, fault, scratch):
        self.session, self.fault, self.addresses = onnxruntime.InferenceSession(graph), fault, {}
        (image,) = self.session.get_inputs()
        self.tensors = {image.name: (image.shape, np.uint8)}
        self.tensors |= {o.name: (o.shape, np.float32) for o in self.session.get_outputs()}
        self.tensors |= dict.fromkeys(scratch, ((4,), np.float32))
        self.num_io_tensors, self.get_tensor_name = (
            len(self.tensors),
            list(self.tensors).__getitem__,
        )
        self.set_tensor_address = self.addresses.__setitem__

    def create_execution_context(self):
        return self

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == "image" else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return self.tensors[name][0]

    def get_tensor_dtype(self, name):
        return self.tensors[name][1]

    def execute_async_v3(self, _stream):
        enqueue(self._run)
        return self.addresses.keys() == self.tensors.keys()

    def _array(self, name):
        shape, dtype = self.tensors[name]
        pointer = ctypes.cast(
            self.addresses[name], ctypes.POINTER(np.ctypeslib.as_ctypes_type(dtype))
        )
        return np.ctypeslib.as_array(pointer, shape)

    def _run(self):
        image = self._array("image")
        results = self.session.run(None, {"image": image})
        for output, result in zip(self.session.get_outputs(), results, strict=True):
            if self.fault == "wrong":
                result = np.roll(result, 14, axis=-1)
            if self.fault == "nan" or (self.fault == "nan in glare" and image.min() > 200):
                result.flat[5] = np.nan
            self._array(output.name)[...] = result
