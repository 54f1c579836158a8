"""TVM's PTX instructions for matrix products, applied to cells of buffers."""

from collections.abc import Sequence

from tvm import tirx
from tvm.backend.cuda.ptx import PTXNamespace
from tvm.ir import prim

from tvm_passes import ir
from tvm_passes.intrinsics.copy import WIDEST
from tvm_passes.ir import Expr, Stmt

ASYNCHRONOUS_SINCE = 80  # the first architecture with `cp.async`
_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def _instruction(name: str, *operands: Expr | int) -> Stmt:
    return tirx.Evaluate(PTXNamespace()[name](*operands))


def start_copy(target: Expr, source: Expr, inside: Expr) -> Stmt:
    """Start to copy 16 bytes from global to shared memory, or zeros where `inside` is false."""
    sizes = [ir.const(size, "uint32") for size in (WIDEST, 0)]
    read = [] if ir.is_true(inside) else [prim.Select(inside, *sizes)]
    addresses = tirx.address_of(target), tirx.address_of(source)
    return _instruction("cp.async.cg.shared.global", *addresses, WIDEST, *read)


def commit_copies() -> Stmt:
    """Make a group of the copies that this thread has started since the last group."""
    return _instruction("cp.async.commit_group")


def wait_for_copies(pending: int) -> Stmt:
    """Wait for all of this thread's groups but the latest `pending`."""
    return _instruction("cp.async.wait_group", pending)


def load_matrices(words: Sequence[Expr], line: Expr, transposed: bool) -> Stmt:
    """A warp loads four 8 x 8 matrices, one into each word. Each lane points at one line."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return _instruction(name, *words, tirx.address_of(line))


def multiply(sums: Sequence[Expr], left: Sequence[Expr], right: Sequence[Expr], dtype: str) -> Stmt:
    """A warp adds a product to 16 x 8 float32 sums. Its depth is 8 for each word of `right`."""
    kind = _TYPES[dtype]
    name = f"mma.sync.aligned.m16n8k{8 * len(right)}.row.col.f32.{kind}.{kind}.f32"
    return _instruction(name, *sums, *left, *right, *sums)
