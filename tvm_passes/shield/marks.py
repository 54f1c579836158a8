"""What `hide` leaves in a function for `legalize` to find.

    keep(e, tag)    tag >= 0: the sums and products at the top of e are data, and wrap
                    tag < 0:  e is an index that is an operand of data
    round_bf16(e)   e, rounded to bfloat16 if TVM has since widened it to float32

A divisor or a shift count with no `keep` around it was proved to be in range.
"""

from tvm.ir import prim

from tvm_passes.core import ir
from tvm_passes.core.ir import Expr

HIDDEN = "tvm_passes.data_hidden"  # a function attribute, which its host code keeps
ROUND_BF16 = "tvm_passes.round_bf16"

ir.register_pure_op(ROUND_BF16)


def holds_index(keep: Expr) -> bool:
    tag = keep.args[1]
    return bool((tag.value if type(tag) is prim.Broadcast else tag).value < 0)


def is_kept(e: Expr) -> bool:
    """Whether `e` is a `keep` call, perhaps widened or broadcast."""
    while type(e) is prim.Broadcast or type(e) is prim.Cast:
        e = e.value
    return ir.op_name(e) == ir.KEEP
