import numpy as np
import pytest
from support.bridge_harness import MESSAGE_BUILDER
from support.rig_harness import create_camera

from dinodepth_ros.datasets.sample_extraction import extract_samples
from dinodepth_ros.datasets.simulation.drive import START_NS, SimulatedRecording
from dinodepth_ros.geometry.rectification import sample_bilinear


@pytest.mark.parametrize("roll", [np.pi / 2, np.pi])
def test_samples_of_a_rolled_camera_are_upright(write_bag, roll):
    drive = create_camera("camera", [0.2, 0, 0.6, roll, 0.1, 0], seed=1).drive
    recording = SimulatedRecording(drive, frame_count=12, rate_hz=6)
    bag = write_bag(recording.generate_messages(MESSAGE_BUILDER))
    sample = extract_samples(bag, {}, use_ground_truth=False)[-1]
    image, landmarks = sample.target_image, sample.landmarks.select_precise()
    assert image.world_from_camera[2, 1] < -0.95  # its y axis points down
    _, depth_m = drive.render_frame((image.stamp_ns - START_NS) / 1e9)
    depth_m = np.rot90(depth_m, -round(roll / (np.pi / 2))).copy()
    assert depth_m.shape == image.rgb.shape[:2]
    expected_m = sample_bilinear(depth_m, image.camera_model.project_points(landmarks.rays)[0])
    actual_m = landmarks.rays[:, 2] / landmarks.inverse_range
    assert np.median(np.abs(actual_m / expected_m - 1)) < 0.1
