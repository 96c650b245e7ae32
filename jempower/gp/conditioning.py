"""From data and hyperparameters to a posterior, on the host, in time linear in the rows.

Centres are picked from the data by a pivoted Cholesky factorisation, until the rest add nothing or
there is no more room. What the centres leave unexplained of each row counts as noise (Snelson and
Ghahramani's FITC). In the first case that is at most a hundredth of the noise's variance.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

from jempower.gp import posterior as gp
from jempower.gp.posterior import Hyperparameters, Periods, Posterior
from jempower.gp.transitions import Transitions

# A row adds nothing once the centres fix its value to within this share of the noise's variance.
NEGLIGIBLE = 1e-2
CANDIDATES, CHUNK = 4096, 4096
# Arrays are padded to these sizes, so that a model that grows is seldom compiled again.
CENTRE_COUNTS = (32, 64, 128, 192, 256, 320, 416, 512, 768, 1024, 1536, 2048, 3072, gp.MAX_CENTRES)
BLOCKS, MOST_TESTED = 5, 1000


class HeldOut(NamedTuple):
    """How well each of `BLOCKS` contiguous stretches of rows was predicted from the others."""

    rmse: float
    change_std: float
    coverage: float  # of the 95% intervals


class Residuals(NamedTuple):
    """[row, dim]: each change less its prediction from the other rows, and the expected size."""

    errors: np.ndarray
    stds: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return self.errors / self.stds


def kernel(x: np.ndarray, z: np.ndarray, amplitude: float) -> np.ndarray:
    """[row of x, row of z], for inputs in length scales."""
    exponents = cdist(x, z, "sqeuclidean")
    exponents *= -0.5
    return np.multiply(np.exp(exponents, out=exponents), amplitude**2, out=exponents)


def _pick(
    x: np.ndarray, amplitude: float, noise: float, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of x, each the least known given those before, and their kernel's Cholesky factor."""
    count = max(CANDIDATES, 2 * most)
    candidates = np.arange(len(x))
    if len(x) > count:  # The latest rows always stand, since a model that grows is used near them.
        earlier = np.random.default_rng(0).choice(len(x) - count // 8, count - count // 8, False)
        candidates = np.concatenate([earlier, candidates[-count // 8 :]])
    x, picked = x[candidates], []
    unknown, factor = np.full(len(x), amplitude**2), np.empty((min(most, len(x)), len(x)))
    for k in range(len(factor)):
        row = int(np.argmax(unknown))
        if k and unknown[row] <= max(NEGLIGIBLE * noise**2, 1e-13 * amplitude**2):
            break
        column = kernel(x[[row]], x, amplitude)[0] - factor[:k, row] @ factor[:k]
        factor[k] = column / np.sqrt(unknown[row])
        unknown -= factor[k] ** 2
        picked.append(row)
    return candidates[picked], np.tril(factor[: len(picked), picked].T)


class _Process:
    """One output, as a linear model in features that are white under the prior."""

    def __init__(self, x: np.ndarray, amplitude: float, noise: float, most: int) -> None:
        self.amplitude, self.noise = amplitude, noise
        self.rows, self.factor = _pick(x, amplitude, noise, most)
        self.centres = x[self.rows]

    def features(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[centre, row], and the variance of each row about them."""
        across = kernel(x, self.centres, self.amplitude).T
        white = linalg.solve_triangular(self.factor, across, lower=True, check_finite=False)
        unknown = np.maximum(self.amplitude**2 - np.einsum("cr,cr->r", white, white), 0)
        return white, self.noise**2 + unknown

    def evidence(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """What these rows add to the precision, with the weighted targets as one more column."""
        total = np.zeros((len(self.rows) + 1,) * 2)
        for start in range(0, len(x), CHUNK):
            white, variances = self.features(x[start : start + CHUNK])
            both = np.vstack([white, y[start : start + CHUNK]]) / np.sqrt(variances)
            total += both @ both.T
        return total[:-1]

    def solve(self, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features' mean weights, and the Cholesky factor of their precision."""
        factor = linalg.cholesky(np.eye(len(evidence)) + evidence[:, :-1], lower=True)
        return linalg.cho_solve((factor, True), evidence[:, -1]), factor

    def arrays(self, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights w and the root R."""
        mean, factor = self.solve(evidence)
        inverse = linalg.solve_triangular(factor, np.eye(len(mean)), lower=True)
        shares, axes = linalg.eigh(np.eye(len(mean)) - inverse.T @ inverse, driver="evd")
        both = np.column_stack([mean, axes * np.sqrt(np.clip(shares, 0, 1))])
        both = linalg.solve_triangular(self.factor, both, lower=True, trans="T")
        return both[:, 0], both[:, 1:].T

    def test(
        self, evidence: np.ndarray, x: np.ndarray, y: np.ndarray, own: Any = False
    ) -> np.ndarray:
        """[2, row]: errors of prediction, and the deviations that were expected of them.

        Rows that are the evidence's `own` are predicted as if they were not.
        """
        (mean, factor), found = self.solve(evidence), []
        for start in range(0, len(x), CHUNK):
            white, variances = self.features(x[start : start + CHUNK])
            doubt = (linalg.solve_triangular(factor, white, lower=True) ** 2).sum(0)
            found.append([y[start : start + CHUNK] - mean @ white, variances, doubt])
        errors, variances, doubt = np.hstack(found)
        gain = 1 / np.maximum(1 - doubt / variances, 1e-9)
        return np.where(
            own, [errors * gain, (variances * gain) ** 0.5], [errors, (variances + doubt) ** 0.5]
        )


def _held_out(process: _Process, blocks: list, evidence: list[np.ndarray]) -> HeldOut:
    tests = []
    for k, (x, y) in enumerate(blocks):
        others = sum((e for n, e in enumerate(evidence) if n != k), np.zeros_like(evidence[0]))
        some = np.random.default_rng(k).permutation(len(y))[:MOST_TESTED]
        tests.append(np.vstack([process.test(others, x[some], y[some]), y[some]]))
    errors, expected, targets = np.hstack(tests)
    return HeldOut(
        np.sqrt(np.mean(errors**2)), targets.std(), np.mean(abs(errors) <= 1.96 * expected)
    )


def condition(
    data: Transitions,
    periods: Periods,
    hyper: Hyperparameters,
    limits: np.ndarray,
    *,
    most_centres: int,
    fewest_centres: int = 0,
    used: np.ndarray | None = None,
    test: bool = False,
) -> tuple[Posterior, list[HeldOut], Residuals]:
    """The posterior of the `used` changes, padded to at least `fewest_centres`.

    The scores and the residuals are empty without `test`.
    """
    inputs, changes = data.inputs(periods), data.changes(periods)
    free = data.free(limits) if used is None else used
    columns = gp.columns(periods, hyper.lengths.shape[1])
    parts, scores, residuals = [], [], []
    for k, (lengths, amplitude, noise, offset) in enumerate(zip(*hyper, strict=True)):
        rows, y = inputs[free[:, k]], changes[free[:, k], k] - offset
        x = (rows - rows[0]) / lengths[columns]
        process = _Process(x, amplitude, noise, most_centres)
        cuts = np.linspace(0, len(y), BLOCKS + 1 if test else 2).astype(int)
        blocks = [(x[a:b], y[a:b]) for a, b in itertools.pairwise(cuts)]
        evidence = [process.evidence(*block) for block in blocks]
        parts.append((rows[process.rows].T, *process.arrays(np.sum(evidence, 0))))
        if test:
            scores.append(_held_out(process, blocks, evidence))
            everything = (inputs - rows[0]) / lengths[columns], changes[:, k] - offset
            residuals.append(process.test(np.sum(evidence, 0), *everything, own=free[:, k]))

    needed = max(fewest_centres, *(len(weights) for _, weights, _ in parts))
    size = min(next(n for n in CENTRE_COUNTS if n >= needed), max(most_centres, needed))
    centres = np.array([np.pad(z, [(0, 0), (0, size - z.shape[1])], "edge") for z, _, _ in parts])
    weights, roots = (
        np.array([np.pad(p[n], (0, size - len(p[n]))) for p in parts]) for n in (1, 2)
    )
    none = np.zeros((2, 2, len(parts), len(parts)))
    posterior = Posterior(hyper, centres, weights, roots, roots.mT @ roots, limits, none)
    return (
        posterior,
        scores,
        Residuals(*np.reshape(residuals, (len(parts), 2, -1)).transpose(1, 2, 0)),
    )


def mean_changes(posterior: Posterior, periods: Periods, data: Transitions) -> np.ndarray:
    """[row, dim]: what the posterior expects, before any limit."""
    inputs, hyper = data.inputs(periods), posterior.hyper
    lengths = gp.feature_lengths(posterior, periods)
    parts = zip(posterior.centres, lengths, hyper.amplitudes, posterior.weights, strict=True)
    found = [kernel(inputs / n, z.T / n, amplitude) @ w for z, n, amplitude, w in parts]
    return hyper.offsets + np.transpose(found)
