import os
from pathlib import Path

import pytest

from dinodepth_ros.models.registry import open_model

pytest.register_assert_rewrite("support")

# Each parallel worker gets cores of its own, or their thread pools would spin on each other.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    cores = sorted(os.sched_getaffinity(0))
    worker_cores = cores[
        int(worker.removeprefix("gw")) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    ]
    os.sched_setaffinity(0, worker_cores or cores)

DATA = Path(__file__).parents[2] / "shared" / "data"

SLOWEST_DIRECTORIES = {"cli", "pipeline", "training"}


def pytest_collection_modifyitems(items):
    """Schedule the long test files first, so that the parallel workers finish together."""
    items.sort(key=lambda item: item.path.parent.name not in SLOWEST_DIRECTORIES)


@pytest.fixture(scope="session", autouse=True)
def _isolate_directories(tmp_path_factory):
    """Every run exports its own graphs, so a stale cache cannot hide a broken export."""
    with pytest.MonkeyPatch.context() as patch:
        from huggingface_hub import constants

        patch.setenv("HF_HOME", constants.HF_HOME)
        own = tmp_path_factory.getbasetemp()
        shared = own.parent if worker else own
        patch.setenv("XDG_CACHE_HOME", os.environ.get("DINODEPTH_TEST_CACHE", f"{shared}/cache"))
        patch.setenv("ROS_HOME", str(tmp_path_factory.mktemp("ros")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _memoize_frames_and_inference():
    """Many tests share a drive. Each distinct image is rendered and inferred once per worker."""
    from support.memoization import memoize_backend_run, render_cached_frame

    from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
    from dinodepth_ros.inference.backends.cpu_backend import CpuBackend

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedDrive, "render_frame", render_cached_frame)
        patch.setattr(CpuBackend, "run", memoize_backend_run(CpuBackend.run))
        yield


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the shared data directory is not beside the checkout")
    return DATA


@pytest.fixture(scope="session")
def lite():
    return open_model("lite")


@pytest.fixture(scope="session")
def recording():
    from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording

    return SimulatedRecording(SimulatedDrive(seed=1), frame_count=24, rate_hz=8)


@pytest.fixture(scope="session")
def drive_messages(recording):
    from dinodepth_ros.datasets.bags.writer import create_rosbags_message
    from dinodepth_ros.ros.encoding import MessageBuilder

    return list(recording.generate_messages(MessageBuilder(create_rosbags_message)))


@pytest.fixture
def write_bag(tmp_path):
    from dinodepth_ros.datasets.bags.writer import BagWriter

    def write(messages, name="in"):
        with BagWriter(tmp_path / name) as writer:
            for topic, message in messages:
                writer.publish(topic, message)
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def network(lite):
    from dinodepth_ros.inference.session import InferenceSession

    return InferenceSession(lite, "cpu")
