import signal

import pytest
import tvm

import tvm_passes
from tests.indices.kernels import transpose
from tvm_passes.analysis.facts import Facts
from tvm_passes.execution import build, toolchain
from tvm_passes.rewriting.passes import function_pass


def press_ctrl_c(*_):
    signal.default_int_handler(signal.SIGINT, None)


def test_ctrl_c_ends_a_build(monkeypatch):
    monkeypatch.setattr(Facts, "at_entry", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt), tvm_passes.pass_context(), build.source_only():
        tvm.compile(transpose(), toolchain.cuda_target())


def test_ctrl_c_under_a_pass_is_not_taken_for_its_failure():
    inner = tvm.transform.module_pass(press_ctrl_c, opt_level=0)
    outer = function_pass("Outer", None, lambda func, facts: inner(tvm.IRModule()))
    with pytest.raises(KeyboardInterrupt):
        outer(tvm.IRModule({"main": transpose()}))
