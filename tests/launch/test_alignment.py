"""Vector loads from an argument that starts at a symbolic offset."""

import numpy as np
import pytest
import tvm

from tests.launch.kernels import source_of
from tests.shield.programs import script
from tvm_passes.measure import emulator


def gather(device, dtype="float32", lanes=4, row="rows[r]", width=8, index="int64", align=64):
    body = f"""
        n, offset = T.{index}(), T.{index}()
        x = T.match_buffer(a, (n, {width}), "{dtype}", elem_offset=offset, align={align})
        out = T.match_buffer(b, (n, 8), "{dtype}")
        for r in T.thread_binding(n, "blockIdx.x"):
            for t in T.thread_binding({8 // lanes}, "threadIdx.x"):
                for v in T.vectorized({lanes}):
                    out[r, t * {lanes} + v] = x[{row}, t * {lanes} + v]
    """
    return device.build(script(device, "a: T.handle, rows: ints(3), b: T.handle", body))


def at_offset(program, memory, offset, rows, width=8):
    """Inside `Device.call`: the output and, on the emulator, the kernel launched."""
    main, handle = program.loaded()["main"], program.device.handle
    view = tvm.runtime.tensor(memory, handle)._create_view(
        (3, width), relative_byte_offset=offset * memory.itemsize
    )
    out = tvm.runtime.tensor(np.zeros((3, 8), memory.dtype), handle)
    with emulator.recording() as launches:
        main(view, tvm.runtime.tensor(rows, handle), out)
    return out.numpy(), [launch.kernel for launch in launches]


def loads_vectors(program):
    return "x_ptr[" not in source_of(program)


@pytest.mark.parametrize(
    ("dtype", "lanes", "row", "index"),
    [
        ("float32", 4, "rows[r]", "int64"),
        ("float32", 2, "2 - r", "int64"),
        ("float16", 4, "rows[r]", "int32"),
        ("int8", 4, "2 - r", "int32"),
    ],
)
def test_vectors_are_loaded_whole_where_the_offset_allows(cuda, dtype, lanes, row, index):
    program = gather(cuda, dtype, lanes, row, index=index)
    assert loads_vectors(program)
    memory, rows = np.arange(64).astype(dtype), np.array([2, 1, 0], "int32")
    for offset in (0, 1, 2, 4, 7, 8, 12, 16):
        out, kernels = cuda.call(at_offset, program, memory, offset, rows)
        np.testing.assert_array_equal(out, memory[offset:][:24].reshape(3, 8)[rows])
        if cuda.name == "emulator":
            assert kernels == ["main_kernel_1" if offset % lanes else "main_kernel"]


@pytest.mark.parametrize("how", [{"align": 4}, {"width": 9, "row": "2 - r"}])
def test_any_offset_runs_in_32_bits_where_no_vector_could_be_loaded(emulator, how):
    program, width = gather(emulator, **how), how.get("width", 8)
    assert not loads_vectors(program)
    memory, rows = np.arange(64, dtype="float32"), np.array([2, 1, 0], "int32")
    out, kernels = emulator.call(at_offset, program, memory, 1, rows, width)
    np.testing.assert_array_equal(out, memory[1:][: 3 * width].reshape(3, width)[rows, :8])
    assert kernels == ["main_kernel"]
