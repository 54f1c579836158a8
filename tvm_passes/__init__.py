"""TIR passes for Apache TVM: fast dynamic-shape CUDA kernels that keep your program's values.

Importing the package registers the pipeline "tvm_passes".
"""

from tvm.tirx.compilation_pipeline import register_tir_pipeline

from tvm_passes import pipeline as _pipeline
from tvm_passes import transform
from tvm_passes.options import Options
from tvm_passes.pipeline import pass_context

__all__ = ["Options", "pass_context", "transform"]

register_tir_pipeline(_pipeline.NAME, _pipeline.pipeline)
