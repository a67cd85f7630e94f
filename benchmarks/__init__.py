"""Timings beside the peers. `python scripts/benchmark.py NAME` runs one module."""
