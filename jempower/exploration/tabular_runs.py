"""Many seeds of a tabular explorer in a table, compiled."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from jempower import checks
from jempower.base import AnyArray
from jempower.exploration import estimates
from jempower.exploration.counts import get
from jempower.exploration.tabular import Memory, TabularExplorer, sizes
from jempower.models.tabular import TabularMDP
from jempower.numerics.xla import stored
from jempower.runtime.workers import run_chunks

# Random numbers are drawn for so many steps at once, and a call takes at most so many steps.
BLOCK, STRETCH = 4096, 2**18


class Sampler(NamedTuple):
    """A table's rows as running sums, to draw from by bisection."""

    offsets: AnyArray
    columns: AnyArray
    sums: AnyArray

    @classmethod
    def of(cls, table: Any) -> "Sampler":
        sums = np.cumsum(table.data)
        sums -= np.append(0, sums)[table.indptr[:-1]].repeat(np.diff(table.indptr))
        return cls(
            *jax.device_put((table.indptr.astype(np.int32), table.indices.astype(np.int32), sums))
        )

    def draw(self, pair: Array, uniform: Array) -> Array:
        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = ends[0] + ((ends[1] - ends[0]) >> 1)
            beyond = uniform >= get(self.sums, middle)
            return jnp.where(beyond, middle + 1, ends[0]), jnp.where(beyond, ends[1], middle)

        ends = get(self.offsets, pair), get(self.offsets, pair + 1) - 1
        return get(self.columns, lax.while_loop(lambda ends: ends[0] < ends[1], halve, ends)[0])


def _walk(
    explorer: TabularExplorer,
    world: Sampler,
    memory: Memory,
    state: Array,
    stop: Array,
    restart: tuple,
) -> tuple[Memory, Array]:
    """Step until `stop`, or the next plan. `restart` is the start and an episode's steps."""
    stop, key = jnp.minimum(stop, memory.due), memory.key

    def block(carry: tuple[Memory, Array]) -> tuple[Memory, Array]:
        # A step's numbers follow from its time, so a run does not depend on its checkpoints.
        number = carry[0].time // BLOCK
        draws = jax.random.uniform(jax.random.fold_in(key, number), (BLOCK, 3))

        def step(carry: tuple[Memory, Array]) -> tuple[Memory, Array]:
            memory, state = carry
            own = get(draws, memory.time % BLOCK)
            pair = stored(
                state * explorer.num_actions + explorer.choose(memory.own, state, own[:2])[0]
            )
            after = stored(world.draw(pair, own[2]))
            memory = explorer.observe(memory, pair, after)
            return memory, jnp.where(memory.time % restart[1] == 0, restart[0], after)

        def steps(carry: tuple[Memory, Array]) -> tuple[Memory, Array]:
            return lax.while_loop(
                lambda c: (c[0].time < stop) & (c[0].time // BLOCK == number), step, carry
            )

        if jax.default_backend() != "cpu":
            return steps(carry)
        # So marked, the loop becomes one native function, not a list of kernels to interpret.
        memory, state = jax.jit(steps)(carry)
        return memory, set_xla_metadata(state, xla_cpu_small_call="true", inlineable="false")

    memory, state = lax.while_loop(
        lambda c: c[0].time < stop, block, (memory._replace(key=jnp.zeros(())), state)
    )  # type: ignore[arg-type]
    return memory._replace(key=key), state


def _plan(explorer: TabularExplorer, memory: Memory, state: Array) -> Memory:
    own, due = explorer.plan(memory, state)
    return memory._replace(own=own, due=due)


@functools.cache
def _kernels(lockstep: bool) -> tuple[Callable, Callable]:
    if lockstep:
        walk, plan = jax.vmap(_walk, (None, None, 0, 0, None, None)), jax.vmap(_plan, (None, 0, 0))
        return jax.jit(walk, donate_argnums=2), jax.jit(plan, donate_argnums=1)
    return jax.jit(_walk, donate_argnums=2), jax.jit(_plan, donate_argnums=1)


def stream(
    world: TabularMDP,
    explorer: TabularExplorer,
    start: np.ndarray,
    checkpoints: np.ndarray,
    episode_steps: int | None,
    keys: Array,
    advance: Callable[[float], None],
) -> Iterator[tuple[dict[str, np.ndarray], list[Any]]]:
    """At each checkpoint, every seed's scores and counts.

    A CPU gives each core a seed, and an accelerator runs all in lockstep.
    """
    shape = explorer.num_states, explorer.num_actions
    if shape != (world.num_states, world.num_actions):
        raise ValueError(
            f"the explorer is for {shape[0]} states and {shape[1]} actions, but got {world}"
        )
    truth, lockstep = world.transitions.matrix(), jax.default_backend() != "cpu"
    explorer = copy.copy(jax.device_put(explorer))
    # Only its storage changes, which no decision depends on.
    object.__setattr__(explorer, "capacity", sizes(*shape, truth.nnz)[2])
    if (size := len(keys) * 24 * (truth.nnz + truth.shape[0])) > 2**33:
        raise checks.TooLargeError(
            f"{len(keys):,} seeds need {size / 2**30:.0f} GiB; run fewer at once"
        )
    sampler, (walk, plan) = Sampler.of(truth), _kernels(lockstep)
    restart = np.int32(start), np.uint32(episode_steps or 2**32 - 1)
    if lockstep:
        runs = [(jax.vmap(explorer.init)(keys), jnp.full(len(keys), restart[0]))]
    else:
        runs = [(explorer.init(key), jnp.asarray(restart[0])) for key in keys]
    found: dict[int, tuple] = {}

    def work(checkpoint: int, index: int, _: int, report: Callable) -> None:
        memory, state = runs[index]
        while (time := int(np.max(jax.device_get(memory.time)))) < checkpoint:
            if time >= np.max(jax.device_get(memory.due)):
                memory = plan(explorer, memory, state)
            stop = np.uint32(min(checkpoint, time + STRETCH))
            memory, state = walk(explorer, sampler, memory, state, stop, restart)
            report(0)
            advance((int(np.max(jax.device_get(memory.time))) - time) / len(runs))
        runs[index], counts = (memory, state), jax.tree.map(np.array, memory.counts)
        for seed in range(len(keys)) if lockstep else [index]:
            one = jax.tree.map(lambda x, seed=seed: x[seed], counts) if lockstep else counts
            matrix = one.matrix(shape[0])
            found[seed] = estimates.scores(matrix, truth), matrix

    for checkpoint in checkpoints.tolist():
        run_chunks(functools.partial(work, checkpoint), len(runs), 1)
        scores, counts = zip(*(found[seed] for seed in range(len(keys))), strict=True)
        yield {name: np.array([s[name] for s in scores]) for name in scores[0]}, list(counts)
