"""Read the bytes that `export_library` stores for a CUDA module.

The format is private to TVM. `cubin_export` writes it.
"""

import dataclasses
import io
import struct

_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 3: "handle", 4: "bfloat", 6: "bool"}


@dataclasses.dataclass(frozen=True)
class Signature:
    """How the host launches a kernel: its arguments, then a size for each launch tag."""

    name: str
    types: list[str]
    launch_tags: list[str]


@dataclasses.dataclass(frozen=True)
class CudaModule:
    format: str
    """"cuda" for source, or "cubin", "ptx" or "fatbin"."""
    kernels: list[Signature]
    code: bytes


def parse(serialized: bytes) -> CudaModule:
    stream = io.BytesIO(serialized)

    def count() -> int:
        return int.from_bytes(stream.read(8), "little")

    def text() -> str:
        return stream.read(count()).decode()

    def dtype() -> str:
        code, bits, _lanes = struct.unpack("<BBH", stream.read(4))
        return f"{_TYPE_CODES.get(code, 'custom')}{bits}"

    def signature() -> Signature:
        _key, name = text(), text()
        types = [dtype() for _ in range(count())]
        launch_tags = [text() for _ in range(count())]
        stream.read(4 * count())  # a tag for each argument, which marks tensor maps
        return Signature(name, types, launch_tags)

    module = CudaModule(text(), [signature() for _ in range(count())], stream.read(count()))
    if stream.read():
        raise RuntimeError("this version of TVM stores CUDA modules in an unknown format")
    return module
