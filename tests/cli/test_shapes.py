"""`--shape` with an input's whole shape."""

import pytest
from tvm import relax, tirx

from tests.models import networks
from tvm_passes.cli import shapes

batch, seq, past = (tirx.Var(name, "int64") for name in ("s77", "s27", "past"))
MAIN = networks.model(
    lambda *inputs: relax.op.abs(inputs[0]),
    ((batch, seq), "int64"),
    ((batch, past + seq, 4), "float32"),
    ((2 * past,), "float32"),
    ((past,), "float32"),
)["main"]


def resolve(flag):
    return shapes.resolve(shapes.parse([flag]), [MAIN])


@pytest.mark.parametrize(
    ("flag", "sizes"),
    [
        ("x0=8x200", {"s77": 8, "s27": 200}),
        ("x1=8X210X4, x0 = 8 x 200", {"s77": 8, "s27": 200, "past": 10}),
        ("past=10,x1=0x15x4", {"s77": 0, "s27": 5, "past": 10}),
        ("x2=6", {"past": 3}),
    ],
)
def test_a_whole_shape_gives_the_sizes(flag, sizes):
    assert resolve(flag) == sizes


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("batch=8", "the sizes are s77 (axis 0 of x0), s27 (axis 1 of x0), past (axis 1 of x1)"),
        ("batch=8", "names of its Dims. An input's whole shape works too, as in x0=64x64"),
        ("past=-1", "'past' is a size, which cannot be -1"),
        ("x0=8x200,x1=8x190x4", "'past' is a size, which cannot be -10"),
        ("x00=8x200", "unknown input 'x00' (did you mean 'x0'?)"),
        ("x0=8", "x0=8 does not fit x0[s77, s27]"),
        ("x2=-2", "x2=-2 does not fit"),
        ("x0=8x-1", "a shape such as 8x200, not '8x-1'"),
        ("x0=8x9,x1=8x9x5", "x1=8x9x5 does not fit x1[s77, past + s27, 4]"),
        ("x0=8x200,s77=4", "s77 is 4"),
        ("x1=8x9x4", "give "),
        ("x2=7", "found no past for which 2 * past is 7"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(flag, message):
    with pytest.raises(ValueError) as raised:
        resolve(flag)
    assert message in str(raised.value)


def test_a_kernels_buffer_has_a_whole_shape_too(cli, transpose):
    run = cli("report", transpose, "--shape", "B=3x5", "--json")
    assert run.json["functions"][0]["sizes"] == {"rows": 5, "cols": 3}
