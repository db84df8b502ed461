"""Bags, labeled images, public datasets and simulation."""
