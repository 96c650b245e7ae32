"""Empowerment of tables: by counting, by merged sequences, or with fixed shapes under jit."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jempower import checks
from jempower.base import AnyArray, Result, join
from jempower.channels import discrete, stacked
from jempower.models.tabular import TabularMDP
from jempower.quantities import pruning, reach, tree, unmerged
from jempower.quantities.merging import Merger
from jempower.runtime import batching


class TabularLookahead:
    """A table, a horizon and a tolerance, checked and ready for states."""

    code = ""
    ceiling_advice = (
        "ln(number of sequences), where every sequence is told apart: raise the horizon"
    )
    chunk = 1024
    sequences = None  # Each state has its own.

    def __init__(self, model: TabularMDP, horizon: int, tol: Any, budget: Any) -> None:
        self.model, self.horizon = model, horizon
        self.tol = checks.tolerance(tol, discrete.DEFAULT_TOL)
        self.deterministic = model.transitions.width == 1 and (
            model.sensor is None or model.sensor.width == 1
        )
        self.budget = pruning.checked_budget(budget, model.num_actions, horizon)
        self.grain = reach.SOURCES if self.deterministic else batching.BLOCK
        if self.deterministic:  # It has no more distinct prefixes than states, so none need go.
            self.budget = None

    @functools.cached_property
    def _merger(self) -> Merger:
        return Merger(self.model, self.horizon, self.budget)

    @functools.cached_property
    def _graphs(self) -> tuple[Any, Any]:
        sensor = self.model.sensor
        return self.model.transitions.pattern(self.model.num_actions), sensor and sensor.pattern()

    def one(self, state: AnyArray) -> Result:
        """One state, traced or not. A concrete one gets a weight for each distinct outcome."""
        if checks.is_traced(self.model, state, self.tol):
            if self.budget:
                raise TypeError("a table is pruned on the host, so budget= cannot be traced")
            result = unmerged.solve(self.model, state, self.tol, self.horizon)
            sequences = tree.sequences(self.model.num_actions, self.horizon)
            return dataclasses.replace(result, sequences=jnp.asarray(sequences))
        with jax.core.eval_context():  # Nothing depends on a trace that may be under way.
            return jax.tree.map(lambda x: x[0], next(self._merged(state[None], weights=True)))

    def many(self, states: np.ndarray, weights: bool) -> tuple[Result, np.ndarray]:
        """Concrete states, and the greatest value that each could have had."""
        if self.deterministic and not weights:
            graph, sensor = self._graphs
            result = stacked.exact(
                np.log(reach.count_reached(graph, states, self.horizon, sensor)), self.tol
            )
        else:
            result = join(list(self._merged(states, weights)))
        return result, np.full(len(states), self.horizon * math.log(self.model.num_actions))

    def _merged(self, states: np.ndarray, weights: bool) -> Iterator[Result]:
        for frontier in self._merger.expand(states, history=weights):
            stack = stacked.Stack(frontier.matrix, frontier.starts)
            result = stack.capacities(self.tol)
            status = pruning.status_after(result.status, frontier.radii[stack.starts[:-1]], np)
            result = dataclasses.replace(result, status=status)
            if not weights:
                yield dataclasses.replace(result, distribution=None)
                continue
            places, heights = np.arange(stack.heights.max()), stack.heights[:, None]
            rows = stack.starts[:-1, None] + np.minimum(places, heights - 1)
            yield dataclasses.replace(
                result,
                distribution=result.distribution[rows] * (places < heights),
                sequences=self._merger.sequences(frontier)[rows],
            )

    def information(self, states: np.ndarray, policy: np.ndarray) -> Result:
        """Mutual information under chances for each action at every step, or for each sequence."""
        values = []
        if len(policy) == self.model.num_actions:
            for frontier in self._merger.expand(states, history=False, policy=policy):
                values.append(
                    stacked.Stack(frontier.matrix, frontier.starts).information(frontier.masses)
                )
        else:
            for state in states:
                frontier = next(self._merger.expand(state[None], history=True))
                masses = np.bincount(self._merger.rows_of_sequences(frontier), policy)
                values.append(stacked.Stack(frontier.matrix, frontier.starts).information(masses))
        return stacked.exact(np.concatenate(values), self.tol)

    def first_action_classes(self, state: np.ndarray) -> np.ndarray:
        """Equal labels for first actions whose outcomes are equal under every continuation."""
        return self._merger.first_action_classes(
            next(self._merger.expand(state[None], history=True))
        )
