"""Files that release 0.1.0 wrote must keep opening."""

import shutil

import numpy as np
import pytest
from support.pipeline_harness import SMALL_SIZE_PX, assert_depth_accurate

from dinodepth_ros import relative_depth
from dinodepth_ros.core.settings import Settings, parse_settings
from dinodepth_ros.datasets.bags.recorded_settings import read_recorded_settings
from dinodepth_ros.datasets.labeled_directory import read_labeled_images
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive


@pytest.mark.slow
def test_model_directory_gives_depth(data):
    rgb, true_m = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX).render_frame(0)
    depth = relative_depth(rgb, model=data / "released/model")
    assert_depth_accurate(depth * np.median(true_m), true_m, limit=0.2)


def test_stills_directory_opens_whole(data):
    samples = list(read_labeled_images(data / "released/stills"))
    assert len(samples) == 6
    for sample in samples:
        assert sample.image.shape[1::-1] == sample.camera_model.size_px
        assert (sample.depth_m > 0).mean() > 0.5


def test_recorded_settings_open_whole(data, write_bag):
    bag = write_bag([])
    shutil.copy(data / "released/dinodepth_settings.yaml", bag)
    assert parse_settings(read_recorded_settings(bag)) == Settings(
        image_topics=("/robot1/camera/image_raw/compressed",), odom_topic="/robot1/wheel_odom"
    )
