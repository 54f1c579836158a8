"""Targets as tuning sees them: what is tuned for, and when two targets are the same."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from tvm.target import Target

from tvm_passes.execution import toolchain

TargetLike: TypeAlias = Target | str | Mapping[str, Any]

# MetaSchedule needs these, and they hold on every GPU that CUDA supports.
_CUDA_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}


def lacks_arch(target: TargetLike) -> bool:
    if isinstance(target, Mapping):
        return target.get("kind") == "cuda" and "arch" not in target
    return isinstance(target, str) and target == "cuda"


def resolve(target: TargetLike) -> Target:
    """A complete target. Plain "cuda" means the local GPU, or sm_90 where there is none."""
    if lacks_arch(target):
        given = target if isinstance(target, Mapping) else {"kind": "cuda"}
        gpu = toolchain.gpu()
        target = {**given, "arch": gpu.arch if gpu else toolchain.DEFAULT_ARCH}
    try:
        resolved = Target(dict(target) if isinstance(target, Mapping) else target)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{target!r} is not a target: {str(error).strip()}") from None
    if resolved.kind.name not in ("cuda", "llvm"):
        raise ValueError(f"only cuda and llvm can be tuned, not {resolved.kind.name}")
    return with_defaults(resolved, _CUDA_LIMITS) if is_cuda(resolved) else resolved


def is_cuda(target: Target) -> bool:
    return bool(target.kind.name == "cuda")


def is_same_gpu(a: Target, b: Target) -> bool:
    """By architecture alone."""
    return is_cuda(a) and is_cuda(b) and _architecture(a.attrs) == _architecture(b.attrs)


def is_spelling_of(stored: Mapping[str, Any], target: Target) -> bool:
    """Whether an `identity` names the same GPU as `target`, and agrees on all that both say.

    On an H100, our "cuda" is sm_90, TVM's is sm_90a, and the tag also gives the size of L2.
    """
    own = identity(target)
    agrees = all(stored[name] == own[name] for name in stored.keys() & own.keys() - {"arch"})
    return agrees and is_cuda(target) and _architecture(stored) == _architecture(own)


def _architecture(attributes: Mapping[str, Any]) -> str:
    """A suffix, as in sm_90a, only allows more instructions."""
    return str(attributes.get("arch", "")).rstrip("af")


def with_defaults(target: Target, defaults: Mapping[str, Any]) -> Target:
    return Target({**defaults, **json.loads(str(target))})


def identity(target: Target) -> dict[str, Any]:
    """What decides a kernel's code: not the tag, the host, or the cores that the search assumes."""
    config = json.loads(str(target))
    return {name: config[name] for name in sorted(config.keys() - {"tag", "host", "num-cores"})}
