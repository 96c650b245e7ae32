"""What one more observation of a state and action teaches.

The public functions take `counts`, how often each next state has followed so far, and work under
jit and vmap. Each is a thin shell on a form that needs only a few running sums, and that keeps its
relative accuracy in float32 at billions of counts.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, ArrayLike

from jempower import checks


def _floats(*counts: Array) -> list[Array]:
    return [x.astype(float) for x in counts]


def _growth(n: Array) -> Array:
    """(n + 1) ln(n + 1) - n ln(n)"""
    return jnp.log1p(n) + n * jnp.log1p(1 / jnp.maximum(n, 1))


def entropy_step(total: Array, same: Array, entropy: Array) -> Array:
    """How the entropy moves, after `total` observations, of which `same` had this outcome."""
    c, k = _floats(total, same)
    return jnp.where(total == same, 0, (_growth(c) - _growth(k) - entropy) / (c + 1))


def _probability(total: Array, same: Array, entropy: Array) -> Array:
    c, others = _floats(total, total - same)
    return 2 * others / jnp.maximum(c, 1) / (c + 1)


def _excess(x: Array) -> Array:
    """x - ln(1 + x)"""
    return jnp.where(abs(x) < 0.02, x**2 * (1 / 2 - x / 3 + x**2 / 4), x - jnp.log1p(x))


def _kullback_leibler(total: Array, same: Array, entropy: Array) -> Array:
    c, k, others = _floats(jnp.maximum(total, 1), same, total - same)
    known = (k + 1) * _excess(-others / (c * (jnp.maximum(k, 1) + 1))) + others * _excess(1 / c)
    return jnp.where(same > 0, known, -others * jnp.log1p(1 / c)) / (c + 1)


GAINS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "probability": _probability,
    "entropy": lambda *sums: abs(entropy_step(*sums)),
    "kl": _kullback_leibler,
}


def _as_counts(counts: Any) -> Array:
    counts = checks.as_array(counts, "counts")
    if counts.ndim != 1 or not counts.size:
        raise ValueError(
            f"counts must have one entry for each next state, got shape {counts.shape}"
        )
    if checks.is_traced(counts):
        return counts.astype(np.uint32)
    if not ((counts >= 0) & (counts == np.floor(counts))).all() or counts.sum(dtype=float) >= 2**32:
        raise ValueError("counts must be whole numbers from 0 up, with a sum under 2^32")
    return counts.astype(np.uint32)


@functools.partial(jax.jit, static_argnames="name")
def _from_counts(name: str, counts: Array, outcome: Array) -> Array:
    total = counts.sum(dtype=counts.dtype)
    shares, rests = (x / jnp.maximum(total, 1) for x in _floats(counts, total - counts))
    entropy = jnp.where(shares < 0.5, special.entr(shares), -special.xlog1py(shares, -rests)).sum()
    gain = GAINS[name](total, counts[outcome], entropy)
    return jnp.where((outcome >= 0) & (outcome < len(counts)), gain, jnp.nan)


def _gain(name: str, counts: Any, outcome: Any) -> Array:
    counts = _as_counts(counts)
    if not checks.is_traced(outcome) and checks.whole_number(
        np.asarray(outcome)[()], "outcome", 0
    ) >= len(counts):
        raise ValueError(f"outcome must be below {len(counts)}, got {outcome}")
    return _from_counts(name, counts, outcome)


def probability_change(counts: Any, outcome: ArrayLike) -> Array:
    """The summed absolute change of the estimated probabilities when `outcome` is seen.

    This is equation 1 of Storck, Hochreiter and Schmidhuber (1995). It is 0 at the first try.
    """
    return _gain("probability", counts, outcome)


def entropy_change(counts: Any, outcome: ArrayLike) -> Array:
    """The absolute change of the estimate's entropy, in nats: their equation 2."""
    return _gain("entropy", counts, outcome)


def kl_change(counts: Any, outcome: ArrayLike) -> Array:
    """The Kullback-Leibler divergence of the new estimate from the old, in nats.

    As in the paper, the term of an outcome that was never seen is left out, which makes the sum
    for such an outcome negative.
    """
    return _gain("kl", counts, outcome)


def _doubt(weight: Array) -> Array:
    """a (digamma(a + 1) - ln a), which rises from 0 to a half."""
    exact = weight * (special.digamma(weight + 1) - jnp.log(weight))
    return jnp.where(weight < 8, exact, 1 / 2 - 1 / (12 * weight) + 1 / (120 * weight**3))


def surprise_step(same: Array, outcomes: int) -> Array:
    """How a row's sum of surprises moves when an outcome seen `same` times is seen again."""
    weight = same.astype(float) + 1 / outcomes
    return _doubt(weight + 1) - _doubt(weight)


def _binary_entropy(p: Array) -> Array:
    return special.entr(p) - special.xlog1py(1 - p, -p)


def chance_of_noise(total: Array, varied: Array, outcomes: int, prior: Array) -> Array:
    """That a row is not deterministic, after `total` observations that `varied` or did not."""
    # The chance that a Dirichlet row repeats its first outcome every time is a ratio of gamma
    # functions. This power gives it to within 0.4%.
    each = 1 / outcomes
    c = jnp.maximum(total, 1).astype(float) + each / 2
    repeats = jnp.where(total > 1, c ** (each - 1) / math.gamma(1 + each), 1)
    return jnp.where(varied, 1, prior * repeats / (prior * repeats + 1 - prior))


def expected_gain(
    total: Array, varied: Array, surprises: Array, outcomes: int, prior: Array
) -> Array:
    """`information_gain`, from whether two outcomes were seen, and the sum of `surprise_step`s."""
    weight, each = total.astype(float) + 1, jnp.array(1 / outcomes)
    dirichlet = (surprises + outcomes * _doubt(each) - _doubt(weight)) / weight
    noisy, new = chance_of_noise(total, varied, outcomes, prior), (1 - each) / weight
    # The entropy of the next outcome, less what is expected of it once the row is known.
    either = _binary_entropy(noisy * new) - noisy * _binary_entropy(new)
    return noisy * dirichlet + jnp.where(total > 0, either, (1 - noisy) * math.log(outcomes))


@jax.jit
def _information_gain(counts: Array, prior: Array) -> Array:
    each = jnp.array(1 / len(counts))
    surprises = (_doubt(counts.astype(float) + each) - _doubt(each)).sum()
    total, varied = counts.sum(dtype=counts.dtype), (counts > 0).sum() > 1
    return expected_gain(total, varied, surprises, len(counts), prior)


def information_gain(counts: Any, *, noisy: ArrayLike = 1.0) -> Array:
    """What the next observation is expected to tell about the true probabilities, in nats.

    The prior is a Dirichlet distribution with the weight of one observation.

    Args:
        noisy: The prior chance of that. Otherwise the row is deterministic.
    """
    prior = checks.scalars({"noisy": noisy}, {})["noisy"]
    if not checks.is_traced(prior) and prior > 1:
        raise ValueError(f"noisy is a chance, so it must be at most 1, got {prior}")
    return _information_gain(_as_counts(counts), prior)
