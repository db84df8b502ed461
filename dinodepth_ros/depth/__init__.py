"""Metric depth and point clouds from relative depth and sparse range measurements."""
