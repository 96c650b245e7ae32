"""The public call for channels with Gaussian outcomes."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.channels import mixture as mixtures
from jempower.channels import monte_carlo, plans
from jempower.channels.mixture import Mixture
from jempower.channels.planned import GaussianChannel
from jempower.channels.plans import Plan
from jempower.channels.problem import Context, Problem
from jempower.numerics.linalg import invert_triangular
from jempower.numerics.pytrees import AnyArray, replaced
from jempower.numerics.xla import dot
from jempower.results import Result, Status, invalidate
from jempower.runtime import kernels
from jempower.runtime.executor import Executor
from jempower.shortfalls import shortfalls, warn_once

# Gaussians this many deviations apart overlap by under 1e-14.
APART = 16.0


def _asymmetric(covariances: AnyArray) -> AnyArray:
    """For each matrix, whether it differs from its transpose by more than rounding."""
    scale = abs(covariances.diagonal(0, -2, -1)) ** 0.5
    excess = abs(covariances - covariances.mT) > 1e-4 * scale[..., None] * scale[..., None, :]
    return excess.any((-2, -1))


def _host_factors(covariances: np.ndarray) -> np.ndarray:
    """Cholesky factors in float64, or an error that names the faulty matrix."""
    checks.require_finite(covariances, "covariances")
    if (bad := _asymmetric(covariances)).any():
        raise ValueError(f"covariances{checks.first_index(bad)} is not symmetric")
    try:
        return np.linalg.cholesky(covariances)
    except np.linalg.LinAlgError:
        least = np.linalg.eigvalsh(covariances)[..., 0]
        raise ValueError(
            f"covariances{checks.first_index(least == least.min())} is not positive definite: "
            f"its least eigenvalue is {least.min():.3g}. Noise must be positive in every direction"
        ) from None


def _close_gaps(means: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Centre the means, and shorten the empty stretches on each axis, which change nothing."""
    order = np.argsort(means, axis=0)
    gaps = np.diff(np.take_along_axis(means, order, 0), axis=0, prepend=means.min(0)[None])
    closed = np.empty_like(means)
    np.put_along_axis(closed, order, np.minimum(gaps, APART * std).cumsum(0), 0)
    return closed - closed.mean(0)


def _condition(means: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """An equivalent problem that float32 holds well, made in float64. No factors: unit noise."""
    factors = factors.reshape(-1, *factors.shape[-2:])
    scale = np.abs(factors).max(2)
    # Each covariance gets an equal say in the typical shape, whatever its size.
    shapes = factors / np.exp(np.log(scale).mean(1))[:, None, None]
    shared = (factors == factors[0]).all()
    typical = factors[0] if shared else np.linalg.cholesky((shapes @ shapes.mT).mean(0))
    whiten = np.linalg.inv(typical)
    means, factors = (means - means[0]) @ whiten.T, np.tril(whiten @ factors)
    means = _close_gaps(means, np.linalg.norm(factors, axis=2).max(0))
    if shared:
        return means, None
    size = np.exp(np.log(factors.diagonal(0, 1, 2)).mean())
    return means / size, factors / size


def _mixture(means: Array, factors: Array | None, count: Array) -> tuple[Mixture, Array]:
    """The mixture of the first `count` rows, and whether they are valid. If not, a stand-in."""
    active, dims = jnp.arange(len(means)) < count, means.shape[1]
    if factors is not None and factors.ndim == 2:
        means = dot(means, invert_triangular(factors).T)
        factors = None
    valid = (jnp.abs(means) < mixtures.FARTHEST).all()
    if factors is None:
        means = jnp.where(valid, means, 0)
        return mixtures.with_shared_noise(means, jnp.ones(dims), active), valid
    valid &= jnp.isfinite(factors).all() & (factors.diagonal(0, 1, 2) > 0).all()
    means, factors = jnp.where(valid, means, 0), jnp.where(valid, factors, jnp.eye(dims))
    return mixtures.with_own_noise(means, factors, active), valid


class Capacity(GaussianChannel):
    """Its state is the arguments of `_mixture`, and it has no model."""

    given: Plan | None = eqx.field(static=True)
    policy: AnyArray = None

    @property
    def plan(self) -> Plan | None:
        return self.given

    def sizes(self) -> tuple[int, int]:
        return 1, 1

    def prepare(self, model: Any, state: tuple, key: Array) -> Problem:
        mixture, valid = _mixture(*state)
        return Problem.of(mixture, Context(fault=~valid * Status.INVALID_INPUT), True, self.policy)


@kernels.kernel
def _monte_carlo(state: tuple, key: Array, tol: Array, *, samples: int) -> Result:
    mixture, valid = _mixture(*state)
    result = monte_carlo.solve(mixture, key, tol, samples)
    return invalidate(result, ~(valid & (tol > 0)), Status.INVALID_INPUT)


def _check_shapes(means: AnyArray, covariances: AnyArray) -> None:
    if means.ndim != 2 or not means.size:
        hint = "; for one dimension, use means[:, None]" if means.ndim == 1 else ""
        raise ValueError(f"means must have shape [action, dim], got shape {means.shape}{hint}")
    rows, dims = means.shape
    if covariances.shape not in ((rows, dims, dims), (dims, dims)):
        raise ValueError(
            f"covariances must have shape {(rows, dims, dims)}, or {(dims, dims)} if shared, "
            f"got shape {covariances.shape}"
        )


def _sampled(state: tuple, key: Array, tol: ArrayLike | None, samples: int) -> Result:
    entries = len(state[0]) ** 2 * checks.whole_number(samples, "samples", 2)
    way_out = "use fewer samples, or the default method"
    checks.require_room(entries, "the samples' densities", way_out, 4 * checks.MAX_ENTRIES)
    return _monte_carlo(state, key, checks.tolerance(tol, 1e30), samples=samples)


def gaussian_mixture_capacity(
    means: Any,
    covariances: Any,
    *,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    method: Literal["auto", "monte_carlo"] = "auto",
    key: Array | None = None,
    samples: int = monte_carlo.SAMPLES,
) -> Result:
    """The capacity, in nats, of a channel in which each action gives a Gaussian outcome.

    Works under jit, vmap and grad. There, bad input gives NaN and a status, not an error.

    Args:
        means: Of shape [action, dim].
        covariances: Of shape [action, dim, dim], or [dim, dim] if all are equal. Under jit,
            only the second form can take the fast path for shared noise.
        tol: The error asked for. By default 1e-3 in one and two dimensions, and 5e-3 above.
        plan: How to integrate. By default it is chosen to meet `tol`.
        method: "monte_carlo" is Jung and Polani's algorithm, for comparison. Its error follows
            from `samples`: `tol` only sets the status, and has no default.
        key: A `jax.random` key, for the Monte Carlo method.
        samples: For each action, for the Monte Carlo method.
    """
    if method not in ("auto", "monte_carlo"):
        raise ValueError(f"method must be 'auto' or 'monte_carlo', got {method!r}")
    if (plan if method == "monte_carlo" else key) is not None:
        raise ValueError("key= goes with method='monte_carlo', and plan= with method='auto'")
    if method == "monte_carlo" and key is None:
        raise ValueError("method='monte_carlo' needs a key, such as key=jax.random.key(0)")
    return solve(means, covariances, tol, plan, key, samples)


def solve(
    means: Any,
    covariances: Any,
    tol: ArrayLike | None,
    plan: Plan | None = None,
    key: Array | None = None,
    samples: int = 0,
    policy: AnyArray = None,
) -> Result:
    """The capacity, by the Monte Carlo method if there is a key; or the information of a policy."""
    means, covariances = (
        checks.as_floats(means, "means"),
        checks.as_floats(covariances, "covariances"),
    )
    _check_shapes(means, covariances)
    checks.require_finite(means, "means")
    count = len(means)
    if checks.is_traced(covariances):
        factors = jnp.linalg.cholesky(covariances)
        factors = jnp.where(_asymmetric(covariances).any(), jnp.nan, factors)
    else:
        factors = _host_factors(covariances)
        if not checks.is_traced(means):
            means, factors = _condition(means, factors)
            if key is None:  # Padded, so that channels of similar sizes share their kernels.
                rows = np.arange(plans.rows_for(count)) % count
                means, factors = means[rows], None if factors is None else factors[rows]
        elif factors.ndim == 3 and (factors == factors[0]).all():
            factors = factors[0]
    state = means, factors, np.int32(count)
    if key is not None:
        result = _sampled(state, key, tol, samples)
    else:
        tol = plans.default_tol(means.shape[1]) if tol is None else tol
        if policy is not None:
            policy = (jnp if checks.is_traced(policy) else np).pad(policy, (0, len(means) - count))
        result = Executor.reused(Capacity(plan, policy), None, state, tol, 0).one(state)
    if not checks.is_traced(result):
        if result.status == Status.TOO_LARGE:
            raise checks.TooLargeError(
                f"{count:,} distinct Gaussians in {means.shape[1]} dimensions are too many to "
                f"compare in memory (about {plans.MOST_POOLED_ROWS:,} fit); use fewer"
            )
        if result.status == Status.INVALID_INPUT:
            raise ValueError("the covariances' scales differ by more than floating point can hold")
        warn_once(shortfalls(result))
    return replaced(result, distribution=result.distribution[:count])
