"""Check the emitted float sequences on every input.

    python -m tests.rules.exhaustive [--sample N] [--seed S] [CHECK ...]

Each check builds a kernel through the passes and runs it on the GPU, or else as CUDA source on the
CPU. There the hardware's reciprocal is a model: the correctly rounded one, and each neighbour.
The kernel holds its own reference, so that 2^32 results need not be moved: a thread takes one
16-bit pattern, pairs it with all 65,536 others, and counts the wrong results.
"""

import argparse
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Var
from tvm.ir.prim import EQ, GE, LE, LT, NE, And, Cast, Div, Not, Or, Select
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as B

from tvm_passes import intrinsics, ir, transform
from tvm_passes.execution.devices import Device

PATTERNS = 2**16
# Zeros, the least and greatest subnormals, ones, the largest values, infinities and NaNs.
EDGES = [
    sign | bits
    for sign in (0, 0x8000)
    for bits in (
        0,
        1,
        0x7F,
        0x80,
        0x3FF,
        0x400,
        0x3C00,
        0x3F80,
        0x7BFF,
        0x7C00,
        0x7F7F,
        0x7F80,
        0x7FFF,
    )
]


# CUDA's headers convert halves in software on a CPU, which would take most of the time.
NATIVE_HALVES = """
#pragma GCC target("f16c,fma")
#include <immintrin.h>
#define __half2float(h) _cvtsh_ss(__half_raw(h).x)
#define __float2half_rn(x) __half(__half_raw{_cvtss_sh(x, 0)})
"""


def u32(value):
    return tirx.const(value, "uint32")


def kernel(is_right, on_cuda):
    """wrong[t] counts the `other` for which is_right(own[t], other) fails. Both are uint32."""
    n = Var("n", "int32")
    with IRBuilder() as builder, B.prim_func(s_tir=True):
        B.func_attr({"global_symbol": "main", "tirx.noalias": True})
        own, wrong = (B.arg(name, B.Buffer((n,), "uint32")) for name in ("own", "wrong"))
        threads = B.thread_binding(0, n, thread="blockIdx.x") if on_cuda else B.serial(n)
        with threads as t, B.serial(PATTERNS) as other:
            missed = Cast("uint32", Not(is_right(own[t], Cast("uint32", other))))
            B.buffer_store(wrong, wrong[t] + missed, [t])
    return builder.get()


def _division(dtype, shared):
    """float64 has over twice the bits, so its quotient rounds to the correct 16-bit one."""
    infinity = 0x7C00 if dtype == "float16" else 0x7F80

    def bits(x):
        return Cast("uint32", tirx.reinterpret("uint16", x))

    def wide(pattern):
        return Cast("float64", tirx.reinterpret(dtype, Cast("uint16", pattern)))

    def is_right(own, other):
        a, b = (other, own) if shared else (own, other)
        want = B.bind(bits(Cast(dtype, Div(wide(a), wide(b)))))
        got = Var("got", "uint32")
        both_nan = And(*(LT(u32(infinity), x & u32(0x7FFF)) for x in (got, want)))
        quotient = Div(*(tirx.reinterpret(dtype, Cast("uint16", x)) for x in (a, b)))
        return tirx.Let(got, bits(quotient), Or(EQ(got, want), both_nan))

    return is_right


def power_is_right(high, low):
    """The result is a power of two, not below x, and less than twice x; said in integers."""
    x = B.bind((high << u32(16)) | low)
    power = tirx.pow(tirx.const(2, "float32"), tirx.ceil(tirx.log2(tirx.reinterpret("float32", x))))
    got = B.bind(tirx.reinterpret("uint32", power))
    one = u32(2**23)
    subnormal = And(EQ(got & (got - u32(1)), u32(0)), LT(got, x + x))
    normal = And(EQ(got & u32(2**23 - 1), u32(0)), LT(got - x, one))
    positive = And(GE(got, x), Select(LE(x, one), subnormal, normal))
    is_nan = LT(u32(0x7F800000), got & u32(0x7FFFFFFF))
    nonzero = Select(LE(x, u32(0x7F800000)), positive, is_nan)
    return Select(EQ(x & u32(0x7FFFFFFF), u32(0)), EQ(got, u32(0)), nonzero)


def _float32(high, low):
    return B.bind(tirx.reinterpret("float32", (high << u32(16)) | low))


def _same(got, want):
    got, want = B.bind(got), B.bind(want)
    bits = (tirx.reinterpret("uint32", x) for x in (got, want))
    return Or(EQ(*bits), And(NE(got, got), NE(want, want)))


def _constant_division(c):
    def is_right(high, low):
        x, divisor = _float32(high, low), tirx.FloatImm("float32", float(np.float32(c)))
        exact = Div(Cast("float64", x), tirx.FloatImm("float64", divisor.value))
        return _same(Div(x, divisor), Cast("float32", exact))

    return is_right, transform.ExpandConstantDivision, intrinsics.divide_split


def _function(function, ulps):
    """Within `ulps` units in the last place of the float64 result, and with its sign."""

    def is_right(high, low):
        x = _float32(high, low)
        got, want = B.bind(function(x)), B.bind(function(Cast("float64", x)))
        exponent = tirx.reinterpret("uint64", want) & tirx.const(0x7FF << 52, "uint64")
        size = tirx.max(tirx.reinterpret("float64", exponent), tirx.const(2.0**-126, "float64"))
        allowed = size * tirx.const(ulps * 2.0**-23, "float64")
        rounded = Cast("float32", want)
        signs = (tirx.reinterpret("uint32", y) >> u32(31) for y in (got, rounded))
        close = And(LT(tirx.abs(Cast("float64", got) - want), allowed), EQ(*signs))
        return Or(_same(got, rounded), close)

    return is_right, None, None


# name: what to check, and if a rule writes it, the pass and the intrinsic that it must emit
CHECKS = {
    "fp16-division": (_division("float16", False), transform.ExpandHalfDivision, intrinsics.divide),
    "fp16-shared-division": (
        _division("float16", True),
        transform.ExpandHalfDivision,
        intrinsics.divide_shared,
    ),
    "bf16-division": (
        _division("bfloat16", True),
        transform.ExpandHalfDivision,
        intrinsics.divide_shared,
    ),
    "power": (power_is_right, transform.ExpandPow, intrinsics.ceil_power_of_two),
    "power-llvm": (power_is_right, transform.ExpandPow, intrinsics.ceil_power_of_two),
    "over-root-2": _constant_division(2**0.5),
    "over-384": _constant_division(384),
    "over-1e-6": _constant_division(1e-6),
    "exp": _function(tirx.exp, 2),
    "exp10": _function(tirx.exp10, 2),
    "sigmoid": _function(tirx.sigmoid, 4),
    "sin": _function(tirx.sin, 2),
    "cos": _function(tirx.cos, 2),
}


def _with_reciprocal_errors(func, emitted, errors):
    """Repeat the counting statement with the reciprocal off by each number of ulps."""

    def moved(call, error):
        if not emitted.made(call):
            return call
        a, b, r = call.args
        bits = tirx.reinterpret("uint32", r)
        inexact = And(NE(bits & u32(2**23 - 1), u32(0)), EQ(r, r))
        off = tirx.reinterpret("float32", Select(inexact, bits + u32(error % 2**32), bits))
        return emitted(a, b, off)

    def repeated(store):
        copies = [tvm_ffi.structural_map(store, (Call, lambda c, e=e: moved(c, e))) for e in errors]
        return ir.seq(copies)

    body = tvm_ffi.structural_map(func.body, (tirx.BufferStore, repeated))
    return tvm.tirx.transform.ConvertSSA()(tvm.IRModule({"main": func.with_body(body)}))["main"]


def build(name, device, errors=(-1, 0, 1)):
    """The program for a check. `errors` apply where the reciprocal is a model."""
    is_right, make_pass, emitted = CHECKS[name]
    func = kernel(is_right, device.name != "llvm")
    if make_pass is not None:
        with device.target:
            func = make_pass()(tvm.IRModule({"main": func}))["main"]
        calls = []
        tvm_ffi.structural_walk(func.body, (Call, lambda call: calls.append(call)))
        assert any(map(emitted.made, calls)), f"the pass did not emit {emitted.name}"
    if device.name != "emulator" or "division" not in name:
        return device.build(func, sanitize=False)
    with _prefixed(NATIVE_HALVES if _has_native_halves() else ""):
        return device.build(_with_reciprocal_errors(func, emitted, errors), sanitize=False)


def _has_native_halves():
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and {"f16c", "fma"} <= set(cpu.read_text().split())


@contextmanager
def _prefixed(text):
    """CUDA source that is generated inside starts with `text`."""
    hook = "tvm_callback_cuda_postproc"
    tvm_ffi.register_global_func(hook, lambda source, _: text + source)
    try:
        yield
    finally:
        tvm_ffi.remove_global_func(hook)


def patterns(sample=None, seed=0):
    """Every 16-bit pattern, or the edges and a seeded sample."""
    if sample is None:
        return np.arange(PATTERNS, dtype="uint32")
    drawn = np.random.default_rng(seed).choice(PATTERNS, sample, replace=False)
    return np.union1d(EDGES, drawn).astype("uint32")


def failures(program, own):
    """{pattern: how many of its results are wrong}"""
    found = {}
    for part in np.array_split(own, -(-len(own) // 2048)):
        wrong = program(part, np.zeros_like(part)).args[1]
        found |= {int(p): int(count) for p, count in zip(part, wrong, strict=True) if count}
    return found


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of: {', '.join(CHECKS)}")
    parser.add_argument("--sample", type=int, help="try N of the 65,536 patterns, and the edges")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"unknown check '{unknown.pop()}'; known: {', '.join(CHECKS)}")
    if args.sample is not None and not 0 <= args.sample <= PATTERNS:
        parser.error(f"--sample must be from 0 to {PATTERNS}")
    own, failed = patterns(args.sample, args.seed), False
    for name in args.checks or CHECKS:
        device = Device("llvm") if name.endswith("llvm") else Device.for_cuda()
        start = time.monotonic()
        found = failures(build(name, device), own)
        where = {"gpu": "the GPU", "llvm": "llvm", "emulator": "the CPU, as CUDA source"}[
            device.name
        ]
        verdict = f"{sum(found.values()):,} wrong" + (
            f", first at {min(found):#06x}" if found else ""
        )
        print(
            f"{name}: {len(own) * PATTERNS:,} inputs on {where}: {verdict}"
            f" ({time.monotonic() - start:.0f} s)",
            flush=True,
        )
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
