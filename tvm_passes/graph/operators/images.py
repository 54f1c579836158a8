"""Resampling of images, and the operators of object detection.

TVM computes coordinates and areas either in the image's own type, where 16 bits are too few, or in
float32, which is too little for a float64 image.
"""

from tvm import relax, te, tirx
from tvm.ir import prim

from tvm_passes.graph.operators.adapting import (
    Adapted,
    Builder,
    Definition,
    Legaliser,
    between_casts,
    converted,
    in_float32,
    type_of,
    with_arguments,
)
from tvm_passes.ir import Expr
from tvm_passes.rewriting.widening import in_float64


def _resized(builder: Builder, call: Expr, stock: Legaliser, x: Expr) -> Expr:
    """The call's result for the image `x`, in that image's type."""
    size = call.args[1]
    if type_of(x) != "float64":
        return stock(builder, with_arguments(call, x, size))
    builder = Adapted(builder, edit=in_float64)
    if call.attrs.method == "nearest_neighbor":
        return stock(builder, with_arguments(call, x, size))
    # With symbolic sizes, TVM cannot fold their ratio to a float32 constant.
    unknown = [tirx.Var("size", "int64") for _ in x.ty.shape]
    stand_in = relax.Var("x", relax.TensorType(unknown, "float64"))
    kernel = stock(builder, with_arguments(call, stand_in, size))
    result = relax.TensorType(call.ty.shape, "float64", call.ty.vdevice)
    return relax.call_tir(kernel.args[0], [x, *kernel.args[1].fields[1:]], result)


def _resize(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM's also ignores `out_dtype`."""
    x, types = call.args[0], {type_of(call), type_of(call.args[0])}
    if len(types) > 1:
        x = builder.normalize(converted(x, "float64" if "float64" in types else "float32"))
    return converted(builder.normalize(_resized(builder, call, stock, x)), type_of(call))


def _affine_grid(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    if type_of(call) != "float64":
        return in_float32(builder, call, stock)

    def coordinate(index: Expr, size: Expr) -> Expr:
        """From -1 to 1, which are the first and last cells' centres, or else their outer edges."""
        span = tirx.max(size - 1, 1) if call.attrs.align_corners else size
        return (2 * index + 1 - size).astype("float64") / span.astype("float64")

    def affine_grid(matrices: te.Tensor, shape: list[Expr]) -> te.Tensor:
        def element(item: Expr, row: Expr, *at: Expr) -> Expr:
            point = [*map(coordinate, at[::-1], shape[:1:-1]), prim.FloatImm("float64", 1)]
            return sum(matrices(item, row, k) * x for k, x in enumerate(point))

        return te.compute(shape, element, "affine_grid")

    return builder.call_te(affine_grid, call.args[0], call.ty.shape)


DEFINITIONS: dict[str, Definition] = {
    "image.resize2d": _resize,
    "image.resize3d": _resize,
    "image.affine_grid": _affine_grid,
    "image.grid_sample": in_float32,
    "vision.multibox_transform_loc": in_float32,
    "vision.roi_align": in_float32,
    "vision.get_valid_counts": between_casts,
    "vision.non_max_suppression": between_casts,
    "vision.all_class_non_max_suppression": between_casts,
}
