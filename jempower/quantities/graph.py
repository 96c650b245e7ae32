"""Open-loop empowerment of a world with discrete outcomes, by the table of the states near a start.

Each distinct state is stepped once under each action or, if the step is random, sampled. The
samples then serve every sequence and every start that passes through that state.
"""

import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels import discrete, sampled
from jempower.channels.sampled import GROUPS
from jempower.numerics import hashing
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import PyTree
from jempower.quantities import pruning, tree
from jempower.quantities.particles import Particles
from jempower.quantities.sequences import Sequences
from jempower.quantities.survey import Overflow, Survey
from jempower.quantities.tabular import MergedTable
from jempower.results import Result, Status, invalidate, join
from jempower.runtime.executor import put
from jempower.runtime.methods import OnHost

MOST_SAMPLES = 2**26
# The numbers that may be sampled for one start.
MOST_WORK = 2**32
# A random world with more numbers in a state, or more states for each sequence, seldom repeats any.
LARGE_STATE, STATES_FOR_EACH = 2**11, 8
# Under a trace, the distinct states that a level has room for by default.
ROOM = 1024


class Graph(OnHost):
    """Exact, if the step ignores its key."""

    asked: Sequences
    facts: Facts = eqx.field(static=True)
    sampled: Particles | None  # for a random world whose states are too many to list

    grain: ClassVar[int] = 1024  # A whole chunk, since its starts share their samples.
    ceiling_advice: ClassVar[str] = MergedTable.ceiling_advice + ", or give a sensor"

    @classmethod
    def of(cls, asked: Sequences, model: Model, state: PyTree, facts: Facts) -> Quantity:
        if facts.draws and tree.size_of(state) > LARGE_STATE:
            return Particles.of(asked, model, state, facts)
        try:
            return cls(
                asked, facts, Particles.of(asked, model, state, facts) if facts.draws else None
            )
        except checks.TooLargeError:  # Merged, the sequences may yet be few.
            return cls(asked, facts, None)

    @property
    def default_tol(self) -> float:  # type: ignore[override]
        return sampled.DEFAULT_TOL if self.facts.draws else discrete.DEFAULT_TOL

    @property
    def fallback(self) -> Quantity | None:
        return self.sampled

    def sizes(self) -> tuple[int, int]:
        return self.grain, 1

    def describe(self) -> dict[str, Any]:
        return self.asked.describe()

    def traceable(self, model: Model, state: PyTree) -> Quantity:
        if self.facts.draws:
            return Particles.of(self.asked, model, state, self.facts)
        budget = self.asked.budget or pruning.needed_budget(
            ROOM, model.num_actions, self.asked.horizon
        )
        if self.asked.policy is not None or not budget:
            tree.count_sequences(model.num_actions, self.asked.horizon, tree.size_of(state))
            budget = None
        return Counted(dataclasses.replace(self.asked, budget=budget), model.num_actions)

    def solve_batch(
        self, model: Model, states: PyTree, key: Any, tol: Any, weights: bool
    ) -> Result:
        count = len(jax.tree.leaves(states)[0])
        blanks = np.full((2, count), np.nan, checks.working_dtype())
        result = Result(blanks[0], blanks[1], np.full(count, Status.PLAN_TOO_SMALL, np.int8))
        sequences = model.num_actions ** min(self.asked.horizon, 32)
        room = count * max(STATES_FOR_EACH * sequences, 256) if self.sampled else math.inf
        try:
            survey = Survey(model, states, key if self.facts.draws else None, room)
            first = sampled.first_count(tol, np) * (128 if survey.draws else 1)
            wanted = np.full(count, max(first, survey.block) if self.facts.draws else 1)
            while wanted.any():
                samples = wanted[wanted > 0].min()
                members = np.flatnonzero(wanted == samples)
                found, wanted[members] = self._round(survey, members, samples, tol, weights)
                result = put(result, members, found)
        except Overflow as overflow:
            if self.sampled is not None:
                result.status[result.status == Status.SAMPLE_LIMIT] = Status.PLAN_TOO_SMALL
            elif count == 1:
                raise checks.TooLargeError(
                    f"at horizon {self.asked.horizon}, {overflow}. Shorten the horizon, or leave "
                    "out of the state what does not matter, such as a clock or a score"
                ) from None
            else:
                del survey
                halves = slice(count // 2), slice(count // 2, None)
                parts = (jax.tree.map(lambda x, half=half: x[half], states) for half in halves)
                return join([self.solve_batch(model, part, key, tol, weights) for part in parts])
        return result

    def _round(
        self, survey: Survey, members: np.ndarray, samples: int, tol: Any, weights: bool
    ) -> tuple[Result, Any]:
        """The results by so many samples, and how many each should be given next, or 0."""
        starts, horizon = survey.starts[members], self.asked.horizon
        survey.extend(starts, horizon, samples)

        def solve(groups: int, tol: Any, weights: bool) -> Result:
            table = survey.table(groups)
            states = (starts + survey.count * np.arange(groups)[:, None]).ravel()
            return MergedTable.of(self.asked, table).solve_batch(table, states, None, tol, weights)

        result, wanted = solve(1, tol / 10 if self.facts.draws else tol, weights), 0
        if self.facts.draws:
            each = result.value[None].repeat(GROUPS, 0)
            if not survey.is_certain:
                each = solve(GROUPS, tol / 5, False).value.reshape(GROUPS, -1)
            value, error = sampled.from_groups(result.value, each, horizon / samples)
            result.value[:], result.error[:] = value, error + result.error
            most = MOST_WORK * len(survey.starts) / survey.numbers_in_a_sample
            wanted = sampled.next_count(result.error / tol, samples, min(most, MOST_SAMPLES), np)
            result.status[result.error > tol] = Status.SAMPLE_LIMIT
        if (broken := survey.reaches_nan(starts, horizon)).any():
            result = jax.tree.map(np.array, invalidate_each(result, broken))
        return result, wanted * ~broken


def invalidate_each(result: Result, broken: np.ndarray) -> Result:
    return jax.vmap(invalidate, (0, 0, None))(result, broken, Status.DIVERGED)


class Counted(Quantity):
    """The same for a step that ignores its key, with fixed shapes."""

    asked: Sequences
    actions: int = eqx.field(static=True)

    default_tol: ClassVar[float] = discrete.DEFAULT_TOL

    @property
    def sequences(self) -> Any:
        return None if self.asked.budget else tree.sequences(self.actions, self.asked.horizon)

    def solve(self, problem: tuple, plan: None, tol: Array, warm: None) -> tuple[Result, None]:
        (model, state, _), asked = jax.lax.stop_gradient(problem), self.asked
        if asked.budget:
            leaves, kept, radius = pruning.expand(model, state, asked.horizon, asked.budget, False)
        else:
            leaves, kept, radius = tree.expand(model, state, asked.horizon), None, jnp.zeros(())
        hashes = jax.vmap(lambda x, failed: hashing.hash_of(model.observe(x), failed))(*leaves[:2])
        leaders = hashing.first_of_equals(hashes)
        weights = (leaders == jnp.arange(len(leaders))).astype(float)
        value, weights = jnp.log(weights.sum()), weights / weights.sum()
        if (policy := asked.policy_of_sequences(self.actions)) is not None:
            weights = jnp.zeros_like(weights).at[leaders].add(policy)
            value = jax.scipy.special.entr(weights).sum()
        error = jnp.finfo(value.dtype).eps * (1 + value)
        result = Result(value, error, pruning.status_within(radius), weights, kept)
        broken = (
            jax.vmap(hashing.holds_nan)(leaves.state) | (hashes[0] == hashing.NOT_A_NUMBER)
        ).any()
        invalid = hashing.holds_nan(state)
        return invalidate(
            result, broken | invalid, jnp.where(invalid, Status.INVALID_INPUT, Status.DIVERGED)
        ), None
