"""Whole episodes, compiled, and their files."""

import functools
import json
import math
import os
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import __version__, checks, plot, storage
from jempower.base import Model
from jempower.checks import as_key
from jempower.control.agents import Agent, Scoring
from jempower.numerics.hashing import named_arrays
from jempower.numerics.programs import Facts, is_key
from jempower.numerics.pytrees import AnyArray, PyTree
from jempower.quantities.empowerment import require_model
from jempower.results import Status
from jempower.runtime import batching, devices, kernels
from jempower.runtime.workers import run_chunks
from jempower.shortfalls import warn_once

if TYPE_CHECKING:
    import xarray

FORMAT, FORMAT_VERSION = "jempower episode", 1
MAX_ENTRIES = 2**28
# Steps in one call. Between calls a run shows its progress, and can be interrupted.
STRETCH = 50


class Episode(eqx.Module):
    """What an agent did. Arrays have the start states' batch shape first.

    Attributes:
        states: [..., step + 1], and then the shape of a state or of each of its leaves. The start
            comes first.
        actions: [..., step], or [..., step, control]: the values that were applied.
        scores: [..., step]: what the agent maximised, such as each next state's empowerment.
        errors: [..., step]: the numerical error of each score.
        status: [..., step]: its `Status`.
    """

    states: AnyArray
    actions: AnyArray
    scores: AnyArray
    errors: AnyArray
    status: AnyArray
    world: Model
    scoring: Scoring = eqx.field(static=True, default=Scoring())

    def __repr__(self) -> str:
        *batch, steps = self.scores.shape
        return (
            f"Episode({self.world.name!r}, {steps:,} steps" + f", batch {batch}" * bool(batch) + ")"
        )

    def __getitem__(self, index: Any) -> "Episode":
        """Some episodes of a batch."""
        if self.scores.ndim == 1:
            raise IndexError("this is one episode; index its .states or .actions")
        arrays = self.states, self.actions, self.scores, self.errors, self.status
        return Episode(*jax.tree.map(lambda x: x[index], arrays), self.world, self.scoring)  # type: ignore[call-arg]

    def plot(self, ax: Any = None) -> Any:
        """Draw one episode, and return the axes. See `jempower.plot.episode`."""
        return plot.episode(self, ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The episode as a labelled dataset, in the layout of its file."""
        import xarray

        batch = tuple(f"batch_{k}" for k in range(self.scores.ndim - 1))
        variables: dict[str, Any] = {
            name: ((*batch, *dims)[: np.ndim(values)], np.asarray(values))
            for name, values, dims in [
                *(
                    (f"states.{name}", x, ("time", *(f"{name}_{k}" for k in range(32))))
                    if name
                    else ("states", x, ("time", "dim", *(f"dim_{k}" for k in range(1, 32))))
                    for name, x in named_arrays(self.states).items()
                ),
                ("actions", self.actions, ("step", *(f"control_{k}" for k in range(8)))),
                ("scores", self.scores, ("step",)),
                ("errors", self.errors, ("step",)),
                ("status", self.status, ("step",)),
            ]
        }
        settings = {
            key: getattr(self.world, key, None) for key in ("name", "names", "units", "periods")
        }
        attrs = {"format": FORMAT, "format_version": FORMAT_VERSION, "jempower": __version__}
        return xarray.Dataset(variables, attrs=attrs | {"settings": json.dumps(settings)})

    def save(self, path: str | os.PathLike) -> None:
        """Write a NetCDF file, which `xarray.open_dataset` reads."""
        storage.save(self.to_xarray(), path)


def move(world: Model, state: PyTree, action: Any, key: Array) -> tuple[Array, PyTree]:
    """The key to keep, and the next state. After a failure it stays where it fell."""
    key, used = jax.random.split(key)
    after, failed = world.sample(state, action, used), world.has_failed(state)
    after = jax.tree.map(
        lambda old, new: new if is_key(new) else new.astype(old.dtype), state, after
    )
    return key, jax.tree.map(
        functools.partial(lax.select, failed), state, after
    ) if world.can_fail else after


def _begin(agent: Agent, state: PyTree, key: Array, number: Array) -> tuple:
    own, world = jax.random.split(jax.random.fold_in(key, number))
    return agent.init(own), state, world


def _steps(world: Model, agent: Agent, carry: tuple, count: Any, room: int) -> tuple:
    """`count` steps, with records for `room`. If it is traced, one kernel serves every length."""

    @jax.jit
    def advance(memory: Any, state: PyTree, key: Array) -> tuple[tuple, tuple]:
        memory, choice = agent.step(memory, state)
        key, after = move(world, state, choice.action, key)
        status = jnp.asarray(choice.status, jnp.int8)
        return (memory, after, key), (after, choice.action, choice.score, choice.error, status)

    def store(index: Array, both: tuple) -> tuple:
        carry, record = advance(*both[0])
        return carry, jax.tree.map(lambda all_, one: all_.at[index].set(one), both[1], record)

    shapes = jax.eval_shape(advance, *carry)[1]
    blank = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, count, store, (carry, blank))


@kernels.kernel
def _begin_all(agent: Agent, starts: PyTree, key: Array, numbers: Array) -> tuple:
    return jax.vmap(_begin, (None, 0, None, 0))(agent, starts, key, numbers)


@kernels.kernel
def _stretch(world: Model, carries: tuple, count: Array, agent: Agent, *, code: str) -> tuple:
    return batching.each(lambda carry: _steps(world, agent, carry, count, STRETCH), carries)


def _on_host(
    world: Model, agent: Agent, starts: PyTree, steps: int, key: Array, facts: Facts, progress: Any
) -> tuple:
    """[episode, step, ...]. A CPU gives each core an episode; an accelerator runs all at once."""
    records = {}

    def work(first: int, stop: int, report: Any) -> None:
        numbers, parts, acting = np.arange(first, stop), [], agent._spared()
        carries = _begin_all(agent, jax.tree.map(lambda x: x[numbers], starts), key, numbers)
        for done in range(0, steps, STRETCH):
            count = min(STRETCH, steps - done)
            go = functools.partial(_stretch, world, carries, count, code=facts.digest)
            carries, record = go(acting)
            if acting is not agent and Status.PLAN_TOO_SMALL in np.asarray(record[-1]):
                carries, record = go(acting := agent)
            parts.append(jax.tree.map(lambda x, count=count: _to_host(x)[:, :count], record))
            report(count / steps * (stop - first))
        records[first] = _joined(parts, 1)

    together, total = 1024 if devices.in_lockstep() else 1, len(jax.tree.leaves(starts)[0])
    run_chunks(work, total, together, progress, "Episodes", devices.thread_count(facts.factorises))
    return _joined([records[first] for first in sorted(records)], 0)


def _to_host(x: Array) -> AnyArray:
    return x if is_key(x) else np.asarray(x)


def _joined(parts: list[Any], axis: int) -> Any:
    def join(*xs: AnyArray) -> AnyArray:
        return (np if all(isinstance(x, np.ndarray) for x in xs) else jnp).concatenate(xs, axis)

    return jax.tree.map(join, *parts)


@checks.standard_promotion()
def run(
    world: Model,
    agent: Agent,
    start: Any,
    steps: int,
    *,
    key: Array | int = 0,
    progress: bool | None = None,
) -> Episode:
    """Let an agent act in a world. Works under jit and vmap.

    Args:
        world: What the actions are applied to. It need not be the model that the agent plans with.
        start: One state, or any batch of them.
        key: A `jax.random` key or a seed, for the world's noise and the agent's ties. Each
            episode of a batch gets its own from it.
        progress: As for `empowerment_map`.
    """
    require_model(world)
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an Agent, such as greedy(model); got {agent!r:.60}")
    start, steps, key = (
        world.as_states(start, "start"),
        checks.whole_number(steps, "steps"),
        as_key(key),
    )
    shapes = [x.shape for x in jax.tree.leaves(start)]
    batch = () if world.state_ndim is None else shapes[0][: len(shapes[0]) - world.state_ndim]
    if not 0 < (size := sum(map(math.prod, shapes))) * steps <= MAX_ENTRIES:
        kind = checks.TooLargeError if size else ValueError
        raise kind(f"{math.prod(batch):,} episodes of {steps:,} steps must make 1 to 2^28 numbers")
    starts = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch) :]), start)
    starts, facts = checks.in_working_precision(starts), Facts()

    def ready(part: Any) -> Any:
        nonlocal facts
        if isinstance(part, Model):
            part, own = part.ready(jax.tree.map(lambda x: x[0], starts))
            facts = facts.join(own)
        return checks.in_working_precision(part)

    both = jax.tree.map(ready, (world, agent), is_leaf=lambda x: isinstance(x, Model))
    if traced := checks.is_traced(both, starts, key) or checks.under_trace():
        carries = _begin_all(both[1], starts, key, np.arange(math.prod(batch)))
        records = batching.each(lambda carry: _steps(*both, carry, steps, steps)[1], carries)  # type: ignore[call-arg]
    else:
        learned = world.learned or getattr(getattr(agent, "model", None), "learned", False)
        with devices.suited_to(scalar=world.tabular and len(shapes[0]) == 0, float64=learned):
            records = _on_host(both[0], both[1], starts, steps, key, facts, progress)
    states = _joined([jax.tree.map(lambda x: x[:, None], starts), records[0]], 1)
    arrays = jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), (states, *records[1:]))
    episode = Episode(*arrays, world, agent._scoring())  # type: ignore[call-arg]
    if not traced:
        codes, counts = np.unique(episode.status, return_counts=True)
        warn_once(
            [
                f"{count:,} of {episode.status.size:,} decisions had a doubtful score: "
                f"{code.message}"
                for code, count in zip(map(Status, codes), counts, strict=True)
                if code not in (Status.CONVERGED, Status.LOWER_BOUND)
            ]
        )
    return episode
