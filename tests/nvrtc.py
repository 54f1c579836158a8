"""Has NVRTC parse the headers that TVM puts before every kernel once in each test process.

They are most of the second that NVRTC takes for a small kernel. The machine code is the same.
"""

import pytest
from tvm.support import nvcc

from tvm_passes.execution import toolchain

_HEADERS = ("cstdint", "limits", "type_traits")


@pytest.fixture(scope="session", autouse=True)
def precompiled_headers(tmp_path_factory):
    if toolchain.gpu():  # where kernels really run, they are compiled exactly as a user's are
        yield
        return
    folder = tmp_path_factory.mktemp("nvrtc")
    # NVRTC precompiles only the includes at the very top, and TVM has other lines between these.
    header = folder / "preamble.h"
    header.write_text("".join(f"#include <cuda/std/{name}>\n" for name in _HEADERS))
    flags = ["--pch", "--pch-messages=false", f"--pch-dir={folder}", f"--pre-include={header}"]
    stock = nvcc._compile_cuda_nvrtc

    def compile_with_header(code, target_format, arch, options, *rest):
        return stock(code, target_format, arch, [*flags, *(options or ())], *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvcc, "_compile_cuda_nvrtc", compile_with_header)
        yield
