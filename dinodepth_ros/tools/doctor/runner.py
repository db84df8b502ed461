"""Runs the checks in order, as far as the libraries allow."""

from collections.abc import Iterator, Mapping

from dinodepth_ros.tools.doctor.libraries import REQUIRED_LIBRARIES, check_libraries
from dinodepth_ros.tools.doctor.result import CheckResult
from dinodepth_ros.tools.doctor.transport import check_transport


def run_checks(values: Mapping[str, str], camera_px: tuple[int, int]) -> Iterator[CheckResult]:
    """`values` are the settings that were given."""
    yield from (libraries := list(check_libraries()))
    yield check_transport()
    broken = {result.subject for result in libraries if result.severity == "FAULT"}
    if broken.intersection(REQUIRED_LIBRARIES):  # the settings and the other checks import them
        return
    from dinodepth_ros.core.settings import parse_settings
    from dinodepth_ros.tools.doctor.inference import (
        check_backends,
        check_cache,
        check_gpu,
        check_model,
    )

    settings = parse_settings(values)
    yield (gpu := check_gpu())
    yield from (backends := list(check_backends(broken, has_gpu=gpu.severity == "ok")))
    if any(result.severity == "ok" for result in backends):
        yield check_model(settings, camera_px)
    else:
        yield CheckResult("FAULT", "back ends", "none can run here", "see above")
    yield from check_cache()
