"""Caches for the two deterministic steps that dominate the tests' time. Both return copies."""

import copy
from collections import OrderedDict

import numpy as np

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive

_render_frame = SimulatedDrive.render_frame


class LruCache(OrderedDict):
    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity

    def get_or_compute(self, key, compute):
        self[key] = self.pop(key, None) or compute()
        if len(self) > self.capacity:
            self.popitem(last=False)
        return copy.deepcopy(self[key])


_FRAMES, _OUTPUTS = LruCache(1200), LruCache(200)


def render_cached_frame(drive, time_s):
    solids = drive.dynamic_objects(time_s)
    poses = [drive.trajectory(time_s) @ drive.base_from_camera]
    poses += [solid.world_from_solid for solid in solids]
    appearances = [(s.shape, *s.half_size_m, s.texture_index, s.texture_size_m) for s in solids]
    key = drive.seed, drive.camera_model, np.round(poses, 9).tobytes(), *appearances
    return _FRAMES.get_or_compute(key, lambda: _render_frame(drive, time_s))


def memoize_backend_run(run):
    """Wrap `CpuBackend.run`. A graph's path holds its weights' fingerprint and its precision."""

    def run_cached(backend, inputs):
        images = inputs["image"]
        key = str(backend._session._model_path), images.shape, images.tobytes()
        return _OUTPUTS.get_or_compute(key, lambda: run(backend, inputs))

    return run_cached
