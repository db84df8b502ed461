"""Visual odometry: feature tracks, a sliding window, and the scale that wheel odometry gives it."""
