"""Whether DDS is set up for raw images."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

from dinodepth_ros.core.dds import PROFILE_PATH, PROFILE_VARIABLES, get_profile_variable
from dinodepth_ros.tools.doctor.result import CheckResult

MIN_BUFFER_BYTES = 8 * 2**20  # a raw 1080p image, and what is sent beside it
RMEM_MAX_PATH = Path("/proc/sys/net/core/rmem_max")
SHARED_MEMORY = "/dev/shm"
_SUBJECT = "large messages"


def check_transport() -> CheckResult:
    middleware = os.environ.get("RMW_IMPLEMENTATION") or "rmw_fastrtps_cpp"
    if "fastrtps" in middleware:
        return _check_fast_dds()
    if "cyclone" not in middleware:
        return CheckResult("note", _SUBJECT, f"not checked for {middleware}")
    if not RMEM_MAX_PATH.exists():  # as in some containers
        return CheckResult("note", _SUBJECT, f"not checked, since there is no {RMEM_MAX_PATH}")
    limit = int(RMEM_MAX_PATH.read_text())
    text = f"Cyclone DDS may have a receive buffer of {limit / 1e6:.1f} MB"
    fix = (
        f"sudo sysctl -w net.core.rmem_max={2 * MIN_BUFFER_BYTES}, and in CYCLONEDDS_URI set "
        'Internal/SocketReceiveBufferSize to min="10MB"'
    )
    return (
        CheckResult("ok", _SUBJECT, text)
        if limit >= MIN_BUFFER_BYTES
        else CheckResult("note", _SUBJECT, text, fix)
    )


def _check_fast_dds() -> CheckResult:
    variable = get_profile_variable()
    fix = f"export {variable}={PROFILE_PATH} for the camera's driver and for the node"
    profile = os.environ.get(variable)
    if not profile and (other_variable := next(filter(os.environ.get, PROFILE_VARIABLES), None)):
        text = f"{other_variable} is set, but this ROS distribution expects {variable}"
        return CheckResult("note", _SUBJECT, text, fix)
    try:
        elements = ElementTree.parse(profile).findall(".//{*}segment_size") if profile else []
        segment = max((int(element.text or "") for element in elements), default=512 * 2**10)
    except (OSError, ValueError, ElementTree.ParseError) as error:
        return CheckResult("FAULT", _SUBJECT, f"cannot read the profile {profile}: {error}", fix)
    text = f"Fast DDS has a shared-memory segment of {segment / 1e6:.1f} MB"
    if segment < MIN_BUFFER_BYTES:
        return CheckResult("note", _SUBJECT, f"{text}, so raw images get lost or delayed", fix)
    if (free := shutil.disk_usage(SHARED_MEMORY).free) < 3 * segment:
        text += f" for each process, and {SHARED_MEMORY} has {free / 1e6:.0f} MB free"
        return CheckResult("note", _SUBJECT, text, "give Docker --shm-size 512m, or --ipc host")
    return CheckResult("ok", _SUBJECT, text)
