"""Array operations in the forms that are accurate and fast on every backend."""

import functools
import itertools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

Tree = TypeVar("Tree")
# Up to this many dimensions, matrix algebra is written out, so that XLA fuses it into one loop.
UNROLLED_DIMS = 8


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


def tree_sum(x: Float[Array, "... term"]) -> Float[Array, "..."]:
    """x.sum(-1) in blocks, and blocks of blocks. Added in turn, n terms can be n roundings off."""
    block = 128
    while x.shape[-1] > block:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
        x = dot(x.reshape(-1, block), jnp.ones(block, x.dtype)).reshape(*x.shape[:-1], -1)
    return dot(x, jnp.ones(x.shape[-1], x.dtype))


def at_least(x: Array, least: ArrayLike) -> Array:
    """max(x, least) in one instruction. jnp.maximum takes several, to pass NaN on."""
    return jnp.where(x > least, x, least)


def greatest(x: Float[Array, " entry"]) -> Float[Array, ""]:
    """x.max() where none is NaN. Compared as integers, a CPU takes many entries at once."""

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> (8 * bits.itemsize - 1)) & jnp.iinfo(bits.dtype).max)

    bits = lax.bitcast_convert_type(x, f"int{8 * x.itemsize}")
    return lax.bitcast_convert_type(flip(flip(bits).max()), x.dtype)


def safe_log(x: Array) -> Array:
    """log(x), but finite at 0, in value and in gradient."""
    return jnp.log(at_least(x, jnp.finfo(x.dtype).tiny ** 0.9))


def wrap(x: Array, period: ArrayLike) -> Array:
    """x within half a period of 0. A period of 0 leaves it alone."""
    period = jnp.asarray(period, x.dtype)
    frequency = lax.stop_gradient(jnp.where(period > 0, 1 / period, 0))
    return x - period * lax.round(x * frequency, lax.RoundingMethod.TO_NEAREST_EVEN)


def product(a: Float[Array, "... i k"], b: Float[Array, "... k j"]) -> Float[Array, "... i j"]:
    """a @ b for stacks of small matrices, where a library call for each would cost more."""
    if a.shape[-1] > UNROLLED_DIMS or not a.shape[-1]:
        return dot(a, b)
    terms = (a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
    return functools.reduce(jnp.add, terms)


def invert_triangular(factors: Float[Array, "... dim dim"]) -> Float[Array, "... dim dim"]:
    """The inverses of lower-triangular matrices."""
    identity = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape)
    if not 0 < (dims := factors.shape[-1]) <= UNROLLED_DIMS // 2:
        # Not by LAPACK, whose batches can leave XLA's threads waiting for one another.
        def substitute(k: Array, found: Array) -> Array:
            row = identity[..., k, :] - (factors[..., k, :, None] * found).sum(-2)
            return found.at[..., k, :].set(row / factors[..., k, k, None])

        return lax.fori_loop(0, dims, substitute, jnp.zeros_like(factors)) if dims else factors
    rows: list[Array] = []
    for k in range(factors.shape[-1]):
        known = sum(factors[..., k, j, None] * row for j, row in enumerate(rows))
        rows.append((identity[..., k, :] - known) / factors[..., k, k, None])
    return jnp.stack(rows, -2)


def principal_turn(u: Array, v: Array, allowed: ArrayLike = True) -> Float[Array, "2"]:
    """The cosine and sine that make u and v orthogonal, with u the longer; if `allowed`."""
    u, v = lax.stop_gradient((u, v))
    angle = jnp.where(allowed, jnp.arctan2(2 * (u * v).mean(), (u * u - v * v).mean()) / 2, 0)
    return stored(jnp.stack([jnp.cos(angle), jnp.sin(angle)]))


def turn(u: Array, v: Array, by: Float[Array, "2"]) -> tuple[Array, Array]:
    cos, sin = by
    return cos * u + sin * v, cos * v - sin * u


def to_principal_axes(x: Float[Array, "dim point"], allowed: ArrayLike = True) -> Array:
    """One sweep of Jacobi rotations toward orthogonal rows, longest first. In 2-D it is exact."""
    axes = list(x)
    for i, j in itertools.combinations(range(len(x)), 2):
        axes[i], axes[j] = turn(axes[i], axes[j], principal_turn(axes[i], axes[j], allowed))
    return jnp.stack(axes)


def cholesky(matrices: Float[Array, "... dim dim"]) -> Float[Array, "... dim dim"]:
    """Lower factors of covariances that may be singular, or slightly negative from rounding.

    A direction without variance gets a column of zeros, and finite gradients.
    """
    index, rest, columns = jnp.arange(matrices.shape[-1]), matrices, []
    for k in range(matrices.shape[-1]):
        pivot = rest[..., k, k, None]
        flat = pivot <= jnp.finfo(matrices.dtype).eps * jnp.abs(matrices[..., k, k, None])
        column = rest[..., k] * lax.rsqrt(jnp.where(flat, 1, pivot))
        columns.append(jnp.where(flat | (index < k), 0, column))
        rest = rest - columns[-1][..., :, None] * columns[-1][..., None, :]
    return jnp.stack(columns, -1) if columns else matrices
