"""Length scales, amplitudes and noise by the marginal likelihood, on the host in float64.

LAPACK inverts the kernel's matrix in a fraction of what differentiating its Cholesky factor
takes, and nothing is compiled.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.linalg import blas, lapack
from threadpoolctl import threadpool_limits

from jempower.gp import posterior as gp
from jempower.gp.conditioning import kernel
from jempower.gp.posterior import Hyperparameters, Periods
from jempower.gp.transitions import Transitions, spread

# The likelihood is that of a random sample of the rows.
MOST_ROWS = 640
# In deviations of the data. The least noise and the greatest amplitude keep the variance, which is
# a difference of two numbers as large as the amplitude's square, accurate in float64.
LENGTHS, AMPLITUDES, NOISE = (1e-2, 1e3), (1e-3, 30.0), (1e-3, 3.0)
# A weak prior, as deviations of the logarithms, decides what the data leaves open.
PRIOR_LENGTH, PRIOR_WIDTH = 2.0, 2.0
MAX_ITERATIONS = 200
# The fit has converged when the log likelihood's gradient, for each row, is below this.
GRADIENT_TOL = 2e-4


class Optimum(NamedTuple):
    loss: float
    values: np.ndarray  # each input's length scale, the amplitude and the noise
    converged: bool


def loss(
    logs: np.ndarray, x: np.ndarray, y: np.ndarray, columns: np.ndarray
) -> tuple[float, np.ndarray]:
    """The negative log posterior for each row, up to a constant, and its gradient in `logs`."""
    values = np.exp(logs)
    x, (amplitude, noise) = x / values[columns], values[-2:]
    signal = kernel(x, x, amplitude).T  # In LAPACK's order.
    covariance = signal.copy("F")
    covariance[np.diag_indices(len(y))] += noise**2
    factor = lapack.dpotrf(covariance, lower=True, overwrite_a=True)[0]
    weights = lapack.dpotrs(factor, y, lower=True)[0]
    surprises = (logs[:-2] - np.log(PRIOR_LENGTH)) / PRIOR_WIDTH
    value = y @ weights / 2 + np.log(factor.diagonal()).sum() + surprises @ surprises / 2

    # The slope in a parameter is tr((K^-1 - w w') dK) / 2. Only lower triangles are held.
    inverse = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    slopes = blas.dsyr(-1, weights, lower=True, a=inverse, overwrite_a=True)
    by_noise = noise**2 * slopes.trace()
    slopes *= signal
    sums = slopes.sum(0) + slopes.sum(1)
    by_features = sums @ x**2 - 2 * (x * (slopes @ x)).sum(0)
    by_lengths = np.bincount(columns, by_features) + surprises / PRIOR_WIDTH
    return value / len(y), np.array([*by_lengths, sums.sum() - slopes.trace(), by_noise]) / len(y)


def search(guess: np.ndarray, x: np.ndarray, y: np.ndarray, columns: np.ndarray) -> Optimum:
    """The nearest optimum."""
    low, high = np.log([*[LENGTHS] * (len(guess) - 2), AMPLITUDES, NOISE]).T
    found = optimize.minimize(
        loss,
        np.clip(np.log(guess), low, high),
        (x, y, columns),
        "L-BFGS-B",
        jac=True,
        bounds=optimize.Bounds(low, high),
        options={"gtol": GRADIENT_TOL, "ftol": 0, "maxiter": MAX_ITERATIONS, "maxcor": 20},
    )
    # A line search that rounding stops, this near the top, has arrived too.
    steepness = np.abs(np.clip(found.x - found.jac, low, high) - found.x).max()
    return Optimum(found.fun, np.exp(found.x), steepness <= 25 * GRADIENT_TOL)


# Matrices of this size gain nothing from threads, and NumPy's and SciPy's get in each other's way.
@threadpool_limits.wrap(1, "blas")
def learn(
    data: Transitions,
    periods: Periods,
    used: np.ndarray,
    start: Hyperparameters | None = None,
) -> tuple[Hyperparameters, np.ndarray]:
    """The best for the `used` changes, and for each output whether the search converged."""
    scales, changes = data.scales(periods), data.changes(periods)
    columns = gp.columns(periods, len(scales))
    # Rows that repeat exactly would make any noise look impossible.
    rows = np.random.default_rng(0).permutation(len(changes))[: 16 * MOST_ROWS]
    rows = rows[np.sort(np.unique(np.hstack(data.take(rows)), axis=0, return_index=True)[1])]
    inputs = data.take(rows).inputs(periods)
    inputs = (inputs - inputs.mean(0)) / scales[columns]

    found = []
    for k, change in enumerate(changes.T):
        usable = np.flatnonzero(used[rows, k])[:MOST_ROWS]
        offset, unit = change[used[:, k]].mean(), spread(change[used[:, k]])
        if change[used[:, k]].std() <= 1e-13 * max(unit, np.abs(data.states[:, k]).max()):
            unit = 1e-6 * min(unit, scales[k])  # It always changes alike: little is left to doubt.
        x, y = inputs[usable], (change[rows[usable]] - offset) / unit
        units = np.array([*scales, unit, unit])
        guesses = [np.array([*[length] * len(scales), 1.0, 0.1]) for length in (2.0, 0.4)]
        if start is not None:
            guesses.insert(
                0, np.array([*start.lengths[k], start.amplitudes[k], start.noise[k]]) / units
            )
        optima = []
        for guess in guesses:
            optima.append(search(guess, x, y, columns))
            best = min(optima, key=lambda optimum: optimum.loss)
            # A fit that calls much of the data noise may have missed fine structure.
            if best.converged and best.values[-1] < 0.3:
                break
        found.append((best.values * units, offset, best.converged))
    values, offsets, converged = map(np.array, zip(*found, strict=True))
    return Hyperparameters(values[:, :-2], values[:, -2], values[:, -1], offsets), converged
