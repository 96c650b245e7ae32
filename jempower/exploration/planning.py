"""Explorers that plan on their counts toward a reward that they make themselves.

A plan is value iteration for the best rate of reward. It is redone each time the steps have grown
by a fiftieth. Between plans, each step updates the values that it touched, so that a reward which
is used up loses its pull at once.
"""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower import checks
from jempower.control.agents import best
from jempower.exploration import gains
from jempower.exploration.counts import Counts
from jempower.exploration.tabular import NEVER, Memory, TabularExplorer, row_of, sizes
from jempower.models import estimates
from jempower.models.tabular import TabularMDP
from jempower.numerics.xla import get, greatest, put, stored
from jempower.quantities import tree
from jempower.quantities.empowerment import empowerment
from jempower.runtime import batching

FEWEST_STEPS, GROWTH = 16, 50
MOST_SWEEPS = 256
# The score of an action that stays in place lies above this if it is worth taking, and otherwise
# below minus this: beyond those of all that lead somewhere.
STAYING = 4096.0
MAX_TABLE = 2**24


class Values(NamedTuple):
    """All but the rewards are in steps' worth of the rate."""

    rewards: Float[Array, " pair"]
    scores: Float[Array, " pair"]
    states: Float[Array, " state"]
    rate: Float[Array, ""]
    extra: Any  # what the reward is made from


class Planner(TabularExplorer):
    # The share of the rate that staying in place must earn. Rewards that fade call for less than 1.
    worthwhile: ClassVar[float] = 0.999

    def _score(self, reward: Array, leaving: Array, future: Array) -> Array:
        """Of repeating an action until it leaves the state. `future` sums over the exits."""
        moving = jnp.clip(
            (reward - 1 + future) / jnp.maximum(leaving, 1e-9), 1 - STAYING, STAYING - 1
        )
        staying = STAYING * jnp.where(reward >= self.worthwhile, 1 + reward, reward - 2)
        return jnp.where(leaving > 0, moving, staying)

    @abc.abstractmethod
    def _first(self) -> Any:
        """The blank `extra`."""

    @abc.abstractmethod
    def _reward(self, extra: Any, pair: Array, total: Array, same: Array) -> tuple[Array, Any]:
        """A pair's reward and `extra` after a transition, given the counts before it."""

    @abc.abstractmethod
    def _review(self, memory: Memory) -> Values:
        """The values with all rewards brought up to date, before a plan."""

    def _blank(self) -> Values:
        zeros = jnp.zeros(self.num_states * self.num_actions)
        return Values(zeros, zeros, jnp.zeros(self.num_states), jnp.ones(()), self._first())

    def plan(self, memory: Memory, state: Array) -> tuple[Values, Array]:
        own, counts = self._review(memory), memory.counts
        half = int(np.clip(self.num_states, 16, MOST_SWEEPS // 2))
        # Where episodes end and no action was ever taken, all that follows is a new start.
        final = (memory.restarts >= 0) & ~counts.totals.reshape(self.num_states, -1).any(1)

        def sweep(_: int, values: Array) -> Array:
            most = (own.rewards + counts.moves(values)).reshape(self.num_states, -1).max(1)
            return jnp.where(final, values[memory.restarts], values + most)

        def sweeps(values: Array, _: None) -> tuple[Array, Array]:
            values = lax.fori_loop(0, half, sweep, values)
            return values - values[state], values[state]

        # Half of the last plan is kept, which carries news from farther than the sweeps reach.
        kept = (own.states - own.states[state]) * own.rate / 2
        values, earned = lax.scan(sweeps, kept, length=2)
        rate = jnp.maximum(earned[1] / half, 1e-30)
        values = jnp.clip(values / rate, -STAYING / 2, STAYING / 2)
        leaving = counts.moves(values, leaving=True)
        future = counts.moves(values) + leaving * values.repeat(self.num_actions)
        own = own._replace(
            scores=self._score(own.rewards / rate, leaving, future), states=values, rate=rate
        )
        wait = jnp.minimum(jnp.maximum(memory.time // GROWTH, FEWEST_STEPS), NEVER - memory.time)
        return own, memory.time + wait

    def _learn(
        self, own: Values, counts: Counts, pair: Array, after: Array, *before: Array
    ) -> Values:
        state, (reward, extra) = pair // self.num_actions, self._reward(own.extra, pair, *before)
        reward = stored(reward)
        scores = put(
            own.scores,
            pair,
            stored(self._score(reward / own.rate, *counts.split(pair, state, own.states))),
        )
        top = greatest(row_of(scores, state, self.num_actions))
        states = put(
            own.states, state, stored(jnp.where(abs(top) < STAYING, top, get(own.states, state)))
        )
        return Values(put(own.rewards, pair, reward), scores, states, own.rate, extra)

    def choose(self, own: Values, state: Array, draws: Array) -> tuple[Array, Array]:
        action = best(row_of(own.scores, state, self.num_actions), draws[0])
        return action, get(own.rewards, state * self.num_actions + action)


class Informed(Planner):
    """`extra` is each pair's sum of surprises, and each state's share of pairs that seem noisy."""

    worthwhile: ClassVar[float] = 0.9
    label = "planner"

    def _first(self) -> tuple[Array, Array]:
        return jnp.zeros(self.num_states * self.num_actions), jnp.ones(self.num_states) / 2

    def _reward(self, extra: Any, pair: Array, total: Array, same: Array) -> tuple[Array, Any]:
        surprises = stored(get(extra[0], pair) + gains.surprise_step(same, self.num_states))
        after = total + (total < NEVER)
        gain = gains.expected_gain(
            after, same < total, surprises, self.num_states, get(extra[1], pair // self.num_actions)
        )
        return gain, (put(extra[0], pair, surprises), extra[1])

    def _review(self, memory: Memory) -> Values:
        """Learn the shares from the pairs that were tried twice, by expectation-maximisation."""
        (surprises, share), counts = memory.own.extra, memory.counts
        varied = (counts.links[counts.heads] > 0) & (counts.heads > 0)
        totals, varied, sums = (
            x.reshape(self.num_states, -1) for x in (counts.totals, varied, surprises)
        )

        def improve(_: int, share: Array) -> Array:
            chances = gains.chance_of_noise(totals, varied, self.num_states, share[:, None])
            noisy, telling = (chances * (totals > 1)).sum(1), (totals > 1).sum(1)
            # The world's share counts as two more pairs of each state.
            return (noisy + 2 * (noisy.sum() + 1) / (telling.sum() + 2)) / (telling + 2)

        share = lax.fori_loop(0, 3, improve, share)
        rewards = gains.expected_gain(totals, varied, sums, self.num_states, share[:, None]).ravel()
        return memory.own._replace(rewards=rewards, extra=(surprises, share))


class Empowered(Planner):
    """`extra` is each state's empowerment, and its mean log count when that was found."""

    horizon: int = eqx.field(static=True)

    label = "empowered"

    def _optimistic(self, known: Array, total: Array) -> Array:
        ceiling = min(self.horizon * np.log(self.num_actions), np.log(self.num_states))
        return known + ceiling * lax.rsqrt(1 + total.astype(float))

    def _first(self) -> tuple[Array, Array]:
        return jnp.zeros(self.num_states), jnp.zeros(self.num_states)

    def _reward(self, extra: Any, pair: Array, total: Array, same: Array) -> tuple[Array, Any]:
        return self._optimistic(
            get(extra[0], pair // self.num_actions), total.astype(float) + 1
        ), extra

    def _review(self, memory: Memory) -> Values:
        """Solve again the states whose actions' counts have grown by about a tenth."""
        (known, then), counts, count = memory.own.extra, memory.counts, self.num_states
        now = jnp.log1p(counts.totals.astype(float)).reshape(count, -1).mean(1)
        stale = now > then + 0.1
        dense = (
            jnp.zeros((len(counts.totals), count))
            .at[counts.pairs, counts.targets]
            .add(counts.counts.astype(float))
        )
        table = estimates.shrink(dense.reshape(count, -1, count), jnp)
        model = TabularMDP(table + (table.sum(2, keepdims=True) == 0) * jnp.eye(count)[:, None])

        def solve(operand: tuple) -> Array:
            return empowerment(*operand, horizon=self.horizon, tol=0.01).value  # type: ignore[misc]

        redo = jax.vmap(
            lambda needed, state, old: batching.only_if(needed, solve, (model, state), old)
        )
        known = redo(stale, jnp.arange(count), known)
        rewards = self._optimistic(known.repeat(self.num_actions), counts.totals)
        return memory.own._replace(rewards=rewards, extra=(known, jnp.where(stale, now, then)))


def planner(num_states: int, num_actions: int, *, capacity: int | None = None) -> TabularExplorer:
    """An explorer that plans on its learned model toward the highest rate of `information_gain`.

    It learns the prior chance that a pair is noisy from the pairs that it has tried.

    Args:
        capacity: As for `random`.
    """
    return Informed(*sizes(num_states, num_actions, capacity))


def empowered(
    num_states: int, num_actions: int, *, horizon: int = 1, capacity: int | None = None
) -> TabularExplorer:
    """An explorer that plans toward the empowerment of its learned, corrected model.

    It is optimistic: a pair that was tried n times scores its state's empowerment, plus the
    greatest possible one over sqrt(n + 1). So it explores first, and settles where it has control.

    Args:
        horizon: Of the empowerment.
        capacity: As for `random`.
    """
    states, actions, room = sizes(num_states, num_actions, capacity)
    count = tree.count_sequences(
        actions, checks.whole_number(horizon, "horizon"), way_out="or fewer actions"
    )
    if (entries := max(states * actions, count) * states) > MAX_TABLE:
        raise checks.TooLargeError(
            f"this explorer holds dense tables of {entries:.2g} numbers, and the limit is "
            f"{MAX_TABLE:.2g}; shorten the horizon, or use the planner"
        )
    return Empowered(states, actions, room, horizon)
