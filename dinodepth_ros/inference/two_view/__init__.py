"""Optical flow and a cost volume from two images, with their small networks, in NumPy."""
