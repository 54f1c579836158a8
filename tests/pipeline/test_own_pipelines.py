"""A pipeline other than TVM's default gets the passes, or says that it did not."""

import subprocess
import sys

import pytest
import tvm
from tvm.ir.transform import Sequential
from tvm.s_tir.pipeline import default_s_tir_pipeline
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

import tvm_passes
from tests.indices.kernels import transpose
from tests.pipeline.kernels import in_tirx_dialect
from tvm_passes.execution import build, toolchain

CUDA = toolchain.cuda_target("sm_90")


def source(pipeline, func=None, target=CUDA):
    with build.source_only():
        built = tvm.compile(func or transpose(), target, tir_pipeline=pipeline)
    return built.mod.imports[0].inspect_source()


@pytest.fixture
def register(monkeypatch):
    def register(factory, name="mine"):
        monkeypatch.setitem(PIPELINE_MAP, name, factory)
        return name

    return register


@pytest.fixture
def stock_passes(monkeypatch):
    """The list that a user would copy from TVM's source."""
    found = []
    with monkeypatch.context() as patch:
        patch.setattr(tvm.ir.transform, "Sequential", lambda x: found.extend(x) or Sequential([]))
        default_s_tir_pipeline()[0](tvm.IRModule())
    return found


def test_a_pipeline_without_the_passes_warns_once_for_each_context(register):
    name = register(default_s_tir_pipeline)
    stock = source(name)
    for _ in range(2):
        with pytest.warns(UserWarning) as caught, tvm_passes.pass_context():
            assert source(name) == stock
            with tvm_passes.pass_context():
                source(name)
        (warning,) = caught
        assert '"mine"; tvm_passes.insert_passes' in str(warning.message)


def test_the_pipeline_tirx_warns_and_builds(register):
    calling_it = register(lambda: tvm.tirx.get_tir_pipeline("tirx"))
    for name in ("tirx", calling_it):
        with pytest.warns(UserWarning, match=f'"{name}"') as caught, tvm_passes.pass_context():
            built = source(name, in_tirx_dialect)
        assert len(caught) == 1 and built == source("tirx", in_tirx_dialect)


def test_another_target_warns_once():
    with pytest.warns(UserWarning, match="target is opencl") as caught, tvm_passes.pass_context():
        assert source("default", target="opencl") == source(None, target="opencl")
    assert len(caught) == 1


def test_the_dialect_is_refused_by_name():
    with pytest.raises(ValueError, match="tirx dialect"):
        source("tvm_passes", in_tirx_dialect)
    with pytest.raises(ValueError, match="tirx dialect"), tvm_passes.pass_context():
        source("default", in_tirx_dialect)


@pytest.mark.parametrize("base", ["default", "tvm_passes"])
def test_a_pipeline_that_builds_on_ours_gets_the_passes_without_a_warning(register, base):
    def factory():
        lower, *finalizers = tvm.tirx.get_tir_pipeline(base)
        return Sequential([tvm.tirx.transform.RemoveNoOp(), lower]), *finalizers

    with tvm_passes.pass_context():
        assert "multiplier" in source(register(factory))


def test_insert_passes_gives_the_named_pipelines_code_and_keeps_the_users_pass(
    register, stock_passes
):
    seen = []
    own = tvm.transform.module_pass(lambda mod, _: seen.append(mod) or mod, opt_level=0, name="Own")
    passes = [Sequential(stock_passes[:9]), own, *stock_passes[9:]]
    name = register(lambda: tvm_passes.insert_passes(passes))
    assert source(name) == source("tvm_passes")
    with tvm_passes.pass_context(options=tvm_passes.Options(expand_index_division=False)):
        assert "multiplier" not in source(name)
    assert len(seen) == 2


def test_insert_passes_names_a_pass_that_is_missing_or_late(stock_passes):
    (flatten,) = [one for one in stock_passes if one.info.name == "tirx.FlattenBuffer"]
    rest = [one for one in stock_passes if one is not flatten]
    for passes in (rest, [*rest, flatten]):
        with pytest.raises(RuntimeError, match=r"no pass tirx\.FlattenBuffer"):
            tvm_passes.insert_passes(passes)
    with pytest.raises(RuntimeError, match=r"no pass tirx\.LowerIntrin"):
        tvm_passes.insert_passes(stock_passes, host=[])


@pytest.mark.slow
def test_a_default_that_the_user_replaced_is_kept():
    script = """if True:
        import pytest, tvm, tvm_passes
        from tvm.s_tir.pipeline import default_s_tir_pipeline as stock
        calls = []
        tvm.tirx.register_tir_pipeline("s_tir", lambda: calls.append(1) or stock())
        with pytest.warns(UserWarning, match="left out"), tvm_passes.pass_context():
            tvm.compile(tvm.te.create_prim_func([tvm.te.placeholder((1,))]), "llvm")
        assert calls
    """
    subprocess.run([sys.executable, "-c", script], check=True)
