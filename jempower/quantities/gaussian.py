"""Open-loop empowerment where each sequence ends in one Gaussian."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import checks
from jempower.base import InFloat64, Model, Quantity
from jempower.channels import mixture as mixtures
from jempower.channels import own_noise, plans
from jempower.channels.mixture import Mixture
from jempower.channels.planned import GaussianChannel
from jempower.channels.plans import Plan
from jempower.channels.problem import Context, Problem
from jempower.models import propagation
from jempower.numerics.linalg import cholesky
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray, PyTree, replaced
from jempower.quantities import pruning, rounding, tree
from jempower.quantities.particles import Particles
from jempower.quantities.sequences import Sequences
from jempower.results import Status
from jempower.runtime import kernels

# The bias for each share of the variance that came about nonlinearly, and for its root. These
# covered the true bias of random systems in one and two dimensions.
CURVATURE, SKEW = 2.0, 0.25
# Where a learned model's ignorance adds more nats than this, samples tell no more than moments.
UNKNOWN = 0.5


def _observe(model: Model, leaves: tree.Node) -> tuple[Array, Array | None, Array | None]:
    """The observations' means, their covariances before the sensor's noise, and the share of
    each that came about nonlinearly."""
    if leaves.covariance is None:
        return rounding.observed(model, leaves), None, None
    shares = (0 * leaves.excess if model.learned else leaves.excess).max(1)  # type: ignore[operator,union-attr]
    if model.sensor is None:
        return leaves.state, leaves.covariance, shares
    periods = model.observed_periods
    through = functools.partial(propagation.through, model.observe, periods=periods, unwraps=True)
    seen, curved = jax.vmap(through)(leaves.state, leaves.covariance)
    own = curved / (seen.covariance.diagonal(0, 1, 2) + 1e-30)
    return seen.mean, seen.covariance, shares + own.max(1) * (not model.learned)


def _bias(leaves: tree.Node, covariances: Array, shares: Array, std: Array) -> Array:
    """About how far, in nats, Gaussians can be from the true outcomes' capacity.

    For z + a z^2, whose curved share of the variance is s, the divergence from a Gaussian is 1.5 s.
    Its skew, of the order of sqrt(s), also moves its tails toward other outcomes or away from them.
    """

    def rms(each: Array) -> Array:
        alive = ~leaves.failed
        return jnp.sqrt(jnp.where(alive, each**2, 0).sum() / jnp.maximum(alive.sum(), 1))

    variances = covariances.diagonal(0, 1, 2)
    own = (variances / (variances + std**2)).max(1)  # The sensor's noise is Gaussian.
    bias = jnp.maximum(CURVATURE * rms(shares * own), SKEW * rms(jnp.sqrt(shares * own**3)))
    return lax.stop_gradient(jnp.where(leaves.marginal.any(), jnp.inf, bias))


def with_own_noise(
    model: Model, seen: Array, covariances: Array, std: Array, active: Array
) -> Mixture:
    periods = model.observed_periods or (None,) * len(std)
    order = np.argsort([bool(period) for period in periods], kind="stable")
    factors = cholesky((covariances + jnp.diag(std**2))[:, order][:, :, order])
    # Where a covariance dwarfs the sensor's noise, rounding can lose that noise from the factor.
    diagonal = jnp.maximum(factors.diagonal(0, 1, 2), std[order])
    factors = jnp.where(np.eye(len(std), dtype=bool), diagonal[:, None], factors)
    return mixtures.with_own_noise(seen[:, order], factors, active, [periods[k] for k in order])


def _uncertainty(
    model: Model, leaves: tree.Node, covariances: Array, std: Array, steps: int
) -> Array:
    """The mean entropy that the model's ignorance adds to an outcome."""
    assert leaves.excess is not None
    chance = 0 if model.process_std is None else steps * model.process_std**2
    scales = (
        1 / jnp.pad(std, (0, leaves.excess.shape[1] - len(std)), "minimum") ** 2
        if model.sees_state
        else 1.0
    )
    unknown, both = (((leaves.excess + x) * scales).sum(1) for x in (0, chance))
    shares = unknown / jnp.maximum(both, 1e-30)
    whole, rest = (
        own_noise.log_volumes(cholesky(x / jnp.outer(std, std) + jnp.eye(len(std))))
        for x in (covariances, (1 - shares[:, None, None]) * covariances)
    )
    added = jnp.where(leaves.failed, 0, jnp.nan_to_num(whole - rest, nan=20, neginf=20))
    return added.sum() / jnp.maximum((~leaves.failed).sum(), 1)


class GaussianTree(GaussianChannel):
    """The leaves of the tree of sequences, as a channel with Gaussian outcomes."""

    asked: Sequences
    facts: Facts = eqx.field(static=True)
    actions: int = eqx.field(static=True)
    numbers: int = eqx.field(static=True)  # in a node
    observed: int = eqx.field(static=True)
    images: int = eqx.field(static=True)
    propagates: bool = eqx.field(static=True)
    sampled: Quantity | None  # for the states at which Gaussians will not do
    usual_tol: float = eqx.field(static=True)

    @property
    def ceiling_advice(self) -> str:  # type: ignore[override]
        return (self.asked.policy is None) * (
            "ln(number of distinct outcomes), where the map only counts outcomes: raise "
            "sensor_std, or add actions"
        )

    @classmethod
    def of(cls, asked: Sequences, model: Model, state: PyTree, facts: Facts) -> "GaussianTree":
        dims, observed = tree.size_of(state), model.observed_size(state)
        numbers = dims * (dims + 2) if model.noisy else dims
        if asked.are_all:
            tree.count_sequences(model.num_actions, asked.horizon, numbers)
        periods, images = model.observed_periods, 0
        if any(periods) and checks.is_traced(model.sensor_std):
            images = 1  # Enough for noise of up to a quarter turn. Past it, the error grows.
        elif any(periods):
            images = mixtures.images_needed(np.broadcast_to(model.sensor_std, observed), periods)
        sampled, tol = None, plans.default_tol(observed)
        if model.noisy and (not model.learned or model.can_fail or model.has_limits):
            sampled = Particles.of(asked, model, state, facts)
            tol = tol if model.learned else sampled.default_tol
        return cls(
            asked, facts, model.num_actions, numbers, observed, images, model.noisy, sampled, tol
        )

    @property
    def plan(self) -> Plan | None:  # type: ignore[override]
        return self.asked.plan

    @property
    def default_tol(self) -> float:  # type: ignore[override]
        return self.usual_tol

    @property
    def fallback(self) -> Quantity | None:
        return self.sampled

    def lacks_gradient(self, problem: Problem, tol: Any) -> Any:
        if problem.context.bias is None:
            return False
        return jnp.isinf(problem.context.bias) | (self.defers(problem, tol) & self.facts.jumps)

    @property
    def measures_rounding(self) -> bool:  # type: ignore[override]
        return not self.propagates

    @property
    def count(self) -> int:
        return self.asked.count(self.actions)

    @property
    def sequences(self) -> AnyArray:
        return tree.sequences(self.actions, self.asked.horizon) if self.asked.are_all else None

    def describe(self) -> dict[str, Any]:
        return self.asked.describe()

    def sizes(self) -> tuple[int, int]:
        """Chunks hide the cost of a call, and rollouts go in groups that stay in the cache."""
        size = max(self.count, 128) * max(self.numbers // 4, 1)
        size *= -(-self.asked.horizon // 16) if self.asked.budget else 1
        chunk = max(2**16 // size, 1)
        # A lane costs a single state as much as it costs a map, so large steps get few.
        lanes = 2**11 // (size * max(self.facts.width // 16, self.facts.factorises * 8, 1))
        return chunk // 32 * 32 or chunk, max(lanes, 1)

    def prepare(self, model: Model, state: PyTree, key: Array) -> Problem:
        return self.prepare_exactly(model, state, key, None)

    def prepare_exactly(
        self, model: Model, state: PyTree, key: Array, wide: InFloat64 | None
    ) -> Problem:
        mixture, context = self.outcomes(model, state, wide)
        policy = self.asked.policy_of_sequences(self.actions)
        merge = self.plan is not None and self.plan.room(self.count) < self.count
        return Problem.of(mixture, context, merge, policy)

    def outcomes(
        self, model: Model, state: PyTree, wide: InFloat64 | None = None
    ) -> tuple[Mixture, Context]:
        """What can be seen after each sequence, or after those that a budget of prefixes keeps."""
        horizon, budget = self.asked.horizon, self.asked.budget
        if (kept := self.asked.listed) is not None:
            follow = functools.partial(tree.follow, model, state, gaussian=self.propagates)
            leaves, met = jax.vmap(follow)(kept), 0
        elif budget is None:
            leaves, kept, met = tree.expand(model, state, horizon, self.propagates), None, 0
        else:
            leaves, kept, radius = pruning.expand(model, state, horizon, budget, self.propagates)
            met = pruning.status_within(radius)
        seen, covariances, shares = _observe(model, leaves)
        noise = jnp.asarray(model.sensor_std, seen.dtype)
        valid = ~jnp.isnan(tree.vector(state)).any() & ((noise > 0) & jnp.isfinite(noise)).all()
        std = jnp.broadcast_to(jnp.where(valid, noise, 1), seen.shape[1:])
        finite = (jnp.abs(seen / std) < mixtures.FARTHEST).all(1)
        finite &= ~jnp.isnan(jax.vmap(tree.vector)(leaves.state)).any(1)
        if covariances is not None:
            finite &= (covariances.diagonal(0, 1, 2) ** 0.5 < mixtures.FARTHEST * std).all(1)
        diverged = (~finite & ~leaves.failed).any()
        active = ~leaves.failed & valid & ~diverged
        means, uncertainty, bias = jnp.where(active[:, None], seen, 0), None, None
        if covariances is None:
            periods = model.observed_periods
            mixture = mixtures.with_shared_noise(means, std, active, periods, self.images)
        else:
            covariances = jnp.where(active[:, None, None], covariances, 0)
            mixture = with_own_noise(model, means, covariances, std, active)
            if self.fallback is not None:
                bias = jnp.where(valid & ~diverged, _bias(leaves, covariances, shares, std), 0)  # type: ignore[arg-type]
            if model.learned:
                steps = horizon * model.hold
                added = _uncertainty(model, leaves, covariances, std, steps)
                uncertainty = lax.stop_gradient(model.doubt(added, state, leaves.state, active))
                if bias is not None:
                    bias = jnp.where(added > UNKNOWN, 0, bias)
        roundoff = self._roundoff(
            *lax.stop_gradient((model, state, leaves, seen, mixture.roundoff)), kept, wide
        )
        context = Context(
            failure=jnp.where(leaves.failed.any(), jnp.argmax(leaves.failed), -1),
            fault=jnp.where(valid, diverged * Status.DIVERGED, Status.INVALID_INPUT),
            met=met,
            uncertainty=uncertainty,
            sequences=kept,
            bias=bias,
        )
        return replaced(mixture, roundoff=roundoff), context

    def _roundoff(
        self,
        model: Model,
        state: PyTree,
        leaves: tree.Node,
        seen: Array,
        once: Array,
        kept: Array | None,
        wide: InFloat64 | None,
    ) -> Array:
        """How far rounding may have moved an outcome, given how far one rounding of it does."""
        horizon, rows = self.asked.horizon, rounding.probes(self.count)
        if wide and self.facts.jumps:  # Any one sequence may have taken the wrong branch.
            rows = np.arange(self.count)
        sequences = (self.sequences if kept is None else kept)[rows]
        some = jax.tree.map(lambda x: x[rows], leaves)
        if wide and not self.propagates:
            measure: Callable = rounding.in_float64
            if self.facts.jumps and kept is None:
                measure, sequences = (
                    lambda *xs: rounding.in_float64(*xs[:4], sequences=horizon),  # type: ignore[misc]
                    None,
                )
            found = jnp.maximum(once, wide(measure, seen[rows], some.failed, sequences))
        else:
            once = jnp.maximum(
                once, rounding.through_sensor(model, some, rounding.observed(model, some))
            )
            once *= np.finfo("f").eps / jnp.finfo(once.dtype).eps if self.facts.casts_down else 1
            # Every step can round the same way, by half a unit.
            found = once * (1 + horizon * model.hold * self.facts.substeps) / 2
            if not self.propagates:  # Noise is amplified just as much as rounding.
                chaos = rounding.amplified(model, state, seen[rows], some.failed, sequences)
                found = jnp.maximum(found, chaos)
        return jnp.where(leaves.marginal.any() & (not self.propagates), 1e30, found).astype(
            once.dtype
        )

    def first_action_classes(self, model: Model, state: PyTree, within: float) -> np.ndarray:
        """Equal labels for first actions whose outcomes are `within` so many deviations."""
        mixture, context = jax.device_get(kernels.kernel(GaussianTree.outcomes)(self, model, state))
        if context.fault != Status.CONVERGED:
            raise ValueError(Status(int(context.fault)).message)
        labels = np.full(self.actions, -1)
        means = mixture.means.reshape(mixture.dims, len(labels), -1)
        alive = mixture.active.reshape(len(labels), -1)
        if not mixture.shared:  # Noise that differs tells outcomes apart too.
            factors = np.moveaxis(mixture.factors.reshape(*alive.shape, -1), -1, 0)
        while (labels < 0).any():
            leader = np.argmax(labels < 0)
            offsets = np.array([mixture.along(k, x - x[leader]) for k, x in enumerate(means)])
            if not mixture.shared:
                offsets = np.concatenate([offsets, factors - factors[:, leader, None]])
            alike = (np.linalg.norm(offsets, axis=0) <= within) & (alive == alive[leader])
            labels[(labels < 0) & alike.all(1)] = leader
        return labels
