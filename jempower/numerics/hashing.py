"""The numbers in a pytree, and telling pytrees apart by 64 bits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jempower.numerics.programs import is_key

# The hashes of a failure and of a pytree that holds NaN. Every other has its top bit set.
FAILED, NOT_A_NUMBER = 1, 2


def numbers_of(tree: Any) -> list[Array]:
    """Its leaves, but for random keys, which are no part of an outcome."""
    return [jnp.asarray(x) for x in jax.tree.leaves(tree) if not is_key(x)]


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Likewise, on the host, by their paths. A bare array's name is empty."""
    leaves = (
        (jax.tree_util.keystr(k, simple=True, separator="."), x)
        for k, x in jax.tree.leaves_with_path(tree)
    )
    return {name.replace("/", "_"): np.asarray(x) for name, x in leaves if not is_key(x)}


def holds_nan(tree: Any) -> Bool[Array, ""]:
    floats = [x for x in numbers_of(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return functools.reduce(jnp.logical_or, [jnp.isnan(x).any() for x in floats], jnp.array(False))


def _mixed(x: Any) -> Any:
    for factor in 0x7FEB352D, 0x846CA68B:
        x = (x ^ (x >> 16)) * np.uint32(factor)
    return x ^ (x >> 16)


def _words(x: Array) -> UInt32[Array, " word"]:
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(x == 0, 0, x).astype(x.dtype if x.itemsize >= 4 else jnp.float32)
    if x.itemsize < 4:
        return x.astype(jnp.uint32).ravel()
    return lax.bitcast_convert_type(x, jnp.uint32).ravel()


def hash_of(tree: Any, failed: Any = False) -> tuple[UInt32[Array, ""], UInt32[Array, ""]]:
    """Two halves, which are equal for equal pytrees. Others share both once in 10^19 times."""
    halves, place, broken = [jnp.uint32(0)] * 2, 1, holds_nan(tree)
    for x in numbers_of(tree):
        words = _words(x)
        places = jnp.arange(place, place := place + len(words), dtype=jnp.uint32)
        for k in 0, 1:
            terms = _mixed(words ^ _mixed(2 * places + k))
            halves[k] += sum(terms) if len(words) <= 8 else terms.sum(dtype=jnp.uint32)
    special = jnp.where(failed, np.uint32(FAILED), np.uint32(NOT_A_NUMBER))
    first = jnp.where(failed | broken, special, halves[0] | np.uint32(2**31))
    return first, jnp.where(failed | broken, 0, halves[1])


def first_of_equals(halves: tuple[Array, Array]) -> Int[Array, " member"]:
    """For each of many hashes, the index of the first that equals it."""
    index = jnp.arange(len(halves[0]))
    if len(index) <= 256:
        return jnp.argmax((halves[0] == halves[0][:, None]) & (halves[1] == halves[1][:, None]), 1)
    *ordered, order = lax.sort((*halves, index), num_keys=2)
    is_new = jnp.append(True, (jnp.diff(ordered[0]) != 0) | (jnp.diff(ordered[1]) != 0))
    return index.at[order].set(order[lax.cummax(jnp.where(is_new, index, 0))])


def joined(high: Any, low: Any, spare: int) -> np.ndarray:
    """On the host, one number from the halves. It is a multiple of `spare`, a power of two."""
    return np.stack([np.asarray(low) & ~np.uint32(spare - 1), high], -1).view("<u8")[..., 0]
