"""Measures speed and memory on this machine. Each part returns its results by name."""
