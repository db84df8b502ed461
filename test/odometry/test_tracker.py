import cv2
import numpy as np
import pytest

from dinodepth_ros.odometry import tracker

MASK = tracker.compute_trackable_mask(np.ones((240, 320), bool))
NO_PIXELS = np.zeros((0, 2))


def create_texture(seed):
    noise = np.random.default_rng(seed).integers(40, 180, (60, 80, 1), np.uint8).repeat(3, axis=2)
    return cv2.resize(noise, (320, 240), interpolation=cv2.INTER_CUBIC)


RGB = create_texture(0)
GRAY = tracker.preprocess_tracking_image(RGB)
CORNERS_PX = tracker.detect_corners(GRAY, NO_PIXELS, MASK)


def track_corners(rgb, predicted_flow_px=0, mask=MASK):
    gray = tracker.preprocess_tracking_image(rgb)
    return tracker.track_features(GRAY, gray, CORNERS_PX, CORNERS_PX + predicted_flow_px, mask)


def test_subpixel_flow_is_recovered_despite_an_exposure_change():
    translated = cv2.warpAffine(RGB, np.array([[1, 0, 3.5], [0, 1, -2.25]]), (320, 240))
    pixels, is_tracked = track_corners(cv2.add(translated, (15, 15, 15, 0)))
    assert is_tracked.mean() > 0.8
    assert np.median(np.linalg.norm(pixels - CORNERS_PX - (3.5, -2.25), axis=1)) < 0.2


def test_large_flow_is_tracked_from_its_prediction():
    pixels, is_tracked = track_corners(np.roll(RGB, 70, axis=1), predicted_flow_px=(68, 0))
    assert is_tracked[CORNERS_PX[:, 0] < 220].mean() > 0.9
    assert np.median((pixels - CORNERS_PX)[is_tracked], axis=0) == pytest.approx((70, 0), abs=0.1)


def test_occluded_and_masked_tracks_are_rejected():
    occluded, mask, (x, y) = RGB.copy(), MASK.copy(), CORNERS_PX.T
    occluded[:, :160], mask[:60] = create_texture(1)[:, :160], 0
    _, is_tracked = track_corners(occluded, mask=mask)
    assert is_tracked[x < 150].mean() < 0.2
    assert not is_tracked[y < 60].any()
    assert is_tracked[(x > 200) & (y > 62)].mean() > 0.9


def test_new_corners_avoid_existing_tracks_and_respect_max_count():
    corners_px = tracker.detect_corners(GRAY, CORNERS_PX[:100], MASK, max_count=150)
    assert len(corners_px) == 50
    assert np.linalg.norm(corners_px[:, None] - CORNERS_PX[:100], axis=2).min() > 8


def test_sensor_noise_has_no_corners():
    noise = np.random.default_rng(0).normal(100, 1, (240, 320)).astype(np.uint8)
    assert len(tracker.detect_corners(noise, NO_PIXELS, MASK)) == 0


def test_blurred_noisy_image_is_tracked_at_half_resolution():
    rng, blurred = np.random.default_rng(0), cv2.GaussianBlur(RGB, (0, 0), 3) // 2 + 60
    previous, current = (
        tracker.preprocess_tracking_image((rgb + rng.normal(0, 9, (240, 320, 1))).astype(np.uint8))
        for rgb in (blurred, np.roll(blurred, 6, axis=1))
    )
    arguments = previous, current, CORNERS_PX, CORNERS_PX, MASK
    assert tracker.track_features(*arguments)[1].mean() < 0.3
    pixels, is_tracked = tracker.track_features_multiscale(*arguments)
    assert is_tracked.mean() > 0.6
    assert np.median((pixels - CORNERS_PX)[is_tracked], axis=0) == pytest.approx((6, 0), abs=0.2)
