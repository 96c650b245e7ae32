"""Each outcome's nearest others, for channels in which few overlap. The noise is shared."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jempower.channels.mixture import Mixture
from jempower.numerics.xla import column_sums, stored

# Two equally likely outcomes d deviations apart lose up to this times exp(-d^2 / 8) nats to their
# overlap, from d = 4 up.
PAIR_LOSS = 0.45


def _separations(mixture: Mixture) -> Float[Array, "other action"]:
    return jnp.where(mixture.active[:, None], lax.stop_gradient(mixture).separations(), 1e30)


def _losses(separations: Array) -> Array:
    return PAIR_LOSS * jnp.exp(-separations / 8)


def crowding(mixture: Mixture, tol: Array) -> Int[Array, ""]:
    """The most outcomes that any one must be compared with, itself included."""
    # Each that is left out then costs under a quarter of tol.
    close = _separations(mixture) < 8 * jnp.log(4 * PAIR_LOSS / tol)
    return (column_sums(close.astype(mixture.means.dtype)) * mixture.active).max().astype(int)


class Neighbours(NamedTuple):
    rows: Int[Array, "action neighbour"]  # itself first
    neglected: Float[Array, " action"]  # about what the others would take from its divergence

    @classmethod
    def of(cls, mixture: Mixture, count: int) -> "Neighbours":
        """By repeated minima of integers that hold the distance and the row, as sorting is slow."""
        separations, index = _separations(mixture), jnp.arange(mixture.rows, dtype=jnp.int32)
        low = 2 ** (mixture.rows - 1).bit_length() - 1
        bits = lax.bitcast_convert_type(separations.astype(jnp.float32), jnp.int32)
        keys = stored(jnp.where(index[:, None] == index, -1, bits) & ~low | index[:, None])

        def next_nearest(last: Array, _: None) -> tuple[Array, Array]:
            later = jnp.where(keys > last, keys, 2**31 - 1)
            if len(later) % 8 == 0:  # Slices are compared in vectors, and a reduction is not.
                later = functools.reduce(jnp.minimum, jnp.split(later, 8))
            return (later.min(0),) * 2

        last, found = lax.scan(next_nearest, jnp.full_like(index, -(2**31)), length=count)
        return cls(found.T & low, column_sums(jnp.where(keys > last, _losses(separations), 0)))
