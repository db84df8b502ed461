from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from dinodepth_ros.core.errors import BackendUnavailableError
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.cuda_graph import CudaDevice
from dinodepth_ros.inference.session import (
    InferenceSession,
    get_precision_variants,
    load_backend_class,
)
from dinodepth_ros.inference.validation import validate_backend
from dinodepth_ros.models.architectures.loading import load_network

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_gpu():
    try:
        CudaDevice()
    except BackendUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["tensorrt", "cuda"])
def name(request):
    try:
        load_backend_class(request.param)
    except BackendUnavailableError as error:
        pytest.skip(str(error))
    return request.param


def assert_matches_reference(model, inputs, outputs):
    height, width = inputs["image"].shape[1:3]
    inverse_depth, *others = load_network(model, (width, height))(torch.from_numpy(inputs["image"]))
    error = np.abs(outputs["inverse_depth"] / inverse_depth.numpy() - 1)
    assert error.mean() < 0.005
    assert error.max() < 0.08
    for name, expected in zip(("sky", "floor", "error"), others, strict=True):
        assert np.abs(outputs[name] - expected.numpy()).max() < 0.05


def test_each_replay_matches_fp32_on_the_cpu(lite, name):
    inputs = [
        lite.spec.prepare_inputs(SimulatedDrive(seed).render_frame(0)[0]) for seed in range(3)
    ]
    with (
        closing(load_backend_class(name)(ArtifactCache(lite, (378, 280)), "fp16")) as backend,
        ThreadPoolExecutor(1) as pool,
    ):
        outputs = [backend.run(inputs[0])]
        if torch.cuda.is_available():  # must not land in memory that the graph uses
            other_tensors = [torch.ones(2**power, device="cuda") for power in range(10, 22)]
        outputs += pool.map(backend.run, inputs[1:])  # from another thread
        if torch.cuda.is_available():
            assert all(bool((tensor == 1).all()) for tensor in other_tensors)
    for given, result in zip(inputs, outputs, strict=True):
        assert_matches_reference(lite, given, result)


def test_every_variant_passes_validation(lite, name):
    cache = ArtifactCache(lite, (378, 280))
    for variant in get_precision_variants(name, lite):
        with closing(load_backend_class(name)(cache, variant)) as backend:
            assert validate_backend(backend, cache.load_reference(), variant) < 0.01


def test_a_change_of_size_rebuilds_the_graph(lite, name):
    with closing(InferenceSession(lite, name)) as network:
        for size_px in [(640, 480), (1000, 300), (640, 480)]:
            inputs = lite.spec.prepare_inputs(SimulatedDrive(size_px=size_px).render_frame(0)[0])
            assert_matches_reference(lite, inputs, network.run(inputs))


def test_auto_leaves_no_gpu_unused(lite):
    with closing(InferenceSession(lite, "auto")) as network:
        network.run(lite.spec.prepare_inputs(SimulatedDrive().render_frame(0)[0]))
    assert network.status.backend != "cpu"
    assert not network.status.fallback_error + network.status.warning
