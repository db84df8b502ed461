"""The two-view networks' architecture in NumPy: dilated 3x3 convolutions (Yu and Koltun, 2016)."""

from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Array

POSE_NETWORK, MATCHER_NETWORK, FLOW_NETWORK = "pose", "matcher", "flow"
DILATIONS = 1, 2, 4, 8, 1  # the inner layers are residual, and the last is linear
HIDDEN_CHANNELS = 24


class DilatedConvNet:
    def __init__(self, weights: Mapping[str, Array], name: str) -> None:
        """`weights` has the keys and shapes of a torch state dict."""
        prefixes = [f"{name}.{index}" for index in range(len(DILATIONS))]
        self._kernels = [weights[f"{p}.weight"].transpose(2, 3, 1, 0).copy() for p in prefixes]
        self._biases = [weights[f"{p}.bias"] for p in prefixes]

    def __call__(self, features: Array) -> Array:
        """Map (h, w, input channels) to (h, w, output channels)."""
        hidden = self._convolve(0, features).clip(0)
        for index in range(1, len(DILATIONS) - 1):
            hidden += self._convolve(index, hidden).clip(0)
        return self._convolve(-1, hidden)

    def _convolve(self, index: int, features: Array) -> Array:
        kernel, dilation, (height, width, _) = (
            self._kernels[index],
            DILATIONS[index],
            features.shape,
        )
        padded = np.pad(features, ((dilation, dilation), (dilation, dilation), (0, 0)))
        result = np.tile(self._biases[index], (height, width, 1))
        for y, x in np.ndindex(3, 3):
            result += padded[y * dilation :, x * dilation :][:height, :width] @ kernel[y, x]
        return result


def load_two_view_networks(path: Path | None) -> dict[str, DilatedConvNet]:
    if path is None:
        return {}
    try:
        with np.load(path) as weights:
            names = {key.split(".")[0] for key in weights}
            return {name: DilatedConvNet(weights, name) for name in names}
    except (BadZipFile, EOFError, KeyError, OSError, ValueError) as error:
        raise DinoDepthError(f"{path} is missing or corrupt ({error}): copy it again") from None
