"""Obstacle detection from metric depth, the obstacle buffer, and the surround view of a rig."""
