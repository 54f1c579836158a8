"""Relax models through both entry points."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_passes
from tests.models import networks
from tvm_passes.execution import tensors
from tvm_passes.execution.build import cuda_source, source_only


def compile_named(mod, target):
    return tvm.compile(mod, target, tir_pipeline="tvm_passes")


def compile_in_context(mod, target):
    with tvm_passes.pass_context():
        return tvm.compile(mod, target)


def adopt(device, compile, mod):
    with device.compiling() as target:
        return device.adopt(compile(mod, target))


@pytest.mark.parametrize(
    "compile", [compile_in_context, pytest.param(compile_named, marks=pytest.mark.slow)]
)
def test_one_build_serves_every_shape(device, compile):
    with tvm_passes.trace() as traced:
        program = adopt(device, compile, networks.attention())
    assert any("FoldDivMod" in passes for passes in traced.passes.values())
    for shape in [(1, 1), (2, 7), (3, 33)]:
        x = networks.tokens(*shape)
        np.testing.assert_allclose(
            program(x).returned[0], networks.attention_in_numpy(x), atol=1e-4
        )


def test_both_entry_points_give_the_same_cuda_and_not_stocks(emulator):
    mod = networks.model(relax.op.permute_dims, (("m", "n"), "float32"))
    with source_only():
        named, context, stock = (
            cuda_source(compile(mod, emulator.target))
            for compile in (compile_named, compile_in_context, tvm.compile)
        )
    assert named == context != stock


def test_constant_folding_keeps_the_contract_in_a_context(device):
    def body(x):
        a, b = relax.const([7, -7, -(2**31)], "int32"), relax.const([0, 2, -1], "int32")
        return relax.op.add(x, relax.op.floor_divide(a, b))

    with tvm_passes.pass_context():
        folded = relax.transform.FoldConstant()(networks.model(body, ((3,), "int32")))
    assert "floor_divide" not in folded.script()
    result = device.run(folded, np.zeros(3, "int32"))
    assert list(result.returned[0]) == [0, -4, -(2**31)]


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "instruction"), [(True, "m16n8k16"), (False, "wmma::mma_sync")])
def test_tensor_cores_with_our_schedule_and_with_dlights(cuda, ours, instruction):
    rng = np.random.default_rng(0)
    weight = rng.integers(-2, 3, (256, 256)).astype("float16")  # every sum is exact
    mod = networks.model(
        lambda x: relax.op.matmul(x, relax.const(weight)), (("batch", "length", 256), "float16")
    )
    program = cuda.build(mod, options=tvm_passes.Options(schedule_kernels=ours))
    assert instruction in program.source
    for shape in [(1, 1), (2, 131)]:
        x = rng.integers(-2, 3, (*shape, 256)).astype("float16")
        np.testing.assert_array_equal(program(x).returned[0], x @ weight)


def _run_counting_launches(program, inputs):
    """Each call's output, and the number of functions that the VM called for it."""
    vm, called, results = program.load(), [], []

    def note(func, name, before, *_):
        if before:
            called.append(name)
        return relax.VMInstrumentReturnKind.NO_OP

    vm.set_instrument(note)
    for x in inputs:
        called.clear()
        results.append((vm["main"](tensors.to_tvm(x, tvm.cuda())).numpy(), list(called)))
    return results


def test_cuda_graphs_capture_and_replay_at_two_shapes(gpu):
    bounds = {"batch": 4, "length": 16}
    attrs = {
        "relax.rewrite_cuda_graph.capture_symbolic_vars": list(bounds),
        "tir_var_upper_bound": bounds,
        "relax.memory_plan_dynamic_func_output": True,
    }
    with tvm_passes.pass_context(config={"relax.backend.use_cuda_graph": True}):
        program = gpu.build(networks.attention(attrs))
    shapes = [(2, 7), (3, 5)] * 2
    inputs = [networks.tokens(*shape, seed) for seed, shape in enumerate(shapes)]
    results = gpu.call(_run_counting_launches, program, inputs)
    for turn, (x, (output, called)) in enumerate(zip(inputs, results, strict=True)):
        np.testing.assert_allclose(output, networks.attention_in_numpy(x), atol=1e-4)
        assert "vm.builtin.cuda_graph.run_or_capture" in called
        assert ("softmax" in called) == (turn < 2)  # in a replay, only the graph launches it
