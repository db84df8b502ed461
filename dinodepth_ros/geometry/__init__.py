"""Rigid transforms, camera models, rectification, tiling and robust estimation."""
