"""Compares what the passes make of programs with what the evaluator says they mean."""

import dataclasses
import faulthandler
import multiprocessing
import os
import re
import resource
import warnings
from collections import Counter

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

import tvm_passes
from tests.fuzz import scalars
from tests.fuzz.evaluator import Evaluator, Undefined
from tests.fuzz.generator import Program
from tests.fuzz.typecheck import type_errors
from tvm_passes.execution.build import OURS, STOCK, build
from tvm_passes.execution.devices import Crash, Device

UNDEFINED_INDEX = ("Find divide by zero", "exceeds range of int32")
# On a CPU, CUDA's header rounds a 64-bit integer to bfloat16 by casting it to a float and back.
BEYOND_THE_EMULATOR = re.compile(r"cuda_bf16\.hpp.* (1\.84467e\+19|9\.22337e\+18) is outside")


@dataclasses.dataclass
class Failure:
    program: Program
    check: object
    kind: str  # shrinking keeps this the same
    detail: str

    @property
    def summary(self):
        return f"seed {self.program.seed}, {self.check.name}: {self.kind}: {self.detail}"

    def __str__(self):
        inputs = "\n".join(" ".join(repr(a).split()) for a in self.program.inputs[0])
        return f"{self.summary}\n{script(self.program.func)}\n{inputs}"

    def recurs(self, program):
        """The same kind of failure on another program, or None."""
        found = self.check([program], Counter()) if _meanings(program, False) else []
        return found[0] if found and found[0].kind == self.kind else None


def script(func):
    """TVM's printer aborts on a division by the constant 0, so that is shown as a variable."""

    def printable(e):
        is_zero = type(e.b) is tirx.IntImm and e.b.value == 0
        return type(e)(e.a, tirx.Var("zero", e.b.ty)) if is_zero else e

    divisions = tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod
    return func.with_body(tvm_ffi.structural_map(func.body, (divisions, printable))).script()


def _meanings(program, fast_math):
    """The arguments on which a program has a meaning, each with the cells that it leaves."""
    if fast_math not in program.meanings:
        evaluate, found = Evaluator(program.func, fast_math), []
        for arguments in program.inputs:
            try:
                found.append((arguments, evaluate(arguments)))
            except Undefined:
                continue
        program.meanings[fast_math] = found
    return program.meanings[fast_math]


def _difference(expected, actual, counts):
    for k, (want, got) in enumerate(zip(expected, actual, strict=True)):
        for at, (a, b) in enumerate(zip(want, got, strict=True)):
            if a is not scalars.UNSPECIFIED and not scalars.same(a, b):
                return f"cell {at} of buffer {k} is {b}, not {a}"
    counts["output cells compared"] += len(expected[-1]) - expected[-1].count(scalars.UNSPECIFIED)
    counts["output cells unspecified"] += expected[-1].count(scalars.UNSPECIFIED)
    return None


def _last_line(error):
    lines = str(error).strip().splitlines() or [""]
    return next((line for line in lines if "error:" in line), lines[-1])[-300:]


@dataclasses.dataclass(frozen=True)
class PassAlone:
    """One public pass, with no target. The evaluator runs what it returns."""

    name: str

    def __call__(self, programs, counts):
        failures = []
        for program in programs:
            if problem := self._problem(program, counts):
                failures.append(Failure(program, self, *problem))
        return failures

    def _problem(self, program, counts):
        try:
            with warnings.catch_warnings(action="error"):
                mod = getattr(tvm_passes.transform, self.name)()(tvm.IRModule({"f": program.func}))
        except Exception as error:
            return "pass failed", _last_line(error)
        func = mod["f"]
        if func.same_as(program.func):
            return None
        counts[f"changed by {self.name}"] += 1
        if errors := type_errors(func.body):
            return "ill-typed", errors[0]
        try:
            evaluate = Evaluator(func)
        except NotImplementedError as error:
            return "unknown operation", str(error)
        for arguments, expected in _meanings(program, False):
            try:
                if difference := _difference(expected, evaluate(arguments), counts):
                    return "wrong value", difference
            except Undefined as error:
                return "undefined", str(error)
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Build:
    """A whole build of many programs as one module, and a run of each."""

    options: tvm_passes.Options | None = None
    pipeline: str = OURS

    def __call__(self, programs, counts):
        programs = [p for p in programs if _meanings(p, self.fast_math)]
        if not programs:
            return []
        try:
            problems, compared = self._attempt(programs)
        except Exception as error:
            if len(programs) == 1 and self._stock_refuses_too(programs, error):
                counts["refused by stock too, for an undefined index"] += 1
                return []
            if len(programs) == 1 and BEYOND_THE_EMULATOR.search(str(error)):
                counts["not emulated: the largest 64-bit integers to bfloat16"] += 1
                return []
            if len(programs) == 1:
                return [Failure(programs[0], self, type(error).__name__, _last_line(error))]
            half = len(programs) // 2
            return self(programs[:half], counts) + self(programs[half:], counts)
        counts.update(compared)
        return [
            Failure(p, self, "wrong value", x) for p, x in zip(programs, problems, strict=True) if x
        ]

    def _stock_refuses_too(self, programs, error):
        """TVM aborts on an index that it finds to be undefined, even in code that never runs."""
        if self.pipeline == STOCK or not any(text in str(error) for text in UNDEFINED_INDEX):
            return False
        stock = dataclasses.replace(self, pipeline=STOCK)(programs, Counter())
        return bool(stock) and stock[0].kind == type(error).__name__

    def _attempt(self, programs):
        funcs = {
            f"f{k}": p.func.with_attr("global_symbol", f"f{k}") for k, p in enumerate(programs)
        }
        with warnings.catch_warnings(action="error"):
            call = self._build(tvm.IRModule(funcs))
        counts = Counter({f"built for {self.name.split()[0]}": len(programs)})
        problems = []
        for name, program in zip(funcs, programs, strict=True):
            differences = (
                _difference(expected, [a.ravel().tolist() for a in call(name, arguments)], counts)
                for arguments, expected in _meanings(program, self.fast_math)
            )
            problems.append(next(filter(None, differences), None))
        return problems, counts


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlvmBuild(_Build):
    """Optimisation hides some faults and exposes others, so both ends of `level` matter."""

    level: int = 3
    fast_math = False

    @property
    def name(self):
        return f"llvm -O{self.level}"

    def _attempt(self, programs):
        return _in_child(super()._attempt, programs, cpu_seconds=4 + len(programs) // 3)

    def _build(self, mod):
        target = {"kind": "llvm", "opt-level": self.level}
        # Compiling the checks on arguments would take longer than compiling the program.
        with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
            library = build(mod, target, self.pipeline, self.options).jit()

        def call(name, arguments):
            placed = [tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments]
            library[name](*placed)
            return [a.numpy() for a in placed if isinstance(a, tvm.runtime.Tensor)]

        return call


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudaBuild(_Build):
    """On the GPU if there is one, or else on the emulator."""

    @property
    def fast_math(self):
        return self.options is not None and not self.options.exact_math

    @property
    def name(self):
        if self.options is None:
            return "cuda"
        return f"cuda with {[k for k, on in dataclasses.asdict(self.options).items() if on]}"

    def _build(self, mod):
        built = Device.for_cuda().build(mod, self.pipeline, self.options)

        def call(name, arguments):
            return [a for a in built(*arguments, function=name).args if isinstance(a, np.ndarray)]

        return call


def _in_child(function, *args, cpu_seconds):
    """Call in a forked process, since a wrong build may trap, or bring LLVM down."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            sender.send((function(*args), None))
        except Exception as error:
            sender.send((None, _last_line(error)))

    child = context.Process(target=work)
    child.start()
    sender.close()
    try:
        result, error = receiver.recv()
    except EOFError:
        child.join()
        raise Crash(f"exit code {child.exitcode}") from None
    child.join()
    if error is not None:
        raise RuntimeError(error)
    return result
