"""Independent sets of weighted points that stand for a standard normal."""

import functools

import numpy as np
from jaxtyping import Float

from jempower.channels.pooled import sobol

# The leading axes, on which the points are widened so that more of them reach the tails.
WIDENED = 8
# Up to so many points, in no more dimensions than that, are spread by their mutual repulsion.
MOST_REPELLED = 256
# The distance over which they repel, in deviations, and the steps that they are moved for.
REACH, MOVES = 1.6, 150

type Points = Float[np.ndarray, "set dim point"]


def _masses(z: Float[np.ndarray, "... dim point"], variance: float) -> np.ndarray:
    """The weights that turn points from a wider normal into ones from the standard one."""
    masses = np.exp(-0.5 * (1 - 1 / variance) * (z[..., :WIDENED, :] ** 2).sum(-2))
    return masses / masses.sum(-1, keepdims=True)


def _scrambled(sets: int, count: int, dims: int) -> tuple[Points, float]:
    """Sobol points, and the variance of their leading axes."""
    from scipy.special import ndtri

    z = ndtri([sobol(count, dims, seed) for seed in range(sets)])
    variance = 1 + 1.2 / min(dims, WIDENED)
    z[:, :WIDENED] *= variance**0.5
    return z, variance


def _repelled(sets: int, count: int, dims: int) -> tuple[Points, float]:
    """One point in each shell of equal chance, in directions as far as can be from the others'.

    A set turns them all at random, and draws each radius within its shell, so it has no bias. Its
    error is about that of two to four times as many Sobol points.
    """
    from scipy.special import gammaincinv

    rng, variance = np.random.default_rng(0), 1 + 3 / dims

    def radii(places: float | np.ndarray) -> np.ndarray:
        return np.sqrt(2 * variance * gammaincinv(dims / 2, (np.arange(count) + places) / count))

    middle, directions, velocity = radii(0.5), rng.normal(size=(dims, count)), 0.0
    masses, squares = _masses(middle[None], variance), (middle[:, None] ** 2 + middle**2) / 2
    for _ in range(MOVES):
        directions = directions + velocity
        directions /= np.linalg.norm(directions, axis=0)
        z = directions * middle
        nearness = np.exp((z.T @ z - squares) / REACH**2) * masses[:, None]
        crowd = z @ nearness / (nearness.sum(0) * middle)
        velocity = 0.9 * velocity - crowd + directions * (crowd * directions).sum(0)
    turns, triangles = np.linalg.qr(rng.normal(size=(sets, dims, dims)))
    turns *= np.sign(triangles.diagonal(0, 1, 2))[:, None]
    return turns @ directions * radii(rng.random((sets, 1, count))), variance


@functools.lru_cache(maxsize=16)
def normal_sets(sets: int, count: int, dims: int) -> tuple[Points, Float[np.ndarray, "set point"]]:
    """The points and their masses, with a normal's first two moments exactly."""
    few = count <= MOST_REPELLED and dims <= WIDENED
    z, variance = (_repelled if few else _scrambled)(sets, count, dims)
    masses = _masses(z, variance)
    z -= z @ masses[..., None]
    lead = z[:, : count // 8]  # Whitening more axes than this would bias the fourth moments.
    z[:, : count // 8] = np.linalg.solve(np.linalg.cholesky(lead * masses[:, None] @ lead.mT), lead)
    return z, masses
