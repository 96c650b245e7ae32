"""Linear algebra on stacks of small matrices."""

import functools
import itertools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower.numerics.xla import dot, stored

# Up to this many dimensions, matrix algebra is written out, so that XLA fuses it into one loop.
UNROLLED_DIMS = 8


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


def principal_rotation(u: Array, v: Array, allowed: ArrayLike = True) -> Float[Array, "2"]:
    """The cosine and sine that make u and v orthogonal, with u the longer; if `allowed`."""
    u, v = lax.stop_gradient((u, v))
    angle = jnp.where(allowed, jnp.arctan2(2 * (u * v).mean(), (u * u - v * v).mean()) / 2, 0)
    return stored(jnp.stack([jnp.cos(angle), jnp.sin(angle)]))


def rotate(u: Array, v: Array, by: Float[Array, "2"]) -> tuple[Array, Array]:
    cos, sin = by
    return cos * u + sin * v, cos * v - sin * u


def to_principal_axes(x: Float[Array, "dim point"], allowed: ArrayLike = True) -> Array:
    """One sweep of Jacobi rotations toward orthogonal rows, longest first. In 2-D it is exact."""
    axes = list(x)
    for i, j in itertools.combinations(range(len(x)), 2):
        axes[i], axes[j] = rotate(axes[i], axes[j], principal_rotation(axes[i], axes[j], allowed))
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


def in_span(x: Float[Array, "dim point"]) -> Float[Array, "axis point"]:
    """Centred points in an orthonormal basis of their span, the longest directions first.

    By Gram-Schmidt with pivoting. Axes beyond their rank hold zeros.
    """
    fixed, rank = lax.stop_gradient(x), max(min(len(x), x.shape[1] - 1), 1)
    least = (16 * jnp.finfo(x.dtype).eps) ** 2 * (fixed**2).sum(0).max()

    def extend(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, rest = carry
        axis = rest[:, jnp.argmax((rest**2).sum(0))]
        axis -= dot(dot(basis, axis), basis)  # What rounding left of the earlier axes.
        square = dot(axis, axis)
        axis = jnp.where(square > least, axis * lax.rsqrt(square), 0)
        return basis.at[k].set(axis), rest - axis[:, None] * dot(axis, rest)

    return dot(lax.fori_loop(0, rank, extend, (jnp.zeros((rank, len(x)), x.dtype), fixed))[0], x)
