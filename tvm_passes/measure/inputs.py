"""Arguments for a function whose signature is all that we know."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_passes.measure.tensors import Sparse

Function = tirx.PrimFunc | relax.Function
Sizes = Mapping[str, int | float]


def _layout(param: Any) -> tuple[list[Any], str | None] | None:
    """A parameter's shape and element type. A Relax shape has no type; a scalar has no layout."""
    if tirx.is_buffer_var(param):
        return list(param.shape), str(param.dtype)
    if isinstance(param.ty, tvm.ir.PrimType):
        return None
    if isinstance(param.ty, relax.TensorType) and isinstance(param.ty.shape, relax.ShapeExpr):
        return list(param.ty.shape.values), str(param.ty.dtype)
    if isinstance(param.ty, relax.ShapeType) and param.ty.values is not None:
        return list(param.ty.values), None
    raise ValueError(f"cannot make a value for parameter '{param.name}' of type {param.ty}")


def shape_variables(func: Function) -> list[tvm.ir.Var]:
    """The variables in the shapes of a function's parameters, in order of first use."""
    found: dict[tvm.ir.Var, None] = {}
    for shape, _ in filter(None, map(_layout, func.params)):
        for extent in shape:
            tvm_ffi.structural_walk(extent, (tvm.ir.Var, lambda var: found.setdefault(var)))
    return list(found)


def variables(func: Function) -> dict[str, str]:
    """The name and type of each value that a call must choose: sizes and scalar parameters."""
    scalars = [param for param in func.params if _layout(param) is None]
    return {var.name: str(var.ty.dtype) for var in [*shape_variables(func), *scalars]}


def evaluate(expression: Any, sizes: Sizes) -> int:
    """The value of an integer expression of named sizes."""

    def value(var: tvm.ir.Var) -> Any:
        if var.name not in sizes:
            raise ValueError(f"no value for the size '{var.name}'")
        return tirx.const(int(sizes[var.name]), str(var.ty.dtype))

    known = tvm_ffi.structural_map(expression, (tvm.ir.Var, value))
    return int(tvm.sym.Analyzer().simplify(known))


def placeholders(func: Function, sizes: Sizes) -> list[Any]:
    """Arguments at `sizes`, with a `Sparse` buffer for each tensor."""

    def argument(param: Any) -> Any:
        if (layout := _layout(param)) is None:
            if param.name not in sizes:
                raise ValueError(f"no value for the scalar '{param.name}'")
            return (float if "float" in str(param.ty.dtype) else int)(sizes[param.name])
        shape, dtype = tuple(evaluate(extent, sizes) for extent in layout[0]), layout[1]
        if min(shape, default=0) < 0:
            raise ValueError(f"'{param.name}' would have the shape {shape}")
        return shape if dtype is None else Sparse(shape, dtype)

    return [argument(param) for param in func.params]


def random_array(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> np.ndarray:
    """Floats in [-1, 1), and integers that are 0 or 1, so that most are valid as indices."""
    if "float" in dtype:
        drawn = rng.random(shape, np.float64 if dtype == "float64" else np.float32)
        return np.asarray(drawn * 2 - 1).astype(dtype, copy=False)
    return np.asarray(rng.integers(0, 2, shape, np.uint8)).astype(dtype)


def generate(func: Function, sizes: Sizes, seed: int = 0) -> list[Any]:
    """Random arguments at `sizes`. Outputs get random contents too, which shows a missed write."""
    rng = np.random.default_rng(seed)
    return [
        random_array(arg.shape, arg.dtype, rng) if isinstance(arg, Sparse) else arg
        for arg in placeholders(func, sizes)
    ]
