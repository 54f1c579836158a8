import dataclasses
import json

import pytest

from tvm_passes.cli import main

TRANSPOSE = """\
from tvm import tirx
from tvm.script import tirx as T

rows, cols = tirx.Var("rows", "int64"), tirx.Var("cols", "int64")


@T.prim_func(s_tir=True)
def transpose(A: T.Buffer((rows, cols), "float32"), B: T.Buffer((cols, rows), "float32")):
    for i, j in T.grid(cols, rows):
        with T.sblock("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vj, vi]
"""

ELEMENTWISE = """\
@T.prim_func(s_tir=True)
def main(A: T.Buffer((300,), "{a}"), B: T.Buffer((300,), "{a}"), C: T.Buffer((300,), "{c}")):
    for i in {loop}:
        C[i] = {value}
"""

MODEL = """\
from tvm import tirx

n = tirx.Var("n", "int64")


@I.ir_module
class Model:
    @R.function
    def main(x: R.Tensor((n, 8), "float32")):
        with R.dataflow():
            y = R.exp(R.permute_dims(x))
            R.output(y)
        return y
"""


@dataclasses.dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *words):
        """Assert status 2 with one short message that holds each of `words`."""
        assert (self.status, self.out) == (2, "")
        assert "Traceback" not in self.err and len(self.err) < 700
        for word in words:
            assert str(word) in self.err


@pytest.fixture
def cli(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as exited:
            main([str(word) for word in words])
        return Run(exited.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, contents):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write


@pytest.fixture
def transpose(write):
    return write("transpose.py", TRANSPOSE)


@pytest.fixture
def model(write):
    return write("model.py", MODEL)


@pytest.fixture
def elementwise(write):
    def make(value, a="float32", c=None, cuda=False):
        loop = 'T.thread_binding(300, thread="threadIdx.x")' if cuda else "range(300)"
        return write("elementwise.py", ELEMENTWISE.format(value=value, a=a, c=c or a, loop=loop))

    return make
