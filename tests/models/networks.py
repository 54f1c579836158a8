"""Small Relax models with symbolic shapes."""

import numpy as np
from tvm import relax, tirx

WIDTH, HEADS = 16, 2
WEIGHT = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype("float32") / 4


def model(body, *params, attrs=None):
    """A module whose "main" is `body`. Each parameter is a shape and a type; a name is a size."""
    names = {n for shape, _ in params for n in shape if isinstance(n, str)}
    sizes = {name: tirx.Var(name, "int64") for name in names}
    variables = [
        relax.Var(f"x{i}", relax.TensorType([sizes.get(n, n) for n in shape], dtype))
        for i, (shape, dtype) in enumerate(params)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", variables, attrs):
        with builder.dataflow():
            result = builder.emit_output(body(*variables))
        builder.emit_func_output(result)
    return builder.get()


def attention(attrs=None):
    def body(x):
        op, (batch, length, _) = relax.op, x.ty.shape.values
        projected = op.matmul(x, relax.const(WEIGHT))
        q = op.permute_dims(
            op.reshape(projected, (batch, length, HEADS, WIDTH // HEADS)), [0, 2, 1, 3]
        )
        q = relax.BlockBuilder.current().emit(q)
        weights = op.nn.softmax(op.matmul(q, op.permute_dims(q, [0, 1, 3, 2])))
        merged = op.permute_dims(op.matmul(weights, q), [0, 2, 1, 3])
        return op.add(op.reshape(merged, (batch, length, WIDTH)), x)

    return model(body, (("batch", "length", WIDTH), "float32"), attrs=attrs)


def attention_in_numpy(x):
    q = (x @ WEIGHT).reshape(*x.shape[:2], HEADS, -1).transpose(0, 2, 1, 3)
    powers = np.exp(q @ q.swapaxes(2, 3))
    return (powers / powers.sum(-1, keepdims=True) @ q).transpose(0, 2, 1, 3).reshape(x.shape) + x


def tokens(batch, length, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (batch, length, WIDTH)).astype("float32")
