"""Which devices and cores there are to work on."""

import os
from typing import Any

import jax

from jempower import checks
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
    CPU takes one at a time. An accelerator needs many to be busy.
    """
    return platform() != "cpu"


def room() -> int:
    """The numbers that a batch's largest array may hold on one accelerator."""
    memory = min((device.memory_stats() or {}).get("bytes_limit", 2**33) for device in devices())
    return 2 ** (memory // (32 * checks.working_dtype().itemsize)).bit_length() // 2


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def thread_count(factorises: bool = False) -> int:
    """One for each core. For an accelerator, two: one plans while the other's kernel runs."""
    if in_lockstep():
        return 2
    return max((cores() - 1) // 2, 1) if factorises and xla.LAPACK_BLOCKS else cores()
