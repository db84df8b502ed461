from unittest.mock import patch

import pytest
from support.report_bags import FakeInferenceSession, create_drive_messages, write_drive_bag

from dinodepth_ros.tools.report.generator import collect_report_data
from dinodepth_ros.tools.run import runner


@pytest.fixture(autouse=True)
def _patch_inference_session(monkeypatch):
    monkeypatch.setattr(runner, "InferenceSession", FakeInferenceSession)


@pytest.fixture
def create_report(tmp_path):
    """Return a function that writes `messages` to a bag, and returns its report's content."""

    def create(messages, **overrides):
        return collect_report_data(write_drive_bag(tmp_path / "in", messages), overrides)

    return create


@pytest.fixture(scope="session")
def good_bag(tmp_path_factory):
    return write_drive_bag(tmp_path_factory.mktemp("report") / "good", create_drive_messages())


@pytest.fixture(scope="session")
def good_report(good_bag):
    with patch.object(runner, "InferenceSession", FakeInferenceSession):
        return collect_report_data(good_bag, {})
