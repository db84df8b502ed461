"""Shared types, settings, errors and calibration files."""
