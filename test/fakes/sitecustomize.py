"""Hides the libraries before the product starts."""

import import_blocker  # noqa: F401
