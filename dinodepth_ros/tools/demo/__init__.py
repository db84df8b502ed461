"""`dinodepth demo`."""
