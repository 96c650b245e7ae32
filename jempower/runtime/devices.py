"""Which devices and cores there are to work on."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from jempower.numerics import xla


def devices() -> list[Any]:
    """Those of this process, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def platform() -> str:
    return devices()[0].platform


def in_lockstep() -> bool:
    """Whether the members of a batch should run at once, rather than one at a time.

    A batched loop runs until its slowest member ends, and pushes each member out of the cache, so a
    CPU takes one at a time. An accelerator needs many to be busy, though each of its blocks of
    threads takes one.
    """
    return platform() != "cpu" and not xla.in_block.value


def is_hopper() -> bool:
    """Whether they are NVIDIA GPUs such as the H100 and the H200."""
    return all(getattr(x, "compute_capability", None) == "9.0" for x in devices())


def budget() -> int:
    """The bytes that one kernel may take on an accelerator, where two run at once."""
    return min((x.memory_stats() or {}).get("bytes_limit", 2**33) for x in devices()) // 4


def suited_to(*, scalar: bool = False, float64: bool = False) -> AbstractContextManager:
    """Moves work to the CPU if it is a long loop of scalars, or needs float64 and this is a TPU."""
    if platform() != "cpu" and (
        scalar or ((float64 or jax.enable_x64.value) and platform() == "tpu")
    ):
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    return nullcontext()


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def thread_count(factorises: bool = False) -> int:
    """One for each core. For an accelerator, two: one plans while the other's kernel runs."""
    if in_lockstep():
        return 2
    return max((cores() - 1) // 2, 1) if factorises and xla.LAPACK_BLOCKS else cores()
