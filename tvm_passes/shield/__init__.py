"""Keeps TVM's simplifier off data."""

from tvm_passes.splice import Step

STEPS: list[Step] = []
