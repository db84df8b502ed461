"""Readers of public depth datasets."""
