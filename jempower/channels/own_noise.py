"""Gaussians that each have a covariance of their own, given by its lower Cholesky factor."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower.numerics.angles import wrap
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.linalg import UNROLLED_DIMS, invert_triangular
from jempower.numerics.xla import column_sums, dot

# Noise of more than this share of a turn is summed by harmonics rather than by turns. Either sum
# then leaves out no more than `WRAPPING_ERROR`.
WIDE_NOISE, WRAPPING_ERROR = 0.2, 1e-5

Factors = Float[Array, "action dim dim"]
Offsets = Sequence[Float[Array, "action point"]]  # one array for each axis


def least_deviation(factors: Factors) -> Float[Array, " action"]:
    """The noise in its narrowest direction, in one or two dimensions."""
    if factors.shape[-1] == 1:
        return factors[:, 0, 0]
    a, b, c = factors[:, 0, 0], factors[:, 1, 0], factors[:, 1, 1]
    return 2 * a * c / (jnp.hypot(a + c, b) + jnp.hypot(a - c, b))


def extent(means: Float[Array, "dim action"], factors: Factors, margin: ArrayLike) -> tuple:
    """The upper and lower corners of the box that holds `margin` deviations about every mean."""
    means, widths = lax.stop_gradient((means, margin * jnp.linalg.norm(factors, axis=2).T))
    return (means + widths).max(1), (means - widths).min(1)


def triangular(factors: Factors, first: Array, second: Array) -> Factors:
    """Lower factors in 2-D, from the two rows that a rotation made of `factors`."""
    length = jnp.linalg.norm(first, axis=1)
    area = factors[:, 0, 0] * factors[:, 1, 1]
    entries = length, 0 * length, (first * second).sum(1) / length, area / length
    return jnp.stack(entries, 1).reshape(-1, 2, 2)


def _standardised(factors: Factors, offsets: Offsets, periods: Sequence) -> list[Array]:
    """Each axis in its deviations given the axes before it, the shorter way round an angle."""
    zs: list[Array] = []
    for k, (x, period) in enumerate(zip(offsets, periods, strict=True)):
        x -= sum(factors[:, k, j, None] * z for j, z in enumerate(zs))
        zs.append((x if period is None else wrap(x, period)) * (1 / factors[:, k, k, None]))
    return zs


def squared_distances(factors: Factors, offsets: Offsets) -> Float[Array, "action point"]:
    """In each action's own deviations."""
    if len(offsets) <= UNROLLED_DIMS:
        zs = _standardised(factors, offsets, [None] * len(offsets))
        return functools.reduce(jnp.add, [z**2 for z in zs])
    rows = invert_triangular(factors), jnp.stack(offsets, 1)
    return lax.map(lambda row: column_sums(dot(*row) ** 2), rows)


def _log_wrapped(z: Array, turn: Array) -> Array:
    """log of exp(-z^2 / 2) summed over whole turns, for z within half a turn."""
    narrow = -0.5 * z**2 + jnp.log1p(jnp.exp(turn * (jnp.abs(z) - turn / 2)))
    decay = jnp.exp(-2 * (math.pi / turn) ** 2)
    square = (math.pi * z / turn) ** 2  # XLA's cosine is not vectorised on CPU.
    half = sum((-square) ** n / math.factorial(2 * n) for n in range(7))
    cos = 2 * half**2 - 1
    harmonics = decay * cos + decay**4 * (2 * cos**2 - 1) + decay**9 * (4 * cos**3 - 3 * cos)
    wide = safe_log((1 + 2 * harmonics) * (math.sqrt(2 * math.pi) / turn))
    return jnp.where(turn * WIDE_NOISE > 1, narrow, wide)


def exponents(
    factors: Factors,
    offsets_of: Callable[[], Offsets],
    periods: Sequence,
    variances: Sequence[float],
) -> list[Float[Array, "action point"]]:
    """Log densities less the log volumes, with the noise widened by each of `variances`.

    An angle is wrapped about its mean given the earlier axes. For one angle that is the wrapped
    Gaussian. For several it differs from it only if they are correlated and spread round the turn.

    The offsets come as a function, so that they are fused into either branch rather than stored.
    """

    def on_a_line() -> list[Array]:
        squares = squared_distances(factors, offsets_of())
        return [-0.5 / variance * squares for variance in variances]

    def round_the_turn() -> list[Array]:
        offsets = offsets_of()
        totals = [jnp.zeros_like(offsets[0])] * len(variances)
        for k, z in enumerate(_standardised(factors, offsets, periods)):
            for n, std in enumerate(map(math.sqrt, variances)):
                if periods[k] is None:
                    totals[n] -= 0.5 * (z / std) ** 2
                else:
                    turn = periods[k] / (std * factors[:, k, k, None])
                    turn = jnp.where(periods[k] > 0, turn, 2 * jnp.abs(z) / std + 40)
                    totals[n] += _log_wrapped(z / std, turn)
        return totals

    turns = [period for period in periods if period is not None]
    return lax.cond(sum(turns) > 0, round_the_turn, on_a_line) if turns else on_a_line()


def draw(factors: Factors, z: Float[Array, "dim action"], periods: Sequence) -> Array:
    """Offsets, as [dim, action], that have the density of `exponents` if z is normal."""
    turned = [
        x if period is None else wrap(x, period / factors[:, k, k])
        for k, (x, period) in enumerate(zip(z, periods, strict=True))
    ]
    return (factors * jnp.stack(turned, 1)[:, None]).sum(2).T


def log_volumes(factors: Factors) -> Float[Array, " action"]:
    return jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(1)
