"""Where episodes fail: beyond plain bounds if those explain the log, and else by a classifier."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jempower.gp.posterior import Periods, features
from jempower.gp.transitions import as_bounds, spread
from jempower.numerics.angles import turns, wrap
from jempower.numerics.pytrees import AnyArray

POINTS, MOST_ROWS = 128, 4096
# The classifier's length scales, in deviations of the data, simplest first. The first is a plane.
LENGTHS = np.inf, 4.0, 2.0, 1.0, 0.5
RIDGE = 1e-4


class Failure(NamedTuple):
    """A state fails outside `bounds`, or where plane.(z, 1) + weights.exp(-|z - points|^2) > 0.

    z is its features, less `origin`, times `rates`.
    """

    bounds: AnyArray  # [2, dim]
    origin: AnyArray  # [feature]
    rates: AnyArray  # [feature]
    plane: AnyArray  # [feature + 1]
    points: AnyArray  # [point, feature]
    weights: AnyArray  # [point]

    def holds(self, state: Array, periods: Periods) -> Bool[Array, ""]:
        plain, z = (
            wrap(state, turns(periods)),
            (features(state, periods) - self.origin) * self.rates,
        )
        score = (self.plane[:-1] * z).sum() + self.plane[-1]
        score += (self.weights * jnp.exp(-((z - self.points) ** 2).sum(1))).sum()
        return outside(plain, self.bounds) | (score > 0)


def outside(states: AnyArray, bounds: AnyArray) -> AnyArray:
    return ((states < bounds[0]) | (states > bounds[1])).any(-1)


def bounds_between(states: np.ndarray, failed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fewest bounds that only failed states lie beyond, and the failed ones that do not."""
    dims = states.shape[1]
    signed, edges = np.hstack([-states, states]), np.full(2 * dims, np.inf)
    safest, left = signed[~failed].max(0, initial=-np.inf), failed.copy()
    while not failed.all() and (beyond := left[:, None] & (signed > safest)).any():
        # Of bounds that explain as much, the one whose other side is known.
        best = np.argmax(beyond.sum(0) + 0.5 * np.roll(np.isfinite(edges), dims))
        edges[best] = (safest[best] + signed[beyond[:, best], best].min()) / 2
        left &= ~beyond[:, best]
    return edges.reshape(2, dims) * [[-1], [1]], left


def _logistic(design: np.ndarray, failed: np.ndarray) -> np.ndarray:
    """The weights of a logistic regression, by Newton's method."""
    from scipy import optimize, special

    signed = design * np.where(failed, 1, -1)[:, None]

    def curvature(w: np.ndarray) -> np.ndarray:
        chances = special.expit(signed @ w)
        return signed.T * (chances * (1 - chances)) @ signed + RIDGE * np.eye(len(w))

    return optimize.minimize(
        lambda w: np.logaddexp(0, -signed @ w).sum() + RIDGE * w @ w / 2,
        np.zeros(design.shape[1]),
        method="trust-exact",
        jac=lambda w: RIDGE * w - signed.T @ special.expit(-signed @ w),
        hess=curvature,
    ).x


def _classified(blank: Failure, inputs: np.ndarray, failed: np.ndarray) -> Failure:
    """The simplest classifier that gets about as few rows wrong as any."""
    from scipy.spatial import KDTree
    from scipy.spatial.distance import cdist

    rng, z = np.random.default_rng(0), (inputs - blank.origin) * blank.rates
    bad, good = rng.permutation(np.flatnonzero(failed))[: MOST_ROWS // 4], np.flatnonzero(~failed)
    # The safe states beside the failed ones fix the border, and a sample of the rest the inside.
    good = good[np.argsort(KDTree(z[bad]).query(z[good])[0])]
    good = np.append(
        good[: MOST_ROWS // 2], rng.permutation(good[MOST_ROWS // 2 :])[: MOST_ROWS // 4]
    )
    rows = np.append(bad, good)
    chosen = np.append(bad[: POINTS // 2], rng.permutation(good))[:POINTS]
    tried = []
    for length in LENGTHS:
        x, points = (z[some] / (1 if length == np.inf else length) for some in (rows, chosen))
        points = points[: POINTS * (length < np.inf)]
        design = np.column_stack([np.exp(-cdist(x, points, "sqeuclidean")), x, np.ones(len(x))])
        weights = _logistic(design, failed[rows])
        wrong = np.sum((design @ weights > 0) != failed[rows])
        rates = blank.rates / (1 if length == np.inf else length)
        parts = {"plane": weights[len(points) :], "weights": weights[: len(points)]}
        tried.append((wrong, blank._replace(rates=rates, points=points, **parts)))
        if not wrong:
            break
    fewest = min(wrong for wrong, _ in tried)
    if fewest > 0.4 * len(bad):
        raise ValueError(
            f"the {failed.sum():,} terminated steps do not end in states of their own, so failure "
            "cannot be learned. Is a time limit marked as terminated, or a state's column missing? "
            "Give bounds with fail= or --fail, and leave terminated out (--terminated none)"
        )
    return next(found for wrong, found in tried if wrong <= fewest + 0.1 * len(bad))


def learn(
    states: np.ndarray, failed: np.ndarray, periods: Periods, given: np.ndarray | None
) -> Failure | None:
    """From the states that steps ended in, and any bounds that are known. None if nothing fails."""
    given = as_bounds(None, len(periods), "") if given is None else given
    if not failed.any() and np.isinf(given).all():
        return None
    if failed.all():
        raise ValueError("every step is marked as terminated, so no state is known to be safe")
    inputs, plain = features(states, periods, np), wrap(states, turns(periods))
    inside, count = ~outside(plain, given), inputs.shape[1]
    bounds, left = bounds_between(plain[inside], failed[inside])
    never = np.append(np.zeros(count), -1)
    blank = Failure(given, inputs.mean(0), 1 / spread(inputs), never, inputs[:0], never[:0])
    if left.sum() > 0.5 * failed[inside].sum():  # Such bounds only cut corners off another shape.
        return _classified(blank, inputs[inside], failed[inside])
    blank = blank._replace(bounds=np.where(np.isfinite(bounds), bounds, given))
    return _classified(blank, inputs[inside], failed[inside]) if left.any() else blank
