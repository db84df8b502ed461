"""Losses, recipes, the training loop and evaluation."""
