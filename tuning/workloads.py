"""Seven kernels of real models, unscheduled, with the sizes that vary at run time left symbolic.

Copy this file to tune your own: a tuning config needs only a file that defines a module.
"""

import tvm
from tvm import te, tirx, topi

HIDDEN = 768
HEADS = 12
HEAD_SIZE = HIDDEN // HEADS
CHANNELS = 32
GROUP = 32


def size(name: str) -> tvm.ir.Var:
    return te.var(name, "int64")


def tensor(name: str, *shape: object) -> te.Tensor:
    """An input with 64-bit sizes, as a Relax model's kernels have."""
    return te.placeholder(
        [tirx.const(n, "int64") if isinstance(n, int) else n for n in shape], name=name
    )


def reduction(extent: int) -> tirx.IterVar:
    return te.reduce_axis((0, tirx.const(extent, "int64")), "k")


def transpose() -> list[te.Tensor]:
    """Attention's keys, from (batch, seq, heads, size) to (batch, heads, size, seq)."""
    keys = tensor("keys", size("batch"), size("seq"), HEADS, HEAD_SIZE)
    return [keys, topi.transpose(keys, (0, 2, 3, 1))]


def softmax() -> list[te.Tensor]:
    """Attention's scores, normalised along the keys."""
    seq = size("seq")
    scores = tensor("scores", size("batch"), HEADS, seq, seq)
    return [scores, topi.nn.softmax(scores)]


def rms_norm() -> list[te.Tensor]:
    x = tensor("x", size("batch"), size("seq"), HIDDEN)
    weight = tensor("weight", HIDDEN)
    k = reduction(HIDDEN)
    squares = te.compute(x.shape[:2], lambda b, s: te.sum(x[b, s, k] * x[b, s, k], k), "squares")

    def scaled(b, s, i):
        return x[b, s, i] * te.rsqrt(squares[b, s] / HIDDEN + 1e-6) * weight[i]

    return [x, weight, te.compute(x.shape, scaled, "scaled")]


def rope() -> list[te.Tensor]:
    """Rotary position embedding, in the form that pairs the two halves of a head."""
    seq, half = size("seq"), HEAD_SIZE // 2
    x = tensor("x", size("batch"), seq, HEADS, HEAD_SIZE)
    cos, sin = (tensor(name, seq, half) for name in ("cos", "sin"))

    def rotated(b, s, h, i):
        partner = te.if_then_else(i < half, -x[b, s, h, i + half], x[b, s, h, i - half])
        return x[b, s, h, i] * cos[s, i % half] + partner * sin[s, i % half]

    return [x, cos, sin, te.compute(x.shape, rotated, "rotated")]


def matmul() -> list[te.Tensor]:
    """A projection of a varying number of tokens."""
    x = tensor("x", size("tokens"), HIDDEN)
    weight = tensor("weight", HIDDEN, HIDDEN)
    return [x, weight, topi.matmul(x, weight)]


def conv2d() -> list[te.Tensor]:
    """A padded 3x3 convolution, channels last, over images of any size."""
    image = tensor("image", size("images"), size("height"), size("width"), CHANNELS)
    kernel = tensor("kernel", 3, 3, CHANNELS, CHANNELS)
    padded = topi.nn.pad(image, (0, 1, 1, 0), name="padded")
    dy, dx, c = reduction(3), reduction(3), reduction(CHANNELS)

    def convolved(n, y, x, f):
        return te.sum(padded[n, y + dy, x + dx, c] * kernel[dy, dx, c, f], [dy, dx, c])

    return [image, kernel, te.compute(image.shape, convolved, "convolved")]


def block_quantize() -> list[te.Tensor]:
    """Activations to int8, with one scale for each group of 32."""
    tokens = size("tokens")
    x = tensor("x", tokens, HIDDEN)
    k = reduction(GROUP)
    groups = (tokens, x.shape[1] // GROUP)
    peak = te.compute(groups, lambda t, g: te.max(te.abs(x[t, g * GROUP + k]), k), "peak")
    scale = te.compute(groups, lambda t, g: tirx.max(peak[t, g], 1e-12) / 127, "scale")

    def quantized(t, i):
        return te.round(x[t, i] / scale[t, i // GROUP]).astype("int8")

    return [x, scale, te.compute(x.shape, quantized, "quantized")]


Module = tvm.IRModule(
    {
        define.__name__: te.create_prim_func(define()).with_attr("global_symbol", define.__name__)
        for define in (transpose, softmax, rms_norm, rope, matmul, conv2d, block_quantize)
    }
)
