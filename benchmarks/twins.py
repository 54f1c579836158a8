"""The operations of our workloads in PyTorch. Each takes a kernel's inputs."""

from collections.abc import Callable

import torch
from torch.nn import functional

HEADS = {384: 12, 2048: 32}  # by hidden size


def _split_heads(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(2, (HEADS[x.shape[2]], -1)).transpose(1, 2).contiguous()


TWINS: dict[str, Callable[..., torch.Tensor]] = {
    "embedding": functional.embedding,
    "split_heads": _split_heads,
    "append_cache": lambda cache, k: torch.cat([cache, k], 2),
    "transpose_keys": lambda k: k.mT.contiguous(),
    "attention_scores": lambda q, k: q @ k.mT,
    "add_mask": lambda scores, mask: scores + mask[:, None, None],
    "softmax": lambda scores: scores.softmax(-1),
    "merge_heads": lambda q: q.transpose(1, 2).contiguous().flatten(2),
    "bias_gelu": lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
    "layer_norm": lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
    "convolution": lambda x, weight: functional.conv2d(x, weight, padding=1),
    "bias_relu": lambda x, bias: (x + bias[:, None, None]).relu_(),
    "max_pool": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "channels_last": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    "divide": torch.div,
    "divide_by_three": lambda x: x / 3,
    "cube": lambda x: x.abs() ** 3,
    "relu_by_select": torch.relu,
    "quantize": lambda x: (x * 100).to(torch.int8),
}

# TVM's float32 kernels do not use tensor cores, so their twins must not either.
torch.backends.cudnn.allow_tf32 = False
