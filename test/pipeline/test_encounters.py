"""A few of the encounters of benchmarks/encounters.py, with the real network."""

from itertools import islice

import numpy as np
import pytest
from support.encounters import MAX_RATIO, Encounter, score_frame


# With triangulation alone, each of these is over 30% too far in most frames.
@pytest.mark.parametrize(
    "seed", [12, 15, 18], ids=["slower person", "oncoming person", "faster cart"]
)
def test_moving_object_is_not_too_far(network, seed):
    encounter = Encounter(seed)
    frames = list(islice(encounter.render_frames(), 9))
    results = encounter.run_pipeline(frames, network.run, network.model.spec)
    scores = [
        score_frame(result, *frame[1:]) for result, frame in zip(results, frames, strict=True)
    ]
    ratios = np.array([score.object_ratio for score in scores if score.object_coverage])
    assert len(ratios) >= 5
    assert 0.7 < ratios.min() <= ratios.max() < MAX_RATIO
