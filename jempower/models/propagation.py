"""Gaussian beliefs about a state, and how they pass through a function."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower import plot
from jempower.numerics.angles import turns, wrap
from jempower.numerics.linalg import cholesky, product
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import dot

MOST_ORDER, SHRINK = 31, 32
# A boundary this many deviations away is crossed once in twenty thousand times.
REACH = 3.9


class Moments(NamedTuple):
    """Of an output, given a Gaussian input."""

    mean: Float[Array, "*batch out"]
    covariance: Float[Array, "*batch out out"]
    cross_covariance: Float[Array, "*batch dim out"]  # of the input with the output


class Prediction(eqx.Module):
    """A Gaussian for the state before each action, and one for the state after the last.

    Attributes:
        mean: [step, dim]. Angles are not wrapped from step to step, so that curves are unbroken.
        covariance: [step, dim, dim], without the sensor's noise.
        cross_covariance: [step - 1, dim, dim]: of each state, in rows, with the next.
        labels: Each dimension's name and unit.
    """

    mean: AnyArray
    covariance: AnyArray
    cross_covariance: AnyArray
    labels: tuple[str, ...] = eqx.field(static=True)
    periods: tuple[float | None, ...] | None = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Prediction({', '.join(self.labels)}; mean of shape {np.shape(self.mean)})"

    @property
    def std(self) -> AnyArray:
        """[step, dim]"""
        return self.covariance.diagonal(0, -2, -1) ** 0.5

    def plot(self, ax: Any = None, *, observed: Any = None) -> Any:
        """Draw the bands, and return the axes. See `jempower.plot.prediction`."""
        return plot.prediction(self, ax, observed=observed)


@functools.cache
def _rule(dims: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    order = min(int(most ** (1 / max(dims, 1)) + 1e-9), MOST_ORDER)
    if order < 3 and most:
        from scipy.linalg import hadamard

        # Far points on the axes meet walls, and corners show what two axes do together.
        corners = hadamard(2 ** (dims - 1).bit_length())[:, :dims]
        share, axes = min(dims / 36, 0.5), np.eye(dims)
        points = np.vstack(
            [axes * (dims / share / 4) ** 0.5, corners * (0.75 / (1 - share)) ** 0.5]
        )
        weights = np.repeat([share / dims, (1 - share) / len(corners)], [dims, len(corners)])
        return np.vstack([points, -points]), np.tile(weights / 2, 2)
    if order < 3:
        return dims**0.5 * np.vstack([np.eye(dims), -np.eye(dims)]), np.full(2 * dims, 0.5 / dims)
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    index = np.array(list(itertools.product(range(order), repeat=dims)), int)
    return nodes[index], (weights / weights.sum())[index].prod(1)


def cubature(dims: int, most: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Points [point, dim] and positive weights for expectations over a standard normal.

    It is a Gauss-Hermite product with at most `most` points, if that allows three on each axis.
    Otherwise it has two points on each axis and, unless `most` is 0, about as many corners. That
    is exact for cubics.
    """
    points, weights = _rule(dims, most)
    return points.astype(dtype), weights.astype(dtype)


def scatter(weights: ArrayLike, offsets: Array, values: Array) -> Moments:
    """The moments of `values` [point, out], at inputs that lie `offsets` from their mean."""
    weights = jnp.asarray(weights)
    mean = dot(weights, values)
    weighted = weights[:, None] * (values - mean)
    return Moments(mean, product((values - mean).T, weighted), product(offsets.T, weighted))


def through(
    function: Callable[[Array], Array],
    mean: Float[Array, " dim"],
    covariance: Float[Array, "dim dim"],
    *,
    most_points: int = 27,
    periods: Sequence[float | None] | None = None,
    unwraps: bool = False,
) -> tuple[Moments, Float[Array, " out"]]:
    """The moments of `function(x)` for a Gaussian x, by cubature. The covariance is never negative.

    Also each output's variance that no linear function explains, and that makes it not Gaussian.

    Args:
        periods: Of the output.
        unwraps: Whether an angle that is spread over more than a turn should stay so, even if
            `function` wraps it.
    """
    points, weights = cubature(len(mean), most_points, mean.dtype)
    offsets = product(jnp.asarray(points), cholesky(covariance).T)
    angles = periods and any(periods)
    # Small moves along the same axes show which way round each large one went.
    small = cholesky(covariance).T / SHRINK if angles and unwraps else offsets[:0]
    values = jax.vmap(function)(mean + jnp.concatenate([0 * mean[None], offsets, small]))
    moves, slopes = jnp.split(values[1:] - values[0], [len(points)])
    if angles:
        expected = (
            product(jnp.asarray(points), wrap(slopes, turns(periods))) * SHRINK if unwraps else 0
        )
        moves = expected + wrap(moves - expected, turns(periods))
    moments = scatter(weights, offsets, moves)
    centred = lax.stop_gradient(moves - moments.mean)
    linear = product(jnp.asarray(points), dot((points * weights[:, None]).T, centred))
    return moments._replace(mean=values[0] + moments.mean), dot(weights, (centred - linear) ** 2)


def within_reach(mean: Float[Array, " dim"], covariance: Float[Array, "dim dim"]) -> Array:
    """[point, dim]: states out to `REACH` deviations, toward each side of every dimension."""
    sides = covariance / jnp.sqrt(covariance.diagonal() + 1e-30)[:, None]
    rays = jnp.concatenate([sides, cholesky(covariance).T]) if len(mean) > 1 else sides
    return (mean + rays * (REACH / 3 * np.array([-3, -2, -1, 1, 2, 3]))[:, None, None]).reshape(
        -1, len(mean)
    )


def clipped(moments: Moments, low: Array, high: Array) -> Moments:
    """The moments after the output is clipped. They are exact if one dimension meets a limit."""
    variance = moments.covariance.diagonal()
    std = jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny ** 0.5))
    centre = jnp.clip(moments.mean, low, high)
    # Beyond 8 deviations a limit has no effect, or the whole effect.
    reach = 8 * std
    a, b = (jnp.clip(limit - moments.mean, -reach, reach) / std for limit in (low, high))
    below, above = jax.scipy.special.ndtr(a), jax.scipy.special.ndtr(-b)
    density_a, density_b = (jnp.exp(-0.5 * x**2) / np.sqrt(2 * np.pi) for x in (a, b))
    inside = jnp.maximum(1 - below - above, 0)
    first = a * below + b * above + density_a - density_b
    second = a**2 * below + b**2 * above + inside + a * density_a - b * density_b
    shares = jnp.maximum(second - first**2, inside**2) - inside**2
    return Moments(
        centre + std * (first - jnp.clip(0, a, b)),
        moments.covariance * jnp.outer(inside, inside) + jnp.diag(variance * shares),
        moments.cross_covariance * inside,
    )
