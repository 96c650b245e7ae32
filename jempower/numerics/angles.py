"""Angles, each with a period of its own."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike


def wrap(x: Array, period: ArrayLike) -> Array:
    """x within half a period of 0. A period of 0 leaves it alone."""
    period = jnp.asarray(period, x.dtype)
    frequency = lax.stop_gradient(jnp.where(period > 0, 1 / period, 0))
    return x - period * lax.round(x * frequency, lax.RoundingMethod.TO_NEAREST_EVEN)


def turns(periods: Sequence[float | None] | None) -> np.ndarray:
    """Periods as `wrap` takes them."""
    return np.array([period or 0.0 for period in periods or [None]])
