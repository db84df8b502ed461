"""The Fast DDS profile for raw images, and the environment variable that selects it."""

import os
from pathlib import Path

PROFILE_PATH = Path(__file__).with_name("large_images.xml")
FAST_DDS_2_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
FAST_DDS_3_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
PROFILE_VARIABLES = (FAST_DDS_2_VARIABLE, FAST_DDS_3_VARIABLE)


def get_profile_variable() -> str:
    """Return the name of the variable that selects the profile in the sourced ROS distribution."""
    # The rclpy wheels leave ROS_DISTRO unset, and scripts/install takes Jazzy's.
    distribution = os.environ.get("ROS_DISTRO") or "jazzy"
    if distribution in ("humble", "iron", "jazzy"):
        return FAST_DDS_2_VARIABLE
    # Kilted still reads the deprecated name, and prefers it if both are set.
    if distribution == "kilted" and os.environ.get(FAST_DDS_2_VARIABLE):
        return FAST_DDS_2_VARIABLE
    return FAST_DDS_3_VARIABLE
