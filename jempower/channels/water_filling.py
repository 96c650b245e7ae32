"""Linear channels with Gaussian noise and a limit on the input's power."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower.numerics.linalg import to_principal_axes

# Up to this rank, rotations are faster than a call of LAPACK for each matrix.
MOST_TURNED = 4


def _squared_singular_values(matrix: Float[Array, "output input"]) -> Float[Array, " rank"]:
    """In falling order."""
    rows = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    if len(rows) > MOST_TURNED:
        return jnp.linalg.svd(rows, compute_uv=False) ** 2
    sweeps = (0, 1, 4, 6)[len(rows) - 1]
    rows = lax.fori_loop(0, sweeps, lambda _, rows: to_principal_axes(rows), rows)
    return (rows**2).sum(1)


def water_fill(gains: Float[Array, "output input"], power: ArrayLike) -> tuple[Array, Array]:
    """The capacity of y = gains u + unit noise with E|u|^2 <= power, and its rounding error.

    With singular values s, it is the sum of ln(1 + s^2 p) / 2, where the powers p fill the floors
    1 / s^2 up to one level.
    """
    squares = _squared_singular_values(gains)
    fixed, eps = lax.stop_gradient(squares) ** 0.5, jnp.finfo(squares.dtype).eps
    floors = 1 / jnp.maximum(fixed**2 * lax.stop_gradient(power), eps**2)
    floors -= floors[0]  # Or a weak channel's floor would swallow the power.
    levels = (1 + jnp.cumsum(floors)) / jnp.arange(1, len(floors) + 1)
    shares = jnp.maximum(levels.min() - floors, 0)
    # By the envelope theorem, the gradient is that with the shares held fixed.
    signals = squares * power * shares
    slopes = lax.stop_gradient(power * shares * fixed / (1 + signals))
    return 0.5 * jnp.log1p(signals).sum(), eps * fixed[0] * slopes.sum()
