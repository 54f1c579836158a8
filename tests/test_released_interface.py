"""A program written against version 0.1.0 (commit fb141d6) still runs.

This file uses only what that version's manual offered, and passes on that commit too. Add to the
package, but do not edit this to make a change pass.
"""

import inspect
import json
import re
import runpy
import sys

import numpy as np
import pytest
import tvm
from tvm import relax, te, topi

import tvm_passes
from tvm_passes import Options, Trace, pass_context, trace, transform

CUDA = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
PASSES = {
    "FoldDivMod": "fold_div_mod",
    "SkipEmptyLaunches": "skip_empty_launches",
    "NarrowIndices": "narrow_indices",
    "ExpandIndexDivision": "expand_index_division",
    "SelectToMinMax": "select_to_min_max",
    "NormalizeCasts": "normalize_casts",
    "RemoveUnitLoops": "remove_unit_loops",
    "SimplifyControlFlow": "simplify_control_flow",
    "SimplifyRamps": "simplify_ramps",
    "ExpandHalfDivision": "expand_half_division",
    "ExpandConstantDivision": "expand_constant_division",
    "ExpandPow": "expand_pow",
}
LIBERTIES = "assume_no_nan", "inexact_reciprocal", "clamp_to_finite"


def on_matrix(operation):
    x = te.placeholder((te.var("rows", "int64"), te.var("cols", "int64")), name="x")
    return te.create_prim_func([x, operation(x)], index_dtype_override="int64")


def test_options(tmp_path):
    defaults = dict.fromkeys([*PASSES.values(), "protect_data"], True)
    defaults |= dict.fromkeys(LIBERTIES, False)
    assert {name: getattr(Options(), name) for name in defaults} == defaults
    flipped = {name: not value for name, value in defaults.items()}
    lines = "".join(f"{name} = {str(value).lower()}\n" for name, value in flipped.items())
    for text in (lines, f"[options]\n{lines}"):
        (tmp_path / "options.toml").write_text(text)
        assert Options.from_toml(path=tmp_path / "options.toml") == Options(**flipped)
    assert Options.from_dict(values=flipped) == Options(**flipped)


def test_both_ways_to_build_give_the_programs_value():
    func = on_matrix(lambda x: topi.cast(x, "int32"))
    with pass_context(opt_level=3, options=Options(expand_pow=False)) as context:
        built = [tvm.compile(func, "llvm")]
    assert context.opt_level == 3
    built.append(tvm.compile(func, "llvm", tir_pipeline="tvm_passes"))
    for executable in built:
        out = tvm.runtime.empty((1, 3), "int32")
        executable(tvm.runtime.tensor(np.float32([[np.nan, 1e20, -2.5]])), out)
        assert out.numpy().tolist() == [[0, 2**31 - 1, -2]]


def test_a_trace_and_each_pass_alone():
    schedule = tvm.s_tir.Schedule(on_matrix(topi.transpose))
    fused = schedule.fuse(*schedule.get_loops(schedule.get_sblock("T_transpose")))
    for loop, axis in zip(
        schedule.split(fused, [None, 64]), ("blockIdx", "threadIdx"), strict=True
    ):
        schedule.bind(loop, f"{axis}.x")
    with pass_context(disabled_pass=["tvm_passes.ExpandIndexDivision"]), trace() as traced, CUDA:
        tvm.compile(schedule.mod, CUDA)
    assert isinstance(traced, Trace) and sum(traced.rules["main"].values()) > 0
    assert {"NarrowIndices", "ExpandIndexDivision"} & {*traced.passes["main"]} == {"NarrowIndices"}
    (small,), (huge,) = (traced.kernels("main", rows=n, cols=n) for n in (3, 2**17))
    assert small != huge and traced.kernels("main", rows=0, cols=3) == []
    for name in PASSES:
        one = getattr(transform, name)(options=Options())
        assert one.info.name == f"tvm_passes.{name}" and "main" in one(schedule.mod)


# The arguments that may be positional, and those that take a keyword.
SIGNATURES = {
    "tune": (
        "mod target work_dir trials",
        "shapes=() functions=None runner='local' options=None stock=False timeout=60 progress=True",
    ),
    "apply": ("mod target work_dir", "estimate=False"),
    "compare": ("mod target builds", "shapes=() functions=None runner='local' rounds=5 timeout=60"),
    "Sample": ("sizes weight=1.0", ""),
    "Tracker": ("key host='127.0.0.1' port=9190", ""),
    "Build": ("", "stock=False options=None work_dir=None"),
    "Applied": ("mod tuned missing estimate", ""),
    "Report": ("results skipped estimate plot", ""),
    "Config": (
        "",
        "file target trials=None functions=None shapes=() runner='local' timeout=60 "
        "options=<factory>",
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_tuners_arguments_keep_their_names_places_and_defaults(name):
    positional, keywords = map(str.split, SIGNATURES[name])
    parameters = inspect.signature(getattr(tvm_passes.autotune, name)).parameters.values()
    now = {p.name if p.default is p.empty else f"{p.name}={p.default!r}": p for p in parameters}
    in_order = [one for one, p in now.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert in_order[: len(positional)] == positional and set(keywords) <= now.keys()
    assert all("=" in new for new in now.keys() - {*positional, *keywords})


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command line in a folder that has kernel.json, model.json and options.toml."""
    monkeypatch.chdir(tmp_path)
    x = relax.Var("x", relax.TensorType([te.var("rows", "int64"), 8], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.exp(x))
    kernel = tvm.IRModule({"main": on_matrix(lambda x: topi.cast(x, "int32"))})
    (tmp_path / "kernel.json").write_text(tvm.ir.save_json(kernel))
    (tmp_path / "model.json").write_text(tvm.ir.save_json(builder.get()))
    (tmp_path / "options.toml").write_text("expand_pow = false")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tvm-passes", *line.split()])
        with pytest.raises(SystemExit) as exited:
            runpy.run_module("tvm_passes", run_name="__main__")
        out, err = capsys.readouterr()
        assert exited.value.code == 0, err
        return out

    return run


FLAGS = {
    "demo": "--shape --config --arch --device --json",
    "report": "--shape --function --config --arch --json",
    "opt": "--pass --diff --cuda --lower --function --config --arch --device -o --output",
    "check": "--shape --function --config --device --json",
    "bench": "--shape --function --config --device --rounds --json",
    "export": "-o --output --config --arch --device",
    "tune": "--config --work-dir --trials --estimate",
    "serve": "--key --tracker --host --port",
}


def test_every_flag_is_there(command):
    for name, flags in FLAGS.items():
        assert set(flags.split()) <= set(re.findall(r"-[\w-]+", command(f"{name} -h"))), name
    assert command("--version").startswith("tvm-passes ")


def assert_fields(value, form):
    """A dictionary may have more fields than `form`. A list has items, which all fit its one."""
    if isinstance(form, dict):
        for name in form:
            assert_fields(value[name], form[name])
    elif isinstance(form, list):
        assert value
        for item in value:
            assert_fields(item, form[0])
    else:
        assert isinstance(value, form)


TOTAL = dict.fromkeys(["instructions", "divisions", "spills"], int)
FIGURES = TOTAL | {"kernels": [str], "registers": int}
ROW = {"function": str, "sizes": dict, "stock": FIGURES, "ours": FIGURES}
REPORT = {
    "arch": str,
    "functions": [ROW | {"passes": [str], "rules": dict, "divisions_left": list}],
    "total": {"stock": TOTAL, "ours": TOTAL},
}
DIFFERENCE = dict.fromkeys(["cause", "intended", "detail", "inputs"], str)
CHECKED = {"function": str, "runs": int, "differences": [DIFFERENCE], "failures": list}
TIMES = dict.fromkeys(["stock", "ours"], {"median": float, "spread": float})  # noqa: RUF024
TIMED = {"function": str, "sizes": {"rows": int}} | TIMES


@pytest.mark.parametrize(
    ("line", "form"),
    [
        ("report kernel.json --shape rows=3 --shape cols=5 --function main --arch sm_80", REPORT),
        (
            "check kernel.json --shape rows=9,cols=7 --function main --device llvm",
            {"device": str, "functions": [CHECKED]},
        ),
        (
            "bench model.json --shape rows=3 --function main --device llvm --rounds 1",
            {"device": str, "hardware": str, "functions": [TIMED], "load": TIMES},
        ),
        pytest.param(
            "demo --shape batch=1,length=2,past=1 --arch sm_90 --device emulator",
            REPORT | {"device": str, "wrong": dict},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["report", "check", "bench", "demo"],
)
def test_the_json_has_its_fields(command, line, form):
    assert_fields(json.loads(command(f"{line} --config options.toml --json")), form)


@pytest.mark.slow
def test_opt_and_export(command, tmp_path):
    assert "\n+" in command("opt kernel.json --pass NormalizeCasts --diff --device llvm")
    assert "def main" in command("opt kernel.json --lower --function main --config options.toml")
    command("opt kernel.json --cuda --arch sm_80 -o out.cu")
    assert "__global__" in (tmp_path / "out.cu").read_text()
    command("export kernel.json --arch sm_80 --config options.toml --output cuda.so")
    assert (tmp_path / "cuda.so").read_bytes().count(b"\x7fELF") == 2  # one is the cubin
    command("export model.json --device llvm -o model.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    assert (vm["main"](tvm.runtime.tensor(np.zeros((3, 8), "float32"))).numpy() == 1).all()


@pytest.mark.slow
def test_tuning(command, tmp_path):
    autotune, path = tvm_passes.autotune, tmp_path / "tune.toml"
    path.write_text(
        'file = "kernel.json"\ntarget = "llvm"\ntrials = 9\nfunctions = ["main"]\n'
        'runner = "local"\ntimeout = 60\n[[shapes]]\nsizes = { rows = 8, cols = 16 }\nweight = 3\n'
        "[options]\nassume_no_nan = true\n"
    )
    assert "main" in command("tune --config tune.toml --work-dir work --trials 1")
    config = autotune.Config.from_toml(path)
    assert config.shapes == (autotune.Sample({"rows": 8, "cols": 16}, weight=3),)
    mod, shared = config.load(), {"shapes": config.shapes, "functions": ["main"], "timeout": 60}
    report = autotune.tune(mod, "llvm", "work", 2, options=config.options, progress=False, **shared)
    (result,) = report.results
    assert (report.trials, report.estimate, dict(report.skipped)) == (2, False, {})
    assert (result.name, len(result.scores), result.note) == ("main", 2, "")
    assert 0 < result.tuned <= result.untuned and report.plot.exists()

    applied = autotune.apply(mod, "llvm", "work", estimate=False)
    assert (applied.tuned, applied.missing, applied.estimate) == (("main",), (), False)
    tvm.compile(applied.mod, "llvm", tir_pipeline="tvm_passes")
    builds = {"stock": autotune.Build(stock=True), "tuned": autotune.Build(work_dir="work")}
    scores = autotune.compare(mod, "llvm", builds, rounds=2, runner="local", **shared)
    assert_fields(scores, {"main": {"stock": [float], "tuned": [float]}})
    assert issubclass(autotune.TuningError, Exception)
