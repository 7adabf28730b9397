"""Timings beside the fastest peer. Run `python -m benchmarks --help`."""
