"""Why a frame has no metric depth or no scan: a code for programs, and a reason for people."""

from dataclasses import dataclass
from enum import Enum, auto


class StatusCode(Enum):
    """Diagnostics publish the lowercase name, under the key `status_code`."""

    OK = auto()
    # Inputs
    NO_IMAGES = auto()
    NO_CALIBRATION = auto()
    NO_TRANSFORM = auto()
    NO_ODOMETRY = auto()
    ODOMETRY_NOT_SYNCHRONIZED = auto()
    TIME_OFFSET_UNCONFIRMED = auto()
    NO_RANGE_READINGS = auto()
    # Inference
    NETWORK_LOADING = auto()
    NETWORK_STALLED = auto()
    INVALID_NETWORK_OUTPUT = auto()
    # Tracking
    IMAGE_DARK = auto()
    IMAGE_FROZEN = auto()
    NO_TEXTURE = auto()
    TRACKING_LOST = auto()
    # Contradictions between the inputs
    MULTIPLE_ODOMETRY_SOURCES = auto()
    IMAGE_ORIENTATION_CONFLICT = auto()
    FOCAL_LENGTH_CONFLICT = auto()
    # Metric scale
    NO_SCALE_SOURCE = auto()
    NO_PARALLAX = auto()
    ODOMETRY_INCONSISTENT = auto()
    NO_GROUND = auto()
    GROUND_TILTED = auto()
    NO_STEREO_MATCHES = auto()
    SCALE_CONFLICT = auto()
    MOVING_SCENE = auto()
    ALIGNMENT_FAILED = auto()
    # Obstacles
    NO_GROUND_PLANE = auto()
    SCAN_UNKNOWN = auto()


@dataclass(frozen=True)
class Status:
    code: StatusCode
    reason: str  # completes "waiting for ..."; no code may depend on its wording
    is_setup_error: bool = False  # only a change of configuration resolves it
    topics: tuple[str, ...] = ()  # input topics whose inactivity would explain it


OK = Status(StatusCode.OK, "")
NO_CALIBRATION = Status(StatusCode.NO_CALIBRATION, "the camera's calibration")
NO_PARALLAX = Status(
    StatusCode.NO_PARALLAX, "parallax: drive some way, with textured things in view"
)
NO_SCALE_SOURCE = Status(
    StatusCode.NO_SCALE_SOURCE,
    "odometry, of which there is none; camera_height or range_topic would also do",
)
