"""Benchmarks, and the runner and run folder that they share."""
