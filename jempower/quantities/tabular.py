"""Open-loop empowerment of tables: by counting, by merged sequences, or with fixed shapes."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from jempower.base import Model, Quantity
from jempower.channels import discrete, stacked
from jempower.numerics.pytrees import replaced
from jempower.quantities import pruning, reach
from jempower.quantities.merging import Merger
from jempower.quantities.sequences import Sequences
from jempower.quantities.unmerged import UnmergedTable
from jempower.results import Result, Status, join
from jempower.runtime import batching
from jempower.runtime.methods import OnHost


class MergedTable(OnHost):
    """Sequences with the same distribution over states are merged at every step."""

    asked: Sequences
    merger: Merger = eqx.field(static=True)

    default_tol: ClassVar[float] = discrete.DEFAULT_TOL
    ceiling_advice: ClassVar[str] = (
        "ln(number of sequences), where every sequence is told apart: raise the horizon"
    )

    @classmethod
    def of(cls, asked: Sequences, model: Any) -> "MergedTable":
        if model.deterministic:  # It has no more distinct prefixes than states, so none need go.
            asked = replaced(asked, budget=None)
        return cls(asked, Merger(model, asked.horizon, asked.budget))

    @property
    def grain(self) -> int:  # type: ignore[override]
        return reach.SOURCES if self.merger.model.deterministic else batching.BLOCK

    def sizes(self) -> tuple[int, int]:
        return 1024, 1

    def describe(self) -> dict[str, Any]:
        return self.asked.describe()

    def traceable(self, model: Model, state: Any) -> Quantity:
        if self.asked.budget:
            raise TypeError("a table is pruned on the host, so budget= cannot be traced")
        return UnmergedTable.of(self.asked, model, state)

    def solve_batch(self, model: Any, states: Any, key: Any, tol: Any, weights: bool) -> Result:
        if self.asked.policy is not None:
            return stacked.exact(np.concatenate(list(self._information(states))), tol)
        if model.deterministic and not weights:
            counts = reach.count_reached(*self.merger.graphs, states, self.asked.horizon)
            result = stacked.exact(np.log(counts), tol)
        else:
            result = join(list(self._capacities(states, tol, weights)))
        ceiling = np.full(len(states), self.asked.horizon * math.log(model.num_actions))
        return replaced(result, ceiling=ceiling)

    def _capacities(self, states: np.ndarray, tol: Any, weights: bool) -> Iterator[Result]:
        for frontier in self.merger.expand(states, history=weights):
            stack = stacked.Stack(frontier.matrix, frontier.starts)
            result = stack.capacities(tol)
            met = result.status == Status.CONVERGED
            result.status[met] = pruning.status_within(frontier.radii[stack.starts[:-1]], np)[met]
            if not weights:
                yield replaced(result, distribution=None)
                continue
            places, heights = np.arange(stack.heights.max()), stack.heights[:, None]
            rows = stack.starts[:-1, None] + np.minimum(places, heights - 1)
            yield replaced(
                result,
                distribution=result.distribution[rows] * (places < heights),
                sequences=self.merger.sequences(frontier)[rows],
            )

    def _information(self, states: np.ndarray) -> Iterator[np.ndarray]:
        policy, merger = self.asked.policy, self.merger
        if len(policy) == merger.actions:
            for frontier in merger.expand(states, history=False, policy=policy):
                yield stacked.Stack(frontier.matrix, frontier.starts).information(frontier.masses)
            return
        for state in states:
            frontier = next(merger.expand(state[None], history=True))
            masses = np.bincount(merger.rows_of_sequences(frontier), policy)
            yield stacked.Stack(frontier.matrix, frontier.starts).information(masses)

    def first_action_classes(self, model: Model, state: np.ndarray, within: float) -> np.ndarray:
        """Equal labels for first actions whose outcomes are equal under every continuation."""
        return self.merger.first_action_classes(next(self.merger.expand(state[None], history=True)))
