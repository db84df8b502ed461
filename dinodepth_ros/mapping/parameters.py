"""The tuned constants of obstacle detection, in one frozen class per stage."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ObstacleParameters:
    max_range_heights: int = 16  # in camera heights; farther ground is at a grazing angle
    max_height_ratio: float = 1.4  # to `camera_height`; beyond it, a plane is not the ground
    min_valid_beam_fraction: float = 0.1
    margin_miss_penalty: float = 0.05  # in the image's top or bottom margin
    max_receded_ratio: float = 1.6  # of a detection's range to that of the point that it replaces
    max_confidence: int = 3


@dataclass(frozen=True)
class NegativeObstacleParameters:
    max_focal_px: int = 300
    noise_gray_levels: float = 0.4
    max_reference_count: int = 12
    # In camera heights.
    min_baseline: float = 0.5
    optimal_baseline: float = 0.9
    max_baseline: float = 2.5
    # Cost margins of a step over flat ground, ramps, reflections, and textured reflections.
    min_step_margins: tuple[float, ...] = (2.0, 0.1, 1.0, 1.0)
    min_ground_margin: float = 1.5  # of flat ground or a ramp over a step, for a full miss penalty
    ambiguous_miss_penalty: float = 0.3  # a true step's margin grows as its range falls
    ramp_margin_weight: float = 0.25  # with which it is added to that over textured reflections
    max_confidence: int = 8


@dataclass(frozen=True)
class ObstacleBufferParameters:
    association_fraction: float = 0.1  # of a point's range: the data association radius
    cell_size_fraction: float = 0.005  # of the maximum range; each cell keeps one point
    min_hit_count: int = 2  # to confirm a point
    max_point_count: int = 600


OBSTACLES = ObstacleParameters()
NEGATIVE_OBSTACLES = NegativeObstacleParameters()
OBSTACLE_BUFFER = ObstacleBufferParameters()
