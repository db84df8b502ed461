import json
import pickle
import re
from importlib.util import find_spec
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.inference.single_image import predict_single_image
from dinodepth_ros.models.spec import IMAGE_INPUT, ModelSpec
from dinodepth_ros.tools.cli.main import main


@pytest.fixture
def image(recording):
    return cv2.cvtColor(next(iter(recording.images.values())), cv2.COLOR_RGB2BGR)


def test_near_ground_is_colored_red(tmp_path, image):
    cv2.imwrite(str(tmp_path / "hall.JPG"), image)
    assert main(["predict", str(tmp_path / "hall.JPG"), str(tmp_path / "depth.png")]) == 0
    bgr = cv2.imread(str(tmp_path / "depth.png"))
    assert bgr.shape == image.shape
    assert (bgr[470, 320].argmax(), bgr[170, 380].argmax()) == (2, 0)


def test_directory_and_video_inputs(tmp_path, image):
    for name in ("a.jpg", "a.png", "b.png"):
        cv2.imwrite(str(tmp_path / name), image)
    video = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 5, (640, 480))
    for _ in range(2):
        video.write(image)
    video.release()
    for source, out, names in [
        ("", "f", ["a.jpg", "a.png", "b"]),
        ("v.avi", "v", ["000000", "000001"]),
    ]:
        assert main(["predict", str(tmp_path / source), str(tmp_path / out)]) == 0
        assert sorted(file.stem for file in (tmp_path / out).iterdir()) == names


def test_unreadable_image_leaves_no_output(tmp_path, image, capsys):
    cv2.imwrite(str(tmp_path / "a.png"), image)
    (tmp_path / "b.png").touch()
    assert main(["predict", str(tmp_path), str(tmp_path / "out")]) == 1
    assert "b.png is not a readable image" in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 2


def test_grayscale_output_format_is_rejected(tmp_path, image, capsys):
    cv2.imwrite(str(tmp_path / "a.pgm"), image[..., 0])
    assert main(["predict", str(tmp_path / "a.pgm"), str(tmp_path / "depth.pgm")]) == 1
    assert "depth.pgm could hold only gray" in capsys.readouterr().err


def test_exported_model_rejects_other_aspect_ratios():
    square = ModelSpec(exported_px=(ModelSpec().compute_input_size((800, 800)),))
    echo = SimpleNamespace(model=SimpleNamespace(spec=square), run=dict)
    assert predict_single_image(echo, np.zeros((800, 800, 3), np.uint8))[IMAGE_INPUT].shape == (
        1,
        322,
        322,
        3,
    )
    assert predict_single_image(echo, np.zeros((600, 800, 3), np.uint8))[IMAGE_INPUT].shape == (
        1,
        322,
        322,
        3,
    )
    with pytest.raises(DinoDepthError, match="--size 1920x1080"):
        predict_single_image(echo, np.zeros((1080, 1920, 3), np.uint8))


@pytest.mark.live
@pytest.mark.slow
def test_bench_reports_every_part_as_text_and_json(tmp_path, capsys, monkeypatch):
    size = ["--size", "320x240", "--frames", "10", "--long-frames", "60"]
    monkeypatch.setattr("dinodepth_ros.tools.bench.rig.MAX_BATCH_COUNT", 1)
    assert main(["bench", *size, "--json", str(tmp_path / "b.json")]) == 0
    report = json.loads((tmp_path / "b.json").read_text())
    ours, stages_ms = report["pipeline"], report["pipeline"]["stages_ms"]
    assert re.search(f"frame_ms +{ours['frame_ms']:.2f}", capsys.readouterr().out)
    assert stages_ms.keys() >= {"decode", "network", "track", "motion", "pose net", "anchor"}
    assert sum(stages_ms.values()) <= ours["frame_ms"]
    assert ours["metric_share"] == 1
    shipped = report["baseline"]["as_shipped"]
    assert shipped["network_input"] == "686x518"
    assert shipped["our_speed_up"] == shipped["frame_ms"] / ours["frame_ms"]
    assert "all_but_network_1920x1080_ms" in report["one_core"]
    assert report["endurance"]["metric_share"] > 0.7  # so driving back and forth is sound
    assert report["endurance"]["peak_mb"] < 500
    assert report["rig"]["six_cameras"]["metric_share"] > 0.8
    assert 1 < report["rig"]["memory_ratio"] < 1.5
    assert report["live"]["depth_hz"] > 0 if find_spec("rclpy") else report["live"]["unmeasured"]


def test_bench_runs_only_the_named_parts(tmp_path):
    options = ["--pipeline", "--size", "320x240", "--frames", "3", "--json", f"{tmp_path}/b.json"]
    assert main(["bench", *options]) == 0
    report = json.loads((tmp_path / "b.json").read_text())
    assert list(report) == ["machine", "pipeline"]
    assert report["pipeline"]["metric_share"] == 1


def test_recording_can_be_pickled_for_the_endurance_process():
    recording = SimulatedRecording(SimulatedDrive(size_px=(64, 48)), frame_count=1, rate_hz=10)
    restored = pickle.loads(pickle.dumps(recording))
    assert np.array_equal(restored.drive.render_frame(0)[0], *recording.images.values())
