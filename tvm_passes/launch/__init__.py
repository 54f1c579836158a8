"""Passes that move work from a CUDA kernel to the host code that launches it."""
