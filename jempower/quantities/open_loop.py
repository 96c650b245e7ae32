"""Empowerment as Klyubin, Polani and Nehaniv define it, and the information of a given policy."""

from typing import Any

import equinox as eqx

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels.plans import Plan
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray, PyTree
from jempower.quantities import pruning
from jempower.quantities.boxed import Boxed
from jempower.quantities.gaussian import GaussianTree
from jempower.quantities.graph import Graph
from jempower.quantities.particles import Particles
from jempower.quantities.sequences import Sequences
from jempower.quantities.tabular import MergedTable


def _method(asked: Sequences, model: Model, state: PyTree, facts: Facts) -> Quantity:
    """The one place that asks what a model can do."""
    if model.tabular:
        if asked.plan is not None:
            raise ValueError("a plan is for Gaussian outcomes; a TabularMDP takes none")
        return MergedTable.of(asked, model)
    if model.boxed:
        return Boxed.of(asked, model, state, facts)
    if model.sensor_std is not None and not facts.draws:
        return GaussianTree.of(asked, model, state, facts)
    if asked.plan is not None:
        raise ValueError("a plan is for Gaussian outcomes; this model's are sampled or counted")
    if model.sensor_std is None:
        return Graph.of(asked, model, state, facts)
    return Particles.of(asked, model, state, facts)


class OpenLoop(Quantity):
    """The capacity from sequences of n actions, fixed in advance, to what is seen after them.

    max over p(a_1..a_n) of I(A_1..A_n; O_n | s). It is what `horizon=` asks for, of any model.

    Args:
        horizon: n.
        budget: For long horizons, the most prefixes to extend at each step: a lower bound.
        plan: How to integrate over Gaussian outcomes. By default it is chosen to meet `tol`.
    """

    horizon: int = eqx.field(static=True)
    budget: int | None = eqx.field(static=True)
    plan: Plan | None = eqx.field(static=True)

    label = "empowerment"  # type: ignore[assignment]

    def __init__(
        self, horizon: int = 3, budget: int | None = None, plan: Plan | None = None
    ) -> None:
        if not isinstance(plan, Plan | None):
            raise TypeError(f"plan must be a jempower.Plan, got {plan!r}")
        self.horizon, self.plan = checks.whole_number(horizon, "horizon"), plan
        self.budget = None if budget is None else checks.whole_number(budget, "budget")

    def method(self, model: Model, state: PyTree, facts: Facts) -> Quantity:
        budget = (
            self.budget
            if model.boxed
            else pruning.needed_budget(self.budget, model.num_actions, self.horizon)
        )
        return _method(Sequences(self.horizon, budget, self.plan), model, state, facts)


class Information(Quantity):
    """I(A_1..A_n; O_n | s), with a chance for each action at every step, or for each sequence."""

    policy: AnyArray
    horizon: int = eqx.field(static=True)

    label = "mutual information"  # type: ignore[assignment]

    def method(self, model: Model, state: Any, facts: Facts) -> Quantity:
        model.require_list("mutual_information")
        return _method(Sequences(self.horizon, policy=self.policy), model, state, facts)
