"""Measurements against stock TVM. Run each from the repository's root: `python -m benchmarks.X`."""
