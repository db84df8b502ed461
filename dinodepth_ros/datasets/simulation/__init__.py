"""Rendered scenes and simulated tracks, with exact ground truth."""
