"""The public passes."""

from tvm_passes.splice import Step

STEPS: list[Step] = []
