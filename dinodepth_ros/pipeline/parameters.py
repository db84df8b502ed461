"""The tuned constants of the pipeline's own stages, in one frozen class per stage."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SynchronizerParameters:
    """Durations are measured by the stamps of later images, never by a clock."""

    timeout_ns: int = 600_000_000  # for a frame's TF and odometry
    max_timeout_ns: int = 2_500_000_000  # for late odometry, if it is the only scale source
    latency_margin_ns: int = 300_000_000  # on odometry's median latency
    max_queue_length: int = 80
    batch_tolerance_ns: int = 25_000_000  # between a rig's simultaneous frames
    max_period_ns: int = 1_000_000_000  # of a camera whose period is not yet known
    min_reported_lead_s: float = 0.25
    # An unconfirmed time offset biases the scale if the speed varies by this ratio in this window.
    max_speed_ratio: float = 1.15
    speed_window_ns: int = 2_000_000_000


@dataclass(frozen=True)
class OdometrySourceParameters:
    """Offsets are between poses, in meters and radians."""

    min_offset: float = 0.05
    max_noise: float = 0.5  # a smaller offset must repeat, to be told from noise
    max_return_fraction: float = 0.35  # of the offset
    max_burst_length: int = 16  # of one source's consecutive samples
    history_length: int = 100  # in which a copy of a sample is recognized
    min_excursion_count: int = 3
    timeout_ns: int = 2_500_000_000  # since the last excursion, by the images' stamps


@dataclass(frozen=True)
class ScaleSourceParameters:
    max_range_age_ns: int = 250_000_000
    range_buffer_length: int = 60
    # Prior probabilities that the frame's origin is on the ground.
    base_on_ground_probability: float = 0.6
    footprint_on_ground_probability: float = 0.95
    # A base that has just tilted by more is not parallel to the ground in view.
    max_recent_tilt_rad: float = 0.04
    tilt_time_constant_s: float = 1.0
    min_height_m: float = 0.05  # of a camera above such a frame
    tilted_ground_timeout_ns: int = 500_000_000  # rejects an isolated good frame of a wrong mount


@dataclass(frozen=True)
class CrossCameraParameters:
    max_interval_ns: int = 120_000_000  # between paired frames
    max_simultaneous_ns: int = 1_000_000  # within which no motion is compensated
    compensation_sigma: float = 0.15  # relative to the motion between the frames
    max_anchor_count: int = 200
    extrinsics_tolerance: float = 0.03  # beyond it, the overlap is computed again


SYNCHRONIZER = SynchronizerParameters()
ODOMETRY_SOURCES = OdometrySourceParameters()
SCALE_SOURCES = ScaleSourceParameters()
CROSS_CAMERA = CrossCameraParameters()
