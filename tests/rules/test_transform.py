"""What holds for all of the passes."""

import dataclasses
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.script import tirx as T

import tvm_passes
from benchmarks import operations
from tests.fuzz.evaluator import Evaluator
from tests.rules.programs import CUDA
from tvm_passes import Options, transform
from tvm_passes.execution import build, sass
from tvm_passes.intrinsics import cuda, cuda_helpers
from tvm_passes.options import read_toml
from tvm_passes.rewriting.rewrite import Rule

ROOT = Path(__file__).parents[2]
SWITCHES = {
    "SelectToMinMax": "select_to_min_max",
    "NormalizeCasts": "normalize_casts",
    "RemoveUnitLoops": "remove_unit_loops",
    "SimplifyControlFlow": "simplify_control_flow",
    "SimplifyRamps": "simplify_ramps",
    "ExpandHalfDivision": "expand_half_division",
    "ExpandConstantDivision": "expand_constant_division",
    "ExpandPow": "expand_pow",
}


@T.prim_func(s_tir=True)
def everything(a: T.handle, H: T.Buffer((32,), "float16"), K: T.Buffer((32,), "int32")):
    """Something for each pass that TVM's own passes leave."""
    n = T.int32()
    A = T.match_buffer(a, (n,), "float32")
    for t in T.thread_binding(8, "threadIdx.x"):
        K[t] = T.Select(K[t] < K[t + 8], K[t + 8], K[t]) + T.Cast(
            "int32", T.pow(A[0], T.float32(2))
        )
        H[t] = H[t] / H[t + 8] / T.float16(8)
        for k in range(n):
            for once in range(T.min(n - k, 1), annotations={"disable_unroll": True}):
                if (k * 8 + t) // n < 8:
                    A[k + once] = T.float32(1)
        for v in T.vectorized(4):
            K[t * 4 + v] = K[(t * 4 + v) % (n * 4)]


def passes_that_acted(options=None, **context):
    with tvm_passes.trace() as trace, tvm_passes.pass_context(**context), build.source_only():
        build.build(everything, CUDA, options=options)
    return set(trace.passes["everything"])


@pytest.mark.parametrize("name", SWITCHES)
def test_a_pass_is_public_and_can_be_switched_off(name):
    assert name in transform.__all__
    assert getattr(transform, name)().info.name == f"tvm_passes.{name}"
    alone = Options(fold_div_mod=False)
    assert name in passes_that_acted(alone)
    assert name not in passes_that_acted(dataclasses.replace(alone, **{SWITCHES[name]: False}))
    assert name not in passes_that_acted(alone, disabled_pass=[f"tvm_passes.{name}"])


@pytest.mark.parametrize("name", SWITCHES)
def test_the_result_of_one_pass_builds_as_stock_and_is_a_fixed_point(name):
    make = getattr(transform, name)
    with CUDA, build.source_only():
        once = make()(tvm.IRModule({"everything": everything}))
        assert make()(once)["everything"].same_as(once["everything"])
        assert "everything_kernel" in build.cuda_source(build.build(once, CUDA, build.STOCK))


def test_the_manual_lists_every_rule():
    rules = set()
    for path in (ROOT / "tvm_passes/rules").glob("[a-z]*.py"):
        if path.stem != "divmod":
            module = importlib.import_module(f"tvm_passes.rules.{path.stem}")
            rules |= {r.name for r in vars(module).values() if isinstance(r, Rule)}
    listed = re.findall(
        r"^\| `([a-z0-9_]+)` \|", (ROOT / "docs/passes.md").read_text(), re.MULTILINE
    )
    assert set(listed) == rules | {"shared_reciprocal"}  # which is made for each loop


def test_the_presets():
    default = ROOT / "configs/default.toml"
    assert read_toml(default)["options"] == dataclasses.asdict(Options())
    assert Options.from_toml(default) == Options()
    loose = dataclasses.asdict(Options.from_toml(ROOT / "configs/loose.toml"))
    assert [name for name, on in loose.items() if not on] == ["enforce_bounds"]


def test_what_each_operation_costs():
    most = {
        "fp16 / fp16": 9,
        "bf16 / bf16": 10,
        "fp16 / 26": 5,
        "fp16 / 8": 2,
        "fp32 / 47": 8,
        "fp32 exp": 11,
        "fp32 sigmoid": 13,
        "int32 max, as a select": 1,
        "fp32 clamp, as selects": 2,
        "pow(x, 3)": 2,
        "pow(2, ceil(log2(x)))": 7,
    }
    costs = operations.operation_costs(build.OURS)
    assert all(0 < costs[name] <= most[name] for name in most), costs


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nvrtc_accepts_every_helper(arch):
    """The emulator runs only the models of the PTX instructions."""
    source = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
    source += "using int64_t = long long;\nusing uint64_t = unsigned long long;\n"
    for name, text in cuda_helpers.HELPERS.items():
        result, parameters = re.search(r"static __device__ \S+ (.*) \w+\((.*)\)", text).groups()
        names = ", ".join(parameter.split()[-1] for parameter in parameters.split(","))
        source += cuda.self_contained(name, text)
        source += f'extern "C" __global__ void test_{name}({result}* out, {parameters}) {{'
        source += f" *out = {cuda_helpers.PREFIX}{name}({names}); }}\n"
    assert set(sass.kernels(source, arch)) == {f"test_{name}" for name in cuda_helpers.HELPERS}


@pytest.mark.parametrize("bound", [False, True])
def test_data_that_may_wrap_does_not_turn_into_an_index(bound):
    out, x = tirx.decl_buffer((1,), "int32", "out"), tirx.Var("x", "int32")
    choice = tirx.Select(tirx.LT(out[0], out[0]), out[0], tirx.const(2**30, "int32"))
    store = tirx.BufferStore(out, tirx.Mul(x if bound else choice, 6), [0])
    func = tirx.PrimFunc([out], tirx.SeqStmt([tirx.Bind(x, choice), store]) if bound else store)
    result = tvm_passes.transform.SimplifyControlFlow()(tvm.IRModule({"f": func}))["f"]
    assert Evaluator(result)([np.ones(1, "int32")]) == [[-(2**31)]]
