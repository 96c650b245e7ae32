"""Jung and Polani's algorithm: Blahut-Arimoto on samples drawn for each action."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jempower.channels import solver
from jempower.channels.mixture import Mixture
from jempower.channels.pooled import log_densities
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.xla import dot
from jempower.results import Result

# The publication gives no settings. These are jempower's.
SAMPLES, LEAST_CHANGE, MAX_ITERATIONS = 200, 1e-5, 150


class Sampled(NamedTuple):
    """Every action's density at every action's samples. It is no true channel."""

    densities: Float[Array, "action source_and_sample"]
    own_log_densities: Float[Array, "source sample"]

    def log_ratios(self, weights: Array) -> Float[Array, "source sample"]:
        log_mixture = safe_log(dot(weights, self.densities))
        return self.own_log_densities - log_mixture.reshape(len(weights), -1)

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        return self.log_ratios(weights).mean(1)


def solve(mixture: Mixture, key: Array, tol: Array, samples: int = SAMPLES) -> Result:
    """The published estimate, which is biased upward: it optimises against its own samples."""
    rows = mixture.rows
    points = jax.random.normal(key, (mixture.dims, rows * samples), mixture.means.dtype)
    logs = log_densities(mixture, jnp.arange(rows).repeat(samples), points, 1.0)[0]
    channel = Sampled(jnp.exp(logs), jnp.diagonal(logs.reshape(rows, rows, samples)).T)
    bounds = solver.blahut_arimoto(
        channel,
        mixture.active.astype(points.dtype),
        gap=LEAST_CHANGE,
        max_iterations=MAX_ITERATIONS,
        accelerate=False,
    )
    weights = bounds.distribution
    standard_errors = channel.log_ratios(weights).std(1, ddof=1) / samples**0.5
    scatter, bias = jnp.linalg.norm(weights * standard_errors), dot(weights, standard_errors) / 2
    return solver.conclude(
        bounds, tol, integration=3 * scatter + bias, rounding=mixture.roundoff / 2
    )
