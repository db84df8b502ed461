"""The `dinodepth` command."""
