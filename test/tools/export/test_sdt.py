"""Tests on an SDT head trained here on DINOv2-small, with non-default hyperparameters.

To converge within seconds, it is narrow and overfits the images on which it is evaluated.
"""

import json
import shutil
from dataclasses import asdict

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.model_files import rename_checkpoint_keys
from support.portability import assert_portable

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.geometry.rectification import resize_image
from dinodepth_ros.models.architectures.depth_networks import SdtHyperparameters, SdtNet
from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.models.architectures.sdt_head import DySample, SdtHead
from dinodepth_ros.models.architectures.vit import VisionTransformer
from dinodepth_ros.models.architectures.weights import load_backbone_weights
from dinodepth_ros.models.model import BackboneSource
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.tools.export.sdt_preparation import prepare_sdt_model
from dinodepth_ros.tools.export.sdt_search import (
    SCORING_IMAGE_COUNT,
    predict_disparities,
    render_ground_truth_depth_m,
    render_scoring_image,
    score_disparities,
)
from dinodepth_ros.training.evaluation.depth_error import compute_depth_error
from dinodepth_ros.training.losses import compute_aligned_residual

pytestmark = pytest.mark.slow  # every test needs the trained head

SIZE_PX, PATCH_COUNT, WIDTH = (168, 126), 108, 32
HYPERPARAMETERS = SdtHyperparameters(
    groups=4, final_norm=False, imagenet=False, activation="sigmoid"
)


def train_network(hyperparameters, samples, step_count):
    torch.manual_seed(0)
    backbone = VisionTransformer(
        load_backbone_weights(BackboneSource()),
        taps=BackboneSource.taps,
        size_px=SIZE_PX,
        imagenet_normalization=hyperparameters.imagenet,
    )
    network = SdtNet(backbone, head := SdtHead(384, WIDTH, hyperparameters.groups), hyperparameters)
    for layer in head.modules():
        if isinstance(layer, DySample):
            layer.offset.weight.data *= 0.05
    features = network.extract_features(
        torch.from_numpy(np.stack([resize_image(s[0], SIZE_PX) for s in samples]))
    )
    target = torch.from_numpy(np.stack([cv2.resize(1 / s[1], (192, 144)) for s in samples]))
    target = target / target.mean((1, 2), keepdim=True)
    optimizer = torch.optim.AdamW(head.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=step_count)
    for indices in torch.randint(len(samples), (step_count, 2)):
        output = network.activation(head([tap[indices] for tap in features], backbone.rows))
        optimizer.zero_grad()
        compute_aligned_residual(output, target[indices], output < np.inf).abs().mean().backward()
        optimizer.step()
        scheduler.step()
    return network.requires_grad_(False)


def write_model_directory(directory, checkpoint, **overrides):
    directory.mkdir()
    save_file(checkpoint, directory / "head.safetensors")
    content = {"format_version": 2, "architecture": "sdt", "backbone": BackboneSource.name}
    content |= {"backbone_revision": BackboneSource.revision, "taps": BackboneSource.taps}
    content |= {"patch_px": 14, "patches": PATCH_COUNT}
    (directory / "model.json").write_text(json.dumps(content | overrides))
    return open_model(str(directory))


def load_prepared_network(model):
    prepare_sdt_model(model)
    return load_network(model, SIZE_PX)


@pytest.fixture(scope="module")
def trained_network(recording):
    samples = [
        (render_scoring_image(index, SIZE_PX)[0], render_ground_truth_depth_m(index))
        for index in range(SCORING_IMAGE_COUNT)
    ]
    samples += [*zip(recording.images.values(), recording.ground_truth_m.values(), strict=True)][
        ::8
    ]
    return train_network(HYPERPARAMETERS, samples, step_count=200)


@pytest.fixture(scope="module")
def model(trained_network, tmp_path_factory):
    return write_model_directory(
        tmp_path_factory.mktemp("sdt") / "custom",
        rename_checkpoint_keys(trained_network.head, "flat"),
    )


def test_search_recovers_the_hyperparameters_and_the_trained_outputs(trained_network, model):
    image = torch.from_numpy(render_scoring_image(SCORING_IMAGE_COUNT, SIZE_PX))
    torch.testing.assert_close(load_prepared_network(model)(image), trained_network(image))
    result = json.loads((model.cache_directory / "details.json").read_text())
    assert result["details"] == asdict(HYPERPARAMETERS)


def test_exported_directory_produces_metric_depth(
    model, recording, drive_messages, write_bag, tmp_path
):
    assert_portable(model, SIZE_PX)
    assert main(["export", model.name, str(tmp_path / "robot"), "--size", "640x480"]) == 0
    assert json.loads((tmp_path / "robot" / "details.json").read_text())["details"]["groups"] == 4
    source, output_path = write_bag(drive_messages), tmp_path / "out"
    assert main(["run", str(source), str(output_path), "--set", f"model={tmp_path / 'robot'}"]) == 0
    with BagReader(output_path) as bag:
        errors = [
            compute_depth_error(
                decode_depth(message), recording.ground_truth_m[get_message_stamp_ns(message)]
            )
            for _, message in bag.read_messages(["/dinodepth/depth/image_rect"])
        ]
    assert len(errors) >= 10
    assert np.mean([error.scale_error for error in errors]) < 0.1
    assert np.mean([error.abs_rel for error in errors]) < 0.2


def test_fast_tail_scores_close_to_the_full_tail(trained_network, model, tmp_path, monkeypatch):
    monkeypatch.setattr("dinodepth_ros.tools.export.sdt_distillation.TRAINING_IMAGE_COUNT", 12)
    monkeypatch.setattr("dinodepth_ros.tools.export.sdt_distillation.STEP_COUNT", 300)
    fast = write_model_directory(
        tmp_path / "custom",
        load_file(model.source.head_path),
        fast=True,
        details=asdict(HYPERPARAMETERS),
    )
    fast_outputs, full_outputs = (
        predict_disparities(network, SIZE_PX)
        for network in (load_prepared_network(fast), trained_network)
    )
    assert fast_outputs[0].shape == (1, 72, 96)
    assert score_disparities(fast_outputs) < score_disparities(full_outputs) + 0.1
    assert_portable(fast, SIZE_PX)

    (fast.cache_directory / "tail.safetensors").write_text("corrupt")
    with pytest.raises(DinoDepthError, match="has no cached hyperparameters or fast tail"):
        load_network(fast, SIZE_PX)


def test_head_on_wrong_taps_is_rejected(model, tmp_path):
    wrong = write_model_directory(
        tmp_path / "wrong", load_file(model.source.head_path), taps=[0, 1, 2, 3]
    )
    with pytest.raises(DinoDepthError, match="is rejected: on rendered images"):
        prepare_sdt_model(wrong)
    with pytest.raises(DinoDepthError, match="is rejected: on rendered images"):
        load_network(wrong, SIZE_PX)  # the cached score


def test_misordered_stages_are_rejected(trained_network, tmp_path):
    checkpoint = rename_checkpoint_keys(trained_network.head, "nested")
    by_stride = {
        key.replace("upsample_1", "upsample_4"): value for key, value in checkpoint.items()
    }
    wrong = write_model_directory(tmp_path / "wrong", by_stride, details=asdict(HYPERPARAMETERS))
    with pytest.raises(DinoDepthError, match="may not be numbered in execution order"):
        prepare_sdt_model(wrong)


def test_truncated_checkpoint_fails_with_one_message(model, tmp_path, capsys):
    head = shutil.copytree(model.name, tmp_path / "truncated") / "head.safetensors"
    head.write_bytes(head.read_bytes()[:100_000])
    assert main(["export", str(head.parent), str(tmp_path / "out")]) == 1
    assert f"dinodepth: {head} is corrupt or truncated" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
