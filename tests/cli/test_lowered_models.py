"""The commands take a model that the user's own Relax pipeline has lowered."""

import contextlib

import pytest
import tvm
from tvm import relax

import tvm_passes
from tests.models import networks
from tvm_passes.execution import toolchain

CUDA = toolchain.cuda_target("sm_90")


@pytest.fixture
def lowered(write):
    def lowered(how):
        softmax = networks.model(relax.op.nn.softmax, (("rows", 8), "float32"))
        context = tvm_passes.pass_context() if how == "with ours" else contextlib.nullcontext()
        with CUDA, context:
            pipeline = relax.get_default_pipeline(CUDA)
            mod = (relax.get_pipeline("default") if how == "unscheduled" else pipeline)(softmax)
        return write("lowered.json", tvm.ir.save_json(mod))

    return lowered


@pytest.mark.parametrize(
    "how",
    [
        "with DLight",
        *(pytest.param(how, marks=pytest.mark.slow) for how in ("unscheduled", "with ours")),
    ],
)
def test_report(cli, lowered, how):
    run = cli("report", lowered(how), "--shape", "rows=5", "--json")
    assert (run.status, run.err) == (0, "")
    (function,) = run.json["functions"]
    assert function["sizes"] == {"rows": 5} and function["ours"]["estimated_us"] > 0


def test_the_other_commands(cli, lowered, tmp_path):
    file = lowered("unscheduled")
    run = cli("check", file, "--function", "main", "--device", "llvm", "--shape", "rows=5")
    assert run.status == 0 and "main: the same as stock" in run.out
    file = lowered("with DLight")
    assert cli("export", file, "-o", tmp_path / "model.so").status == 0
    assert "__global__" in cli("opt", file, "--cuda").out
    cli("report", file, "--bound", "rows<=8").refused("already lowered")
