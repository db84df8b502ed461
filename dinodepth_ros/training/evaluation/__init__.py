"""Depth metrics, and the comparison of models."""
