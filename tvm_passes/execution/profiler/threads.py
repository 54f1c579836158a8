"""The registers of a block's threads, and the meaning of an operand.

A value is a NumPy array with an element for each thread. A 32-bit word is kept in 64 bits, so that
a sum keeps its carry.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Values: TypeAlias = np.ndarray[Any, Any]
U = np.uint64
WARP = 32
LOW, HALF = U(0xFFFFFFFF), U(32)
ONE = 0x3F803C00
"""What stands for any data: about 1.0 as a float32, and 1.0 as a float16 in the low half."""

is_predicate = re.compile(r"!?U?P[T\d]$").match
_constant = re.compile(r"c\[0x(\w+)\]\[(R\w+)?\+?(0x\w+)?\]").match
_is_integer = re.compile(r"-?0x\w+$").match


@functools.cache
def following(register: str, step: int = 1) -> str:
    """R5 follows R4."""
    return re.sub(r"\d+", lambda number: str(int(number[0]) + step), register, count=1)


@functools.cache
def _address_terms(operand: str) -> list[tuple[str, int]]:
    """Each term of an address with its scale: `[R2.X4+0x10]` is 4 * R2 + 16."""
    terms = re.findall(r"\[(.*?)\]", operand)[-1].split("+")
    return [(term, int(term.partition(".X")[2] or 1)) for term in terms]


def signed(word: Values) -> Values:
    return word.astype(np.uint32).view(np.int32).astype(np.int64)


def by_warp(values: Values) -> Values:
    return values.reshape(-1, WARP)


def _number_at(bank: bytes, at: int, size: int) -> np.uint64:
    return U(int.from_bytes(bank[at : at + size], "little"))


class Threads:
    """`banks` is the constant memory. Bank 0 holds the launch's sizes and arguments."""

    def __init__(self, shape: Sequence[int], index: Sequence[int], banks: dict[int, bytes]) -> None:
        count = math.prod(shape)
        number = np.arange(math.ceil(count / WARP) * WARP)
        self.exists: Values = number < count
        self.number: Values = number
        self.zero: Values = np.zeros(len(number), U)
        self.one: Values = self.zero + U(ONE)
        self.true: Values = np.ones(len(number), bool)
        self.special: dict[str, Values] = {
            "SR_TID.X": number % shape[0],
            "SR_TID.Y": number // shape[0] % shape[1],
            "SR_TID.Z": number // shape[0] // shape[1],
            "SR_LANEID": number % WARP,
        } | {f"SR_CTAID.{axis}": self.zero + U(i) for axis, i in zip("XYZ", index, strict=True)}
        self.active: Values = self.exists
        """The threads on which the present instruction acts."""
        self.arrivals: dict[str, int] = {}
        """For a register that is being loaded, the trip to memory that brings it."""
        self._banks = banks
        self._registers: dict[str, Values] = {}
        self._predicates = {"PT": self.true, "UPT": self.true}

    def raw(self, operand: str, size: int = 4) -> Values:
        """A register, a constant or an immediate, of `size` bytes. Anything else is 0."""
        if operand[0] in "RU":
            name = operand.split(".")[0]
            low = self._registers.get(name, self.zero)
            if size == 8:
                return low | self._registers.get(following(name), self.zero) << HALF
            return low
        if constant := _constant(operand):
            bank, start = self._banks.get(int(constant[1], 16), b""), int(constant[3] or "0", 16)
            if constant[2] is None:
                return self.zero + _number_at(bank, start, size)
            places, which = np.unique(self.raw(constant[2]), return_inverse=True)
            return np.array([_number_at(bank, start + int(at), size) for at in places])[which]
        if _is_integer(operand):
            return self.zero + U(int(operand, 16) % (1 << 8 * size))
        return self.zero

    def addend(self, operand: str, size: int = 4) -> Values:
        """An operand with its `-` or `~` applied. A negation, as `~x + 1`, keeps its carry."""
        if operand[0] == "~" or (operand[0] == "-" and operand[1] != "0"):
            inverse = ~self.raw(operand[1:], size)
            return (inverse & LOW if size == 4 else inverse) + U(operand[0] == "-")
        return self.raw(operand, size)

    def word(self, operand: str) -> Values:
        return self.addend(operand) & LOW

    def real(self, operand: str, is_half: bool = False) -> Values:
        """An operand as a float32, or as the float16 in its low half."""
        if "R" not in operand and "c[" not in operand:
            return np.full(len(self.zero), float(operand.replace("QNAN", "nan")), np.float32)
        bits = self.raw(operand.replace("|", "").lstrip("-"))
        x = bits.astype("u2").view("f2") if is_half else bits.astype("u4").view("f4")
        x = abs(x) if "|" in operand else x
        return -x if operand[0] == "-" else x

    def truth(self, name: str) -> Values:
        value = self._predicates.get(name.lstrip("!"))
        value = ~self.true if value is None else value
        return ~value if name[0] == "!" else value

    def address(self, operand: str, size: int) -> Values:
        total = self.zero
        for term, scale in _address_terms(operand):
            total = total + self.addend(term, 4 if term.endswith(".U32") else size) * U(scale)
        return total if size == 8 else total & LOW

    def put(self, name: str, value: Values, size: int = 4) -> None:
        """Set a register, or with a `size` of 8 a pair, in the active threads."""
        if name.endswith("RZ"):
            return
        value, old = value.astype(U, copy=False), self._registers.get(name, self.zero)
        everywhere = self.active is self.exists
        self._registers[name] = (value if everywhere else np.where(self.active, value, old)) & LOW
        self.arrivals.pop(name, None)
        if size == 8:
            self.put(following(name), value >> HALF)

    def decide(self, name: str, value: Values) -> None:
        """Set a predicate in the active threads."""
        if not name.endswith("PT"):
            self._predicates[name] = np.where(self.active, value, self.truth(name))
