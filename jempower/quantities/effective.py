"""Effective empowerment of tables."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from jempower import checks
from jempower.base import Model, Quantity, brief
from jempower.channels import discrete, stacked
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray
from jempower.quantities import occupancy
from jempower.results import Result
from jempower.runtime.methods import OnHost

ENTRIES = 2**22


class Effective(Quantity):
    """I(A_0; S_K | s) under a given policy, where K >= 1 is geometric. For tables; exact.

    It is the effective empowerment of Myers, Ellis, Levine, Eysenbach and Dragan (2024). Nothing
    is maximised. With a sensor, the observation of S_K counts.

    Args:
        policy: The chances of the actions, as [state, action] or [action]. By default, uniform.
        discount: The chance that K goes on at each step.
    """

    policy: AnyArray
    discount: float = eqx.field(static=True)

    label = "effective empowerment"  # type: ignore[assignment]

    def __init__(self, policy: Any = None, discount: float = 0.9) -> None:
        self.policy = None if policy is None else checks.as_floats(policy, "policy").copy()
        self.discount = occupancy.as_discount(discount)

    def method(self, model: Model, state: Any, facts: Facts) -> Quantity:
        occupancy.require_table(model, "Effective")
        shape = model.num_states, model.num_actions
        policy = np.full(shape[1], 1 / shape[1]) if self.policy is None else self.policy
        if checks.is_traced(policy):
            raise TypeError("Effective is computed on the host, so its policy cannot be traced")
        if policy.shape not in (shape, shape[1:]):
            raise ValueError(f"policy must have shape {shape} or {shape[1:]}, got {policy.shape}")
        policy = np.broadcast_to(policy, shape)
        if not (good := checks.are_distributions(policy)).all():
            fault = checks.describe_row(policy[good.argmin()])
            raise ValueError(f"policy[{good.argmin()}] must be a distribution, but it {fault}")
        policy = policy / policy.sum(1, keepdims=True)
        factors = functools.cache(lambda: occupancy.discounted(model, policy, self.discount))
        return _Exact(self, policy, factors)


class _Exact(OnHost):
    asked: Effective
    policy: AnyArray
    factors: Any = eqx.field(static=True)

    default_tol: ClassVar[float] = discrete.DEFAULT_TOL
    grain: ClassVar[int] = 32

    def sizes(self) -> tuple[int, int]:
        return max(ENTRIES // self.policy.size, 1), 1

    def describe(self) -> dict[str, Any]:
        return {"discount": self.asked.discount, "policy": brief(self.asked.policy)}

    def solve_batch(self, model: Any, states: Any, key: Any, tol: Any, weights: bool) -> Result:
        from scipy import special

        pairs = (states[:, None] * model.num_actions + model.actions).ravel()
        first = model.transitions.matrix()[pairs].toarray()
        rows = (1 - self.asked.discount) * self.factors().solve(first.T, "T").T.clip(0)
        rows = rows if model.sensor is None else rows @ model.sensor.matrix()
        rows, chances = (
            rows.reshape(len(states), model.num_actions, -1),
            self.policy[states, :, None],
        )
        joint = chances * rows
        values = special.rel_entr(joint, chances * joint.sum(1, keepdims=True)).sum((1, 2))
        return stacked.exact(values.clip(0), tol)
