"""The forms that XLA runs well, and its options, each with its reason.

A small edit here can change what is fused and double a kernel's time, so run the benchmarks.
"""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

Tree = TypeVar("Tree")


@functools.partial(jax.jit, inline=True)
def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision.

    GPUs and TPUs would otherwise keep 8 to 11 bits of a float32. A CPU keeps all of them anyway,
    and asking it to makes matrix-vector products 15 times slower in jaxlib 0.12.
    """
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT),
        default=functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST),
    )


def stored(arrays: Tree) -> Tree:
    """The same arrays, computed once and kept in memory.

    XLA fuses cheap operations into each loop that reads them. A gather fused into a large loop is
    redone for every element, and stops it being vectorised. On CPU an optimisation barrier is
    dropped before fusion, but a branch that the compiler cannot decide is not.
    """

    def behind_a_branch(arrays: Tree) -> Tree:
        opaque = lax.optimization_barrier(jnp.array(True))
        return lax.cond(opaque, lambda: arrays, lambda: jax.tree.map(jnp.zeros_like, arrays))

    return lax.platform_dependent(arrays, cpu=behind_a_branch, default=lambda arrays: arrays)


def column_sums(x: Float[Array, "row column"]) -> Float[Array, " column"]:
    """x.sum(0) as a product, which a CPU runs several times faster."""
    return dot(jnp.ones(len(x), x.dtype), x)


def at_least(x: Array, least: ArrayLike) -> Array:
    """max(x, least) in one instruction. jnp.maximum takes several, to pass NaN on."""
    return jnp.where(x > least, x, least)


def greatest(x: Float[Array, " entry"]) -> Float[Array, ""]:
    """x.max() where none is NaN. Compared as integers, a CPU takes many entries at once."""

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> (8 * bits.itemsize - 1)) & jnp.iinfo(bits.dtype).max)

    bits = lax.bitcast_convert_type(x, f"int{8 * x.itemsize}")
    return lax.bitcast_convert_type(flip(flip(bits).max()), x.dtype)
