import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.sensors import (
    PROJECTOR,
    LabelScore,
    compute_focusable_mask,
    create_pinhole_model,
    distort_image,
    format_calibration_yaml,
    render_focal_stack,
    render_gray_code_captures,
)

from dinodepth_ros.datasets.labeling.gray_code import generate_patterns
from dinodepth_ros.tools.cli.main import main

CAMERA_MODEL = create_pinhole_model(320, 240)
DIOPTERS = np.linspace(0.4, 3.0, 17)


def write_images(directory, images):
    directory.mkdir(parents=True)
    for index, rgb in enumerate(images):
        cv2.imwrite(str(directory / f"{index}.png"), rgb[..., ::-1])
    return directory


def write_calibration(directory, camera_model=CAMERA_MODEL):
    (path := directory / "camera.yaml").write_text(format_calibration_yaml(camera_model))
    return path


def write_focus_table(directory, distances_m):
    rows = "".join(f"{index}.png,{focus_m}\n" for index, focus_m in enumerate(distances_m))
    (directory / "focus.csv").write_text(f"file,focus_m\n{rows}")


@pytest.fixture(scope="module")
def focal_stack():
    return render_focal_stack(206, CAMERA_MODEL, DIOPTERS)


def test_focus_labels_match_ground_truth(tmp_path, focal_stack, run_label):
    images, truth_m = focal_stack
    directory = write_images(tmp_path / "stack", images[::-1])
    write_focus_table(directory, 1 / DIOPTERS[::-1])
    calibration = "--calibration", write_calibration(tmp_path)
    (sample,) = run_label("focus", directory, *calibration)
    score = LabelScore.from_depth(
        sample.depth_m, truth_m, compute_focusable_mask(206, CAMERA_MODEL, DIOPTERS)
    )
    assert score.inlier_fraction > 0.98
    assert score.coverage > 0.5
    sharpness = [cv2.Laplacian(rgb, cv2.CV_32F).std() for rgb in (sample.image, *images)]
    assert sharpness[0] > max(sharpness[1:])

    # One table for all scenes, with semicolons and decimal commas.
    table = (directory / "focus.csv").read_text().replace(".png,", ";").replace(".", ",")
    (directory / "focus.csv").unlink()
    shutil.copytree(directory, tmp_path / "scenes" / "desk")
    (tmp_path / "scenes" / "focus.csv").write_text(table.replace("file,focus_m", "File;Focus_m"))
    (actual,) = run_label("focus", tmp_path / "scenes", *calibration)
    assert (actual.depth_m == sample.depth_m).all()


def test_partial_stack_labels_only_depths_in_focus_range(tmp_path, focal_stack, run_label):
    directory = write_images(tmp_path / "stack", focal_stack[0][:6])
    write_focus_table(directory, 1 / DIOPTERS[:6])
    calibration = write_calibration(tmp_path)
    (sample,) = run_label("focus", directory, "--calibration", calibration)
    assert np.mean(focal_stack[1] < 1 / DIOPTERS[5]) > 0.2
    assert LabelScore.from_depth(sample.depth_m, focal_stack[1]).inlier_fraction > 0.97


def test_focus_errors_report_cause(tmp_path, focal_stack, get_label_error):
    directory = write_images(tmp_path / "stack", [focal_stack[0][4]] * 6)
    calibration = "--calibration", write_calibration(tmp_path)
    assert "cannot read" in get_label_error("focus", directory, *calibration)
    for distances_m, cause in (
        (["inf", 2, 1, 0.8, 0.6, 0.5], "no clear focus peaks"),
        ([300, 400, 500, 600, 700], "in meters"),
        ([1, 2, 3], "at least 5"),
        ([1, 2, 2, 3, 4], "line 4 repeats"),
        ([1, 2, "3 ft", 4, 5], "'3 ft', not a positive number"),
        (range(1, 8), "no image 6.png"),
    ):
        write_focus_table(directory, distances_m)
        assert cause in get_label_error("focus", directory, *calibration)


def write_projector_file(path, pose):
    """Write the calibration with cv2.FileStorage."""
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for name, value in (
        *zip(("image_width", "image_height"), PROJECTOR.camera_model.size_px, strict=True),
        ("camera_matrix", PROJECTOR.camera_model.matrix),
        ("distortion_coefficients", np.zeros((1, 5))),
        ("R", pose[:3, :3].copy()),
        ("T", pose[:3, 3:].copy()),
    ):
        storage.write(name, value)
    storage.release()
    return path


def test_gray_code_labels_match_ground_truth_and_errors_report_cause(
    tmp_path, run_label, get_label_error
):
    images, truth_m, illuminated_mask = render_gray_code_captures(207, CAMERA_MODEL)
    camera_model = replace(CAMERA_MODEL, distortion=(0.1, 0, 0, 0, 0))
    pose = PROJECTOR.projector_from_camera
    directory = write_images(
        tmp_path / "captures", [distort_image(camera_model, rgb) for rgb in images]
    )
    calibration = write_calibration(tmp_path, camera_model)
    projector = write_projector_file(tmp_path / "projector.yaml", pose)
    command = "gray", directory, "--calibration", calibration, "--projector", projector
    score = LabelScore.from_depth(run_label(*command)[0].depth_m, truth_m, illuminated_mask)
    assert score.inlier_fraction > 0.99
    assert score.coverage > 0.7

    for invalid_pose, cause in (
        (np.linalg.inv(pose), "fit the calibration"),
        (pose * [1, 1, 1, 1000], "in meters"),
        (pose * [2, 1, 1, 1], "not a rotation"),
    ):
        write_projector_file(projector, invalid_pose)
        assert cause in get_label_error(*command)
    assert "needs R" in get_label_error(*command[:-1], calibration)
    write_projector_file(projector, pose)
    shutil.copy(directory / "1.png", directory / "0.png")
    assert "cannot be decoded" in get_label_error(*command)
    (directory / "5.png").unlink()
    assert "37 images, and a 512x384 projector has 38" in get_label_error(*command)


def test_written_patterns_give_each_pixel_a_unique_code(tmp_path):
    assert main(["label", "patterns", str(tmp_path / "out"), "--size", "200x120"]) == 0
    patterns = np.array([cv2.imread(str(file), 0) for file in sorted((tmp_path / "out").iterdir())])
    assert (patterns == list(generate_patterns((200, 120)))).all()
    assert len(np.unique(patterns.reshape(32, -1), axis=1).T) == 200 * 120


def test_rendered_labels_match_ground_plane_and_overwrite_nothing(tmp_path, run_label, capsys):
    samples = run_label("rendered", "--count", 3, "--seed", 208)
    assert len(samples) == 3
    for sample in samples:
        model, depth_m = sample.camera_model, sample.depth_m.ravel()
        rays = model.unproject_pixels(model.get_pixel_coordinates())
        is_valid = np.isfinite(depth_m) & (depth_m > 0)
        plane_offsets = (rays / rays[:, 2:])[is_valid] @ sample.ground_plane * depth_m[is_valid]
        assert plane_offsets.max() == pytest.approx(1, abs=0.02)
        assert np.mean(depth_m > 0) > 0.95
    assert main(["label", "rendered", str(tmp_path / "out0")]) == 1
    assert "already exists" in capsys.readouterr().err
    assert samples[2].image.any()
