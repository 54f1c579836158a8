"""A kernel's disassembly, split into instructions that can be run."""

import dataclasses
import re

from tvm_passes.execution import sass

INSTRUCTION_BYTES = 16
_LINE = re.compile(
    r"\s+/\*[0-9a-f]{4,}\*/\s+(?:@(\S+)\s+)?([A-Z][\w.]*)\s*(.*?)\s*(?:\(\*.*\*\))?;"
)


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`@!P0 LDG.E.64 R2, [R4.64]` has the guard "!P0", the name "LDG", and two flags."""

    guard: str | None
    name: str
    flags: tuple[str, ...]
    operands: tuple[str, ...]
    registers: tuple[str, ...]
    """The registers that the operands name."""

    def __str__(self) -> str:
        return f"{'.'.join((self.name, *self.flags))} {', '.join(self.operands)}"


@dataclasses.dataclass(frozen=True)
class Code:
    kernel: sass.Kernel
    instructions: list[Instruction]
    labels: dict[str, int]
    """The number of the instruction that follows each label."""


def decode(kernel: sass.Kernel) -> Code:
    code = Code(kernel, [], {})
    for line in kernel.text.splitlines():
        if label := re.fullmatch(r"(\S+):", line):
            code.labels[label[1]] = len(code.instructions)
        elif found := _LINE.match(line):
            guard, (name, *flags), text = found[1], found[2].split("."), found[3]
            operands = [part.strip() for part in text.replace(".reuse", "").split(",") if part]
            registers = tuple(re.findall(r"\bR\d+", text))
            code.instructions.append(
                Instruction(guard, name, tuple(flags), tuple(operands), registers)
            )
    return code
