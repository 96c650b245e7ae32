"""Running an explorer over several seeds, with learning curves."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  Its BLAS must be loaded before it can be limited.
from jaxtyping import Array
from threadpoolctl import threadpool_limits

from jempower import checks
from jempower.base import Model
from jempower.checks import as_key
from jempower.control.episodes import move
from jempower.exploration import tabular_runs
from jempower.exploration.results import Exploration
from jempower.exploration.tabular import Explorer, TabularExplorer
from jempower.models.capture import Function
from jempower.models.simulator import Simulator
from jempower.models.tabular import TabularMDP
from jempower.quantities.empowerment import one_state
from jempower.runtime import kernels
from jempower.runtime.workers import progress_bar, run_chunks
from jempower.shortfalls import warn_once

MAX_STEPS, MAX_KEPT = 2**32 - 2, 2**28
CHECKPOINTS, EPISODE_STEPS = 40, 500


_keys = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


def _checkpoints(steps: int, given: Any) -> np.ndarray:
    if given is None:
        return np.unique(np.geomspace(min(steps, 16), steps, CHECKPOINTS).round().astype(np.int64))
    times = checks.as_floats(given, "checkpoints")
    if times.ndim != 1 or not ((times >= 1) & (times <= steps) & (times == times.round())).all():
        raise ValueError(f"checkpoints must be a list of whole numbers from 1 to {steps:,}")
    return np.union1d(times, [steps]).astype(np.int64)


def _episodes(
    world: Simulator,
    explorer: Explorer,
    start: np.ndarray,
    ends: np.ndarray,
    cost: Callable | None,
    keys: Array,
    advance: Callable[[float], None],
) -> Iterator[dict[str, Any]]:
    """After each episode, the states of all so far, and their costs."""
    ready, start = world.ready(start)[0], start.astype(checks.working_dtype())
    runs: list[tuple] = [(explorer.init(own), key, []) for own, key in map(jax.random.split, keys)]
    price = cost and jax.jit(jax.vmap(jax.vmap(Function.of(cost, "cost").__call__)))

    def work(steps: int, seed: int, _: int, report: Callable) -> None:
        (memory, key, paths), state, path = runs[seed], start, []
        for step in range(1, steps + 1):
            memory, decision = explorer.step(memory, state)
            key, after, failed = _move(ready, state, decision.action, key)
            path.append(state := np.asarray(after))
            report(0)
            advance(1 / len(runs))
            if failed or step == steps:  # After a fall it starts again, within the episode.
                memory, state = explorer.restart(explorer.step(memory, state)[0]), start
        runs[seed] = memory, key, [*paths, np.array(path)]

    costs = []
    for steps in np.diff(ends, prepend=0).tolist():
        # The seeds fill the cores. Idle BLAS threads spin, and would take most of the time.
        with threadpool_limits(1, "blas"):
            run_chunks(functools.partial(work, steps), len(runs), 1)
        if price:
            costs.append(np.asarray(price(np.array([run[2][-1] for run in runs]))).sum(1))
        yield {
            "curves": {"cost": np.array(costs).T} if price else {},
            "states": np.array([np.concatenate(run[2]) for run in runs]),
            "learned": [getattr(run[0], "model", None) for run in runs],
        }


@kernels.kernel
def _move(world: Simulator, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
    key, after = move(world, state, action, key)
    return key, after, world.has_failed(after)


def _tabular(found: Iterator[tuple[dict[str, np.ndarray], list]]) -> Iterator[dict[str, Any]]:
    history = []
    for scores, counts in found:
        history.append(scores)
        curves = {name: np.column_stack([each[name] for each in history]) for name in scores}
        yield {"curves": curves, "states": None, "learned": counts}


def stream(
    world: Model,
    explorer: Explorer,
    steps: int,
    *,
    seeds: int = 1,
    start: Any = None,
    episode_steps: int | None = None,
    checkpoints: Any = None,
    cost: Callable | None = None,
    key: Array | int = 0,
    progress: bool | None = None,
) -> Iterator[Exploration]:
    """Like `run`, but gives the results so far at every checkpoint, to watch, save or stop by."""
    tabular = isinstance(world, TabularMDP)
    if start is None and isinstance(world, Simulator):
        raise ValueError("give the state that episodes begin in, as start=")
    start = one_state(world, 0 if start is None else start)
    if not isinstance(explorer, Explorer) or isinstance(explorer, TabularExplorer) != tabular:
        kinds = "random, rdia, planner or empowered" if tabular else "optimistic or rmax"
        raise TypeError(f"this world takes an explorer from {kinds}; got {type(explorer).__name__}")
    if checks.is_traced(world, explorer, start):
        raise TypeError("a run cannot be traced; scan over the explorer's step instead")
    steps, seeds = checks.whole_number(steps, "steps"), checks.whole_number(seeds, "seeds")
    if episode_steps is not None:
        episode_steps = min(checks.whole_number(episode_steps, "episode_steps"), MAX_STEPS + 1)
    if (
        steps > MAX_STEPS
        or seeds > 2**16
        or (not tabular and seeds * steps * start.size > MAX_KEPT)
    ):
        raise checks.TooLargeError(
            f"a run takes up to {MAX_STEPS:,} steps and 65,536 seeds, and keeps up to 2^28 numbers "
            f"of a simulator's states; got {steps:,} steps and {seeds:,} seeds"
        )
    if (cost if tabular else checkpoints) is not None:
        raise ValueError("cost= is for simulators, and checkpoints= for tables")
    keys = _keys(as_key(key), np.arange(seeds))

    with progress_bar(steps, progress, "Steps") as advance:
        if isinstance(world, TabularMDP):
            assert isinstance(explorer, TabularExplorer)
            times = _checkpoints(steps, checkpoints)
            found = _tabular(
                tabular_runs.stream(world, explorer, start, times, episode_steps, keys, advance)
            )  # type: ignore[arg-type]
        else:
            length = episode_steps or EPISODE_STEPS
            times = np.minimum(length * np.arange(1, math.ceil(steps / length) + 1), steps)
            found = _episodes(world, explorer, start, times, cost, keys, advance)  # type: ignore[arg-type]
        for count, parts in enumerate(found, 1):
            yield Exploration(world, explorer.label, times[:count], count == len(times), **parts)


@checks.standard_promotion()
def run(world: Model, explorer: Explorer, steps: int, **options: Any) -> Exploration:
    """Let an explorer learn a world, once for each of several seeds, on all cores.

    If Ctrl-C interrupts it, it warns and returns the results up to the last checkpoint.

    Args:
        world: A `TabularMDP` or a `Simulator`. The explorer sees the state itself.
        steps: For each seed.
        seeds: Their number; by default 1.
        start: The first state. For a table, by default 0.
        episode_steps: The steps after which it is put back at the start. By default never in a
            table, and 500 in a simulator.
        checkpoints: For a table, the steps at which to score it. By default 40, spaced
            geometrically. A simulator is scored after each episode.
        cost: For a simulator, `cost(state)`, to sum over each episode. The explorer never sees it.
        key: A `jax.random` key or a seed, from which each seed's is made.
        progress: As for `empowerment_map`.
    """
    result = None
    try:
        with contextlib.closing(stream(world, explorer, steps, **options)) as results:  # type: ignore[type-var]
            for result in results:  # noqa: B007
                pass
    except KeyboardInterrupt:
        if result is None:
            raise
        warn_once([f"the run was interrupted; the results end at step {result.steps[-1]:,}"])
    assert result is not None
    return result
