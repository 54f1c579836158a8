"""A type checker for TIR. TVM's `verify_well_formed` accepts `Add(float32, int64)`."""

import tvm_ffi
from tvm import ir, tirx

ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max)
INTEGER_ONLY = (tirx.FloorDiv, tirx.FloorMod, tirx.LShift, tirx.RShift)
BITWISE = (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
KEEP_THEIR_TYPE = ("tirx.floor", "prim.ceil", "tirx.fabs", "tirx.trunc", "tvm_passes.keep")


def _type(node):
    """(element type, lanes), or the type itself for what is not a number."""
    if not isinstance(node.ty, ir.PrimType):
        return node.ty, 1
    dtype = node.ty.dtype
    return str(dtype.with_lanes(1)), dtype.lanes


def _is_integer(node):
    return _type(node)[0].startswith(("int", "uint"))


def _accessed(buffer, indices):
    """The type that an access moves, or None if its indices are wrong."""
    if len(indices) != len(buffer.ty.shape) or not all(map(_is_integer, indices)):
        return None
    if any(_type(index)[1] != 1 for index in list(indices)[:-1]):
        return None
    dtype = buffer.ty.dtype.dtype
    return str(dtype.with_lanes(1)), dtype.lanes * (_type(indices[-1])[1] if indices else 1)


def _same(*nodes):
    return len({_type(node) for node in nodes}) == 1


def _is_test(condition, lanes=1):
    return _type(condition) in (("bool", 1), ("bool", lanes))


def _call(e):
    name = getattr(e.op, "name", "")
    if name.endswith(".if_then_else"):
        return _is_test(e.args[0]) and _same(e, e.args[1], e.args[2])
    return name not in KEEP_THEIR_TYPE or _same(e, e.args[0])


RULES = [
    (ARITHMETIC + BITWISE, lambda e: _same(e, e.a, e.b)),
    (INTEGER_ONLY, lambda e: _same(e, e.a, e.b) and _is_integer(e)),
    (COMPARISONS, lambda e: _same(e.a, e.b) and _type(e) == ("bool", _type(e.a)[1])),
    ((tirx.And, tirx.Or), lambda e: _same(e, e.a, e.b) and _type(e)[0] == "bool"),
    (tirx.Not, lambda e: _same(e, e.a) and _type(e)[0] == "bool"),
    (tirx.BitwiseNot, lambda e: _same(e, e.a)),
    (tirx.Cast, lambda e: _type(e)[1] == _type(e.value)[1]),
    (
        tirx.Select,
        lambda e: _same(e, e.true_value, e.false_value) and _is_test(e.condition, _type(e)[1]),
    ),
    (tirx.Broadcast, lambda e: _type(e.value) == (_type(e)[0], 1) and _type(e)[1] == int(e.lanes)),
    (tirx.Ramp, lambda e: _same(e.base, e.stride) and _type(e.base) == (_type(e)[0], 1)),
    (tirx.Let, lambda e: _same(e.var, e.value) and _same(e, e.body)),
    (ir.TensorLoad, lambda e: _type(e) == _accessed(e.source, e.indices)),
    (ir.Call, _call),
    (tirx.BufferStore, lambda s: _type(s.value) == _accessed(s.buffer, s.indices)),
    (tirx.Bind, lambda s: not isinstance(s.var.ty, ir.PrimType) or _same(s.var, s.value)),
    (tirx.For, lambda s: _same(s.loop_var, s.min, s.extent) and _is_integer(s.loop_var)),
    ((tirx.IfThenElse, tirx.While), lambda s: _is_test(s.condition)),
]


def type_errors(node):
    """Describe each ill-typed node under `node`, innermost first."""
    errors = []

    def checked_by(rule):
        def check(part):
            if not rule(part):
                errors.append(f"ill-typed {type(part).__name__}: {part}")

        return check

    tvm_ffi.structural_walk(node, [(kinds, checked_by(rule)) for kinds, rule in RULES])
    return errors
