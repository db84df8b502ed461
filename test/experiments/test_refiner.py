import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("numba")

from experiments.refiner import layout, train
from experiments.refiner.evaluate import compute_metrics
from experiments.refiner.loss import compute_loss
from experiments.refiner.memory import warp_memory
from experiments.refiner.network import Inputs, Outputs, Refiner
from experiments.refiner.optimizer import Optimizer
from experiments.refiner.projection import build_sampling_grid, compute_rays, project_rays
from experiments.refiner.renderer import Renderer
from experiments.refiner.scenes import sample_scenes
from experiments.refiner.stream import Targets
from experiments.refiner.weights import load_weights

HEIGHT, WIDTH = 64, 96
INTRINSICS = torch.tensor([[80.0, 80.0, 47.5, 31.5]])


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def make_inputs(baseline_m):
    poses = torch.eye(4).repeat(1, 2, 1, 1)
    poses[0, 0, 0, 3] = baseline_m  # the second source is missing
    images, size = torch.rand(1, 3, 3, HEIGHT, WIDTH), (HEIGHT // 2, WIDTH // 2)
    intrinsics = INTRINSICS.repeat(1, 3, 1)
    return Inputs(images, torch.rand(1, 1, *size), intrinsics, poses, torch.zeros(1, 3, *size))


def test_rendered_views_agree_with_depth_and_poses():
    scenes = {k: torch.from_numpy(x) for k, x in sample_scenes((0,), 12, HEIGHT, WIDTH).items()}
    renderer = Renderer(12, HEIGHT, WIDTH, torch.device("cpu"))
    renderer.objects.copy_(scenes["objects"])
    renderer.cameras.copy_(scenes["cameras"][:, 0])
    renderer.render_batch()
    intrinsics, poses = scenes["intrinsics"][:, 0], scenes["source_from_reference"][:, 0, 1]
    rays = compute_rays(intrinsics[:, 0], HEIGHT // 2, WIDTH // 2, 2)
    reference = torch.nn.functional.avg_pool2d(renderer.radiance[:, 0], 2)

    def compute_photometric_error(depth_factor):
        log_depth = (renderer.geometry[:, layout.DEPTH, None] * depth_factor).log()
        u, v, _ = project_rays(rays, log_depth, poses, intrinsics[:, 2])
        grid = build_sampling_grid(u[:, 0], v[:, 0], HEIGHT, WIDTH)
        warped = torch.nn.functional.grid_sample(renderer.radiance[:, 2], grid, align_corners=False)
        return (warped - reference).abs().mean(1)[grid.abs().amax(-1) < 0.95].median()

    assert compute_photometric_error(1) < 0.9 * min(map(compute_photometric_error, (0.5, 2)))


def test_memory_follows_the_camera_and_keeps_the_nearer_surface():
    previous = torch.tensor([math.log(4), -3]).view(1, 2, 1, 1).repeat(1, 1, 32, 48)
    previous[:, 0, :, 20:22] = math.log(1)
    current_from_previous = torch.eye(4)[None]
    current_from_previous[0, 0, 3] = 0.2  # 8 cells at 1 m, and 2 cells at 4 m
    log_depth, log_sigma, validity = warp_memory(previous, current_from_previous, INTRINSICS)[
        0, :, 9
    ]
    assert log_depth[27:31].exp().tolist() == pytest.approx([4, 1, 1, 4], rel=1e-4)
    assert log_sigma[28] == pytest.approx(-3)
    assert (validity == 0).nonzero().flatten().tolist() == [0, 1, 22, 23]


@pytest.mark.parametrize(("baseline_m", "is_changed"), [(0, False), (1e-3, False), (0.2, True)])
def test_prior_changes_only_with_parallax(baseline_m, is_changed):
    inputs = make_inputs(baseline_m)
    assert torch.equal(Refiner().eval()(*inputs).log_depth, inputs.log_prior) != is_changed


def test_missing_source_is_ignored():
    model, inputs = Refiner().eval(), make_inputs(0.2)
    expected = model(*inputs).log_depth
    inputs.images[:, 2] = 0
    assert torch.equal(model(*inputs).log_depth, expected)


def test_pushing_a_dynamic_object_away_costs_more_than_a_static_one():
    inputs = make_inputs(0.2)
    zeros = torch.zeros_like(inputs.log_prior)

    def compute_cost(offset, is_dynamic):
        outputs = Outputs(inputs.log_prior + offset, zeros, zeros, zeros[..., ::2, ::2])
        targets = Targets(inputs.log_prior, zeros > 0, zeros > 0, zeros + is_dynamic > 0)
        return float(compute_loss(inputs, outputs, targets))

    assert compute_cost(0.3, True) > compute_cost(0.3, False) + 0.5
    assert compute_cost(-0.3, True) == pytest.approx(compute_cost(-0.3, False))


def test_added_input_channels_load_as_zero(tmp_path):
    model, stored = Refiner(), torch.rand(48, 72, 1, 1)
    save_file({"coarse.stem.0.weight": stored}, tmp_path / "weights.safetensors")
    load_weights(model, tmp_path / "weights.safetensors")
    weight = model.coarse.stem[0].weight
    assert torch.equal(weight[:, :72], stored)
    assert not weight[:, 72:].any()


def test_optimizer_converges_after_a_corrupt_gradient():
    model, image = torch.nn.Conv2d(2, 2, 3), torch.randn(4, 2, 8, 8)
    optimizer = Optimizer(model)
    optimizer.rate_factor.fill_(1)
    optimizer.apply_gradients(tuple(torch.full_like(p, math.nan) for p in optimizer.parameters))
    for _ in range(150):
        loss = model(image).square().mean()
        optimizer.apply_gradients(torch.autograd.grad(loss, optimizer.parameters))
    assert loss < 0.01


def test_training_resumes_after_its_timeout(tmp_path):
    options = (
        "--batch-size 2 --height 64 --width 64 --workers 1 --device cpu --seconds 99 --timeout 0"
    )
    train.main([str(tmp_path), *options.split()])
    train.main([str(tmp_path), *options.split(), "--resume", str(tmp_path / "state.pt")])
    assert torch.load(tmp_path / "state.pt")["optimizer"]["step_count"] == 2
    assert (tmp_path / "refiner.safetensors").stat().st_size < 4e6
    weight = load_file(tmp_path / "refiner.safetensors")["detail_output.weight"]
    assert weight.dtype == torch.float16
    assert weight.any()


def test_unpublished_thin_pixels_count_as_missed():
    depth, is_thin = np.array([2.2, 3.0, np.nan, 2.0]), np.array([True, True, True, False])
    metrics = compute_metrics(depth, np.full(4, 0.2), np.full(4, 2.0), is_thin)
    assert metrics["thin_recall"].tolist() == [True, False, False]
    assert metrics["abs_rel"] == pytest.approx(0.2)
    assert metrics["within_sigma"] == pytest.approx(2 / 3)
