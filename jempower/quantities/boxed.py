"""Open-loop empowerment with continuous actions in a box."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels.plans import Plan
from jempower.numerics.programs import Facts
from jempower.quantities import box_search, tree
from jempower.quantities.box_search import Effort
from jempower.quantities.gaussian import GaussianTree
from jempower.quantities.sequences import Sequences
from jempower.results import Result, Status
from jempower.runtime.executor import Executor

MOST_INPUTS = 1024
# Weights below this belong to sequences that the search had not yet dropped.
NEGLIGIBLE = 1e-6
# For one observed dimension, for two, and for more.
EFFORTS = (
    (
        Effort(64, 6, Plan(lattice=(64,))),
        Effort(192, 16, Plan(lattice=(512,))),
        Effort(1024, 16, Plan(lattice=(4096,))),
    ),
    (
        Effort(192, 4, Plan(lattice=(96, 24))),
        Effort(384, 10, Plan(lattice=(128, 48))),
        Effort(1024, 16, Plan(lattice=(320, 128))),
    ),
    (Effort(256, 8, Plan(common=256)), Effort(1024, 12, Plan(common=512))),
)
# For outcomes that no other plan can cover.
ANYWHERE = Effort(1024, 6, Plan(points=8192))


class Boxed(Quantity):
    """A search picks sequences from the box, and they are then solved as a list would be."""

    listed: GaussianTree
    efforts: tuple[Effort, ...] = eqx.field(static=True)

    default_tol: ClassVar[float] = 0.01

    @classmethod
    def of(cls, asked: Sequences, model: Model, state: Array, facts: Facts) -> "Boxed":
        if asked.plan is not None or asked.budget is not None:
            raise ValueError("a Box of actions is searched, so it takes no plan and no budget")
        if (inputs := asked.horizon * model.actions[0].size) > MOST_INPUTS:
            raise checks.TooLargeError(
                f"a sequence has {inputs:,} numbers, and a Box can be searched in at most "
                f"{MOST_INPUTS:,}; shorten the horizon, use hold=, or linearise with power="
            )
        efforts = (*EFFORTS[min(model.observed_size(state), 3) - 1], ANYWHERE)
        if model.noisy:  # Noise blurs what a longer search would find.
            efforts = efforts[0], ANYWHERE._replace(rows=256, plan=Plan(points=4096))
        blank = jnp.zeros((efforts[0].rows, asked.horizon, *model.actions.shape[1:]))
        return cls(
            GaussianTree.of(dataclasses.replace(asked, listed=blank), model, state, facts), efforts
        )

    def describe(self) -> dict[str, Any]:
        return self.listed.describe()

    def sizes(self) -> tuple[int, int]:
        return 32, 1

    def plans(self, problem: tuple, tol: float) -> tuple[Effort, ...]:
        return self.efforts

    def _of_these(
        self, model: Model, state: Array, actions: Array, weights: Any = None
    ) -> GaussianTree:
        asked = dataclasses.replace(self.listed.asked, listed=actions, policy=weights)
        return GaussianTree.of(asked, model, state, self.listed.facts)

    def _noise(self, model: Model, state: Array) -> Array:
        """The deviations that the search takes every outcome to have."""
        variances = jnp.broadcast_to(model.sensor_std**2, self.listed.observed)
        if model.noisy:
            middle = model.box.at(jnp.zeros((self.listed.asked.horizon, *model.actions.shape[1:])))
            end = tree.follow(model, state, middle, gaussian=True)
            sensing = jax.jacfwd(model.observe)(end.state)
            variances += jnp.nan_to_num(
                (sensing[..., None] * end.covariance * sensing[:, None]).sum((1, 2))
            )
        return jnp.sqrt(variances)

    def solve(self, problem: tuple, plan: Effort, tol: Array, warm: None) -> tuple[Result, None]:
        (model, state, key), horizon = problem, self.listed.asked.horizon
        std = self._noise(model, state)
        found = box_search.search(model, state, key, horizon, plan, std, self.listed.images)
        method = self._of_these(model, state, box_search.as_actions(model, found.places, horizon))
        if model.noisy:
            executor = Executor(method, model, state, tol, key)
            result = executor.solve(executor.prepare(state), self.default_tol)
        else:
            sizes = dataclasses.replace(
                plan.plan, points=4 * plan.plan.points, common=2 * plan.plan.common
            )
            aim = jnp.minimum(tol / 2, 5e-4) if sizes.lattice else tol / 2
            result = method.solve(method.prepare(model, state, key), sizes, aim, None)[0]
        error, is_last = result.error + found.missed, plan == self.efforts[-1]
        solved = (result.error <= tol) | (result.status == Status.PLAN_TOO_SMALL)
        status = jnp.where((error <= tol) & (not model.noisy), Status.CONVERGED, Status.LOWER_BOUND)
        # The last plan before the one for anywhere is the most thorough, and so the final one.
        retry = found.too_coarse | jnp.isnan(error)
        retry |= (status == Status.LOWER_BOUND) & (plan not in self.efforts[-2:])
        status = jnp.where(
            solved, jnp.where(retry & (not is_last), Status.PLAN_TOO_SMALL, status), result.status
        )
        weights = result.distribution * (result.distribution > NEGLIGIBLE)
        # Under a trace, every plan's result must have one shape.
        spare = max(effort.rows for effort in self.efforts) - plan.rows
        sequences = jnp.pad(
            method.asked.listed, [(0, spare), *[(0, 0)] * model.actions.ndim], "edge"
        )
        weights = jnp.pad(weights / weights.sum(), (0, spare))
        return Result(result.value, error, status, weights, sequences, result.uncertainty), None

    def with_gradient(self, problem: tuple, result: Result, tol: Array, plans: tuple) -> Result:
        """The best sequences move with the state, but to first order that changes nothing."""
        method = self._of_these(problem[0], problem[1], result.sequences, result.distribution)
        listed = method.prepare(*problem)
        return method.with_gradient(listed, result, tol, method.plans(listed, self.default_tol))

    def lacks_gradient(self, problem: tuple, tol: Any) -> Any:
        return problem[0].noisy and problem[0].can_fail
