from functools import partial

import pytest

from dinodepth_ros.core.calibration import read_calibration, read_mask
from dinodepth_ros.core.errors import DinoDepthError


@pytest.mark.parametrize("read_file", [read_mask, partial(read_calibration, image_topic="")])
def test_tilde_expands_unless_user_is_unknown(read_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(DinoDepthError, match=f"{tmp_path}/robot/front: No such file"):
        read_file("~/robot/front")
    with pytest.raises(DinoDepthError, match="~mistyped/front: No such file"):
        read_file("~mistyped/front")
