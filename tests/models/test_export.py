"""Exported libraries need TVM's runtime and nothing of ours."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_passes
from tests.devices import needs_gpu
from tests.models import networks
from tvm_passes.cli import main
from tvm_passes.compat import cuda_module
from tvm_passes.execution import sass, toolchain
from tvm_passes.execution.devices import Device

SERVER = """
import sys
sys.modules["tvm_passes"] = None  # importing it raises
import numpy as np, tvm, tvm_ffi
from tvm.runtime.vm import VirtualMachine

tvm_ffi.remove_global_func("tvm_callback_cuda_compile")  # a C++ program has none
device = tvm.device(sys.argv[1])
vm = VirtualMachine(tvm.runtime.load_module("model.so"), device)
np.save("output.npy", vm["main"](tvm.runtime.tensor(np.load("input.npy"), device)).numpy())
"""


def transposing():
    return networks.model(relax.op.permute_dims, (("a", "b", "c"), "float32"))


@pytest.mark.parametrize("name", ["llvm", pytest.param("gpu", marks=needs_gpu)])
def test_a_library_runs_without_this_package(name, tmp_path):
    target = Device(name).target
    with tvm_passes.pass_context(), target:
        tvm.compile(transposing(), target).export_library(str(tmp_path / "model.so"))
    x = networks.tokens(3, 5)
    np.save(tmp_path / "input.npy", x)
    kind = "cpu" if name == "llvm" else "cuda"
    subprocess.run([sys.executable, "-c", SERVER, kind], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), x.T)


def export(folder, *flags):
    file, library = folder / "model.json", folder / "model.so"
    file.write_text(tvm.ir.save_json(transposing()))
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(file), "-o", str(library), *flags])
    return library


def _stored_cuda_module(library):
    """What TVM's own loader hands to the CUDA runtime."""
    name, stored = "ffi.Module.load_from_bytes.cuda", []
    loader = tvm.get_global_func(name)

    def keep(serialized):
        stored.append(cuda_module.parse(serialized))
        return tvm.runtime.system_lib()

    tvm.register_global_func(name, keep, override=True)
    try:
        assert tvm.runtime.load_module(str(library)).implements_function("vm_load_executable")
    finally:
        tvm.register_global_func(name, loader, override=True)
    return stored[0]


def test_export_stores_cubins(emulator, tmp_path):
    module = emulator.call(_stored_cuda_module, export(tmp_path, "--arch", "sm_80"))
    assert module.format == "cubin"
    assert set(sass.disassemble(module.code)) == {kernel.name for kernel in module.kernels} != set()


def test_export_stores_a_cubin_for_each_architecture(emulator, tmp_path, monkeypatch, capsys):
    cubins, compile_cubin = {}, toolchain.compile_cubin
    monkeypatch.setattr(
        toolchain,
        "compile_cubin",
        lambda code, arch: cubins.setdefault(arch, compile_cubin(code, arch)),
    )
    library = export(tmp_path, "--arch", "sm_100,sm_90a", "--arch", "sm_80", "--arch", "sm_80")
    module = emulator.call(_stored_cuda_module, library)
    assert module.code.startswith(b"\x50\xed\x55\xba")  # the mark of a fatbin
    assert list(cubins) == ["sm_80", "sm_90a", "sm_100"]
    assert all(module.code.count(cubin) == 1 for cubin in cubins.values())
    assert "for sm_80, sm_90a, sm_100." in capsys.readouterr().err


@pytest.mark.parametrize("others", [[], ["sm_75", "sm_120"]], ids=["cubin", "fatbin"])
def test_exported_cubins_run(gpu, tmp_path, others):
    export(tmp_path, "--arch", ",".join([*others, toolchain.gpu().arch]))
    x = networks.tokens(3, 5)
    np.save(tmp_path / "input.npy", x)
    subprocess.run([sys.executable, "-c", SERVER, "cuda"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), x.T)
