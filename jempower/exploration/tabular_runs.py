"""Many seeds of a tabular explorer in a table, compiled."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import checks
from jempower.exploration.tabular import Memory, TabularExplorer, sizes
from jempower.models import estimates
from jempower.models.sparse import SparseRows
from jempower.models.tabular import TabularMDP
from jempower.numerics.pytrees import replaced
from jempower.numerics.xla import get, natively, stored
from jempower.runtime.workers import run_chunks

# Random numbers are drawn for so many steps at once, and a call takes at most so many steps.
BLOCK, STRETCH = 4096, 2**18


@functools.partial(jax.jit, donate_argnames="memory")
def _walk(
    explorer: TabularExplorer,
    world: SparseRows,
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

        return natively(steps, carry)

    memory, state = lax.while_loop(
        lambda c: c[0].time < stop, block, (memory._replace(key=jnp.zeros(())), state)
    )  # type: ignore[arg-type]
    return memory._replace(key=key), state


@jax.jit
def _begin(explorer: TabularExplorer, keys: Array, seed: int, start: Any) -> tuple[Memory, Array]:
    return explorer.init(keys[seed]), start


@functools.partial(jax.jit, donate_argnames="memory")
def _plan(explorer: TabularExplorer, memory: Memory, state: Array) -> Memory:
    own, due = explorer.plan(memory, state)
    return memory._replace(own=own, due=due)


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

    A step is a few scalar reads and writes, so it runs on the CPU whatever else there is, with a
    seed for each core.
    """
    shape = explorer.num_states, explorer.num_actions
    if shape != (world.num_states, world.num_actions):
        raise ValueError(
            f"the explorer is for {shape[0]} states and {shape[1]} actions, but got {world}"
        )
    truth, cpu = world.transitions.matrix(), jax.local_devices(backend="cpu")[0]
    # Only its storage changes, which no decision depends on.
    explorer = replaced(explorer, capacity=sizes(*shape, truth.nnz)[2])
    explorer, sampler, keys = jax.device_put((explorer, world.transitions, keys), cpu)
    if (size := len(keys) * 24 * (truth.nnz + truth.shape[0])) > 2**33:
        raise checks.TooLargeError(
            f"{len(keys):,} seeds need {size / 2**30:.0f} GiB; run fewer at once"
        )
    restart = np.int32(start), np.uint32(episode_steps or 2**32 - 1)
    with jax.default_device(cpu):
        runs = [_begin(explorer, keys, seed, restart[0]) for seed in range(len(keys))]
    found: dict[int, tuple] = {}

    def work(checkpoint: int, seed: int, _: int, report: Callable) -> None:
        memory, state = runs[seed]
        while (time := int(memory.time)) < checkpoint:
            if time >= int(memory.due):
                memory = _plan(explorer, memory, state)
            stop = np.uint32(min(checkpoint, time + STRETCH))
            memory, state = _walk(explorer, sampler, memory, state, stop, restart)
            report(0)
            advance((int(memory.time) - time) / len(runs))
        runs[seed], matrix = (memory, state), memory.counts.matrix(shape[0])
        found[seed] = estimates.scores(matrix, truth), matrix

    for checkpoint in checkpoints.tolist():
        with jax.default_device(cpu), checks.standard_promotion():
            run_chunks(functools.partial(work, checkpoint), len(runs), 1)
        scores, counts = zip(*(found[seed] for seed in range(len(keys))), strict=True)
        yield {name: np.array([s[name] for s in scores]) for name in scores[0]}, list(counts)
