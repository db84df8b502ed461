"""Harnesses and simulators that the tests and the benchmarks share."""
