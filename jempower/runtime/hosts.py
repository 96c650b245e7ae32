"""Processes that `jax.distributed` has joined, and what they tell one another between chunks."""

import io
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def place() -> tuple[int, int]:
    """This process's number, and how many share a map. Inside `jax.default_device` it is alone."""
    alone = jax.default_device.value is not None
    return (0, 1) if alone else (jax.process_index(), jax.process_count())


def _gather(message: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    lengths = process_allgather(np.int32(len(message)))
    # In powers of two, since each size is compiled.
    padded = message.ljust(2 ** max(int(lengths.max()).bit_length(), 12))
    rows = process_allgather(np.frombuffer(padded, np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def share(work: Callable[[], dict[str, Any] | None]) -> list[dict[str, Any]]:
    """Run `work` in every process, and give each the named arrays of all, in their order.

    If it fails in one process it fails in all, so that none is left waiting.
    """
    if place()[1] == 1:
        return [work() or {}]
    message, failure = io.BytesIO(), None
    try:
        arrays = work() or {}
    except Exception as error:
        arrays, failure = {"failure": str(error) or type(error).__name__}, error
    np.savez(message, **arrays)
    found = [dict(np.load(io.BytesIO(x), allow_pickle=False)) for x in _gather(message.getvalue())]
    if failure is not None:
        raise failure
    for process, arrays in enumerate(found):
        if "failure" in arrays:
            raise RuntimeError(f"process {process} failed: {arrays['failure']}")
    return found


def from_first(work: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
    """Run `work` in the first process only, and give its named arrays to all."""
    return share(work if place()[0] == 0 else dict)[0]
