"""The policies that carry the closed-loop capacity from one state, by a local search.

A policy's row w is the distribution of what is seen at the end. Its divergence from the mixture q
is convex in w, with the slope ln(w / q). So the best policy for that reward has a divergence that
is no lower. The search starts from the policies that best reach each outcome, and takes such steps
from the kept rows, blurred and perturbed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jempower.channels import solver
from jempower.channels.discrete import Table, solve_table
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import column_sums, dot, stored
from jempower.results import Result

# The occupancy that is cut off, while searching and at the end.
ROUGH_TAIL, TAIL = 0.05, 1e-6


class Padded(NamedTuple):
    """Distributions as [entry, row], padded with chances of 0."""

    columns: AnyArray
    chances: AnyArray

    def expect(self, values: Float[Array, "column policy"]) -> Float[Array, "row policy"]:
        if len(self.columns) > 8:
            return (self.chances[..., None] * values[self.columns]).sum(0)
        return sum(p[:, None] * values[k] for k, p in zip(*self, strict=True))  # type: ignore[return-value]


class World(NamedTuple):
    """The states that lie near one start, which is number 0. Each table has its transpose."""

    moves: Padded  # from each action and state
    arrivals: Padded
    sensing: Padded
    sources: Padded


class Sizes(NamedTuple):
    horizon: int | None
    discount: float
    candidates: int  # in a round; twice as many are kept
    rounds: int

    def steps(self, tail: float) -> int:
        return self.horizon or int(np.log(tail) / np.log(max(self.discount, 1e-9))) + 1


def _best_policies(world: World, rewards: Array, sizes: Sizes) -> Int[Array, "time state policy"]:
    own = stored(world.sensing.expect(rewards))

    def back(values: Array, _: None = None) -> tuple[Array, Array]:
        futures = world.moves.expect(values).reshape(-1, *own.shape)
        best = futures.max(0)
        return best if sizes.horizon else own + sizes.discount * best, futures.argmax(0).astype(
            jnp.int32
        )

    if sizes.horizon:
        return lax.scan(back, own, length=sizes.horizon, reverse=True)[1]
    # It starts as if each state could be held for ever, which spares most of the sweeps.
    sweeps = min(sizes.steps(ROUGH_TAIL), 8 + int(4 * len(own) ** 0.5))
    values = lax.fori_loop(0, sweeps, lambda _, x: back(x)[0], own / (1 - sizes.discount))
    return back(values)[1][None]


def _rows(
    world: World, policies: Array, sizes: Sizes, tail: float
) -> Float[Array, "policy outcome"]:
    states, count = policies.shape[1:]
    actions = np.arange(world.moves.columns.shape[1] // states)[:, None, None]
    start = jnp.zeros((states, count)).at[0].set(1)
    if sizes.horizon:

        def forward(mass: Array, policy: Array) -> tuple[Array, None]:
            return world.arrivals.expect(((policy == actions) * mass).reshape(-1, count)), None

        return world.sources.expect(lax.scan(forward, start, policies)[0]).T
    taken = (policies[0] == actions).reshape(-1, count)
    chances = stored(world.arrivals.chances[..., None] * taken[world.arrivals.columns])
    before = stored(world.arrivals.columns % states)

    def earlier(_: int, mass: Array) -> Array:
        """The occupancy of a run that is one step longer, and that counts time 0."""
        return (1 - sizes.discount) * start + sizes.discount * (chances * mass[before]).sum(0)

    return world.sources.expect(lax.fori_loop(0, sizes.steps(tail), earlier, start)).T


def _weights(rows: Array, start: Array, gap: Array) -> solver.Bounds:
    table = Table.of(rows)
    return solver.blahut_arimoto(table, start, gap=gap, surrogate=table, max_iterations=30)


def search(world: World, key: Array, tol: Array, sizes: Sizes) -> tuple[Result, Array, Array]:
    """The result, the policies as [policy, time, state], and their rows."""
    count, outcomes = sizes.candidates, world.sources.columns.shape[1]
    real = world.sources.chances.any(0)

    def advance(carry: tuple, at: tuple[Array, Array]) -> tuple[tuple, None]:
        (policies, rows, weights), (number, key) = carry, at
        keys, mixture = jax.random.split(key, 5), dot(weights, rows) + 1e-9
        parents = jax.random.categorical(keys[0], 0.5 * safe_log(weights), shape=(count,))
        blur, noise = jnp.exp(
            jax.random.uniform(keys[1], (2, count), minval=np.array([[-3], [-1]]), maxval=1)
        )
        random = jax.random.normal(keys[2], (outcomes, count))
        rewards = safe_log(rows[parents].T / mixture[:, None] + blur) + noise * random
        # First come the goals, in a random order if there are too many.
        order = jnp.argsort(jax.random.uniform(keys[3], (outcomes,)) - real)
        goals = np.arange(outcomes)[:, None] == order[np.arange(count) % outcomes]
        is_goal = real[order[np.arange(count) % outcomes]] & (np.arange(count) < outcomes)
        rewards = jnp.where(number == 0, jnp.where(is_goal, goals + 1e-4 * random, random), rewards)

        def respond(_: int, carry: tuple) -> tuple:
            found = _best_policies(world, carry[0], sizes)
            new = _rows(world, found, sizes, ROUGH_TAIL)
            return safe_log(new.T / mixture[:, None] + 0.03), found, new

        blank = rewards, policies[..., :count], rows[:count]
        _, found, new = lax.fori_loop(
            0, 1 + (number > 0) * (3 if sizes.horizon else 1), respond, blank
        )
        policies, rows = jnp.concatenate([policies, found], 2), stored(jnp.vstack([rows, new]))
        # Of rows that are about equal, only the first is kept.
        marks = dot(rows, jax.random.normal(keys[4], (outcomes, 3)))
        live = jnp.append(weights > 0, np.ones(count, bool))
        same = sum(abs(x[:, None] - x) for x in marks.T) < 1e-5
        live &= (
            column_sums(
                (same & live[:, None] & np.tri(len(rows), k=-1, dtype=bool).T).astype(rows.dtype)
            )
            == 0
        )
        start = live * (jnp.pad(weights, (0, count)) + 0.1 / count)
        weights, kept = lax.top_k(_weights(rows, start, tol).distribution, 2 * count)
        return (policies[..., kept], rows[kept], weights / weights.sum()), None

    shape = sizes.horizon or 1, world.arrivals.columns.shape[1], 2 * count
    first = jnp.zeros(shape, jnp.int32), jnp.zeros((2 * count, outcomes)), jnp.zeros(2 * count)
    rounds = jnp.arange(sizes.rounds), jax.random.split(key, sizes.rounds)
    policies, rows, weights = lax.scan(advance, first, rounds)[0]
    rows = rows if sizes.horizon else _rows(world, policies, sizes, TAIL)
    result = solve_table(stored(rows * (weights > 0)[:, None]), tol / 2, weights)
    return result, jnp.moveaxis(policies, 2, 0), rows
