"""The passes on index arithmetic. `tvm_passes.transform` makes them public."""

from tvm.ir.transform import Pass

from tvm_passes.core.passes import rule_pass
from tvm_passes.options import Options
from tvm_passes.rules import divmod


def FoldDivMod(options: Options | None = None) -> Pass:
    """Simplify integer division and remainder, and drop sign fix-ups where signs are known."""
    return rule_pass("FoldDivMod", "fold_div_mod", divmod.FOLD, divmod.SIGNS, options=options)


def fold_div_mod_early() -> Pass:
    """The first half of FoldDivMod. It leaves floor division, which TVM's passes know best."""
    return rule_pass("FoldDivMod", "fold_div_mod", divmod.FOLD)


def fold_div_mod_late() -> Pass:
    return rule_pass("FoldDivMod", "fold_div_mod", divmod.SIGNS)
