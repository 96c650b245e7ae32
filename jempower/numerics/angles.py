"""Angles, each with a period of its own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def wrap(x: Any, period: Any) -> Any:
    """x within half a period of 0, in NumPy or in JAX. A period of 0 leaves it alone."""
    if isinstance(x, np.ndarray) and not isinstance(period, jax.Array):
        return x - period * np.round(x / np.where(np.greater(period, 0), period, np.inf))
    period = jnp.asarray(period, x.dtype)
    frequency = jnp.where(period > 0, 1 / period, 0)
    return x - period * lax.round(x * frequency, lax.RoundingMethod.TO_NEAREST_EVEN)


def turns(periods: Sequence[float | None] | None) -> np.ndarray:
    """Periods as `wrap` takes them."""
    return np.array([period or 0.0 for period in periods or [None]])
