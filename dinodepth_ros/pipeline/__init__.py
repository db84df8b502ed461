"""Events in, results out; no threads, clocks or files."""
