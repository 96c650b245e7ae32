"""Sums and logarithms that keep their accuracy in float32."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jempower.numerics.xla import at_least, dot


def tree_sum(x: Float[Array, "... term"]) -> Float[Array, "..."]:
    """x.sum(-1) in blocks, and blocks of blocks. Added in turn, n terms can be n roundings off."""
    block = 128
    while x.shape[-1] > block:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
        x = dot(x.reshape(-1, block), jnp.ones(block, x.dtype)).reshape(*x.shape[:-1], -1)
    return dot(x, jnp.ones(x.shape[-1], x.dtype))


def safe_log(x: Array) -> Array:
    """log(x), but finite at 0, in value and in gradient."""
    return jnp.log(at_least(x, jnp.finfo(x.dtype).tiny ** 0.9))
