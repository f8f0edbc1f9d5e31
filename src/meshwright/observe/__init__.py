"""Metrics, trackers, progress and the profiler."""
