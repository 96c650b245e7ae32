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

from jempower import __version__, checks, storage
from jempower.base import AnyArray, Status
from jempower.control.agents import Agent, as_key
from jempower.models.simulator import Simulator
from jempower.quantities.empowerment import Model, require_model
from jempower.runtime.batching import on_one_core
from jempower.runtime.workers import run_chunks, thread_count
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
        states: [..., step + 1], and for a simulator [..., step + 1, dim]. The start comes first.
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
        return Episode(*(x[index] for x in arrays), world=self.world)  # type: ignore[misc]

    def plot(self, ax: Any = None) -> Any:
        """Draw one episode, and return the axes. See `jempower.plot.episode`."""
        from jempower import plot

        return plot.episode(self, ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The episode as a labelled dataset, in the layout of its file."""
        import xarray

        batch = tuple(f"batch_{k}" for k in range(self.scores.ndim - 1))
        variables = {
            name: ((*batch, *dims)[: np.ndim(values)], np.asarray(values))
            for name, values, dims in [
                ("states", self.states, ("time", "dim")),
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


def _advance(world: Model, agent: Agent, carry: tuple, _: Any = None) -> tuple[tuple, tuple]:
    memory, state, key = carry
    key, used = jax.random.split(key)
    memory, decision = agent.step(memory, state)
    after = world.sample(state, decision.action, used).astype(state.dtype)
    if isinstance(world, Simulator):  # After a failure it stays where it fell.
        after = jnp.where(world.has_failed(state), state, after)
    record = (
        after,
        decision.action,
        decision.score,
        jnp.asarray(decision.error),
        jnp.asarray(decision.status, jnp.int8),
    )
    return (memory, after, key), record


@jax.jit
def _begin(agent: Agent, state: Array, key: Array, number: Array) -> tuple:
    own, world = jax.random.split(jax.random.fold_in(key, number))
    return agent.init(own), state, world


def _stretch(world: Model, agent: Agent, carry: tuple, steps: Array, lockstep: bool) -> tuple:
    """Up to `STRETCH` steps. Their number is traced, so that one kernel serves every length."""
    advance = jax.jit(functools.partial(_advance, world, agent))
    advance = jax.vmap(advance) if lockstep else advance
    shapes = jax.eval_shape(advance, carry)[1]

    def store(index: Array, both: tuple) -> tuple:
        carry, record = advance(both[0])
        return carry, jax.tree.map(lambda all_, one: all_.at[index].set(one), both[1], record)

    blank = jax.tree.map(lambda x: jnp.zeros((STRETCH, *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, steps, store, (carry, blank))


def _on_host(
    world: Model, agent: Agent, starts: np.ndarray, steps: int, key: Array, progress: bool | None
) -> list[np.ndarray]:
    """[episode, step, ...]. A CPU gives each core an episode; an accelerator runs all at once."""
    lockstep, records = jax.default_backend() != "cpu", {}
    begin = jax.vmap(_begin, (None, 0, None, 0)) if lockstep else _begin

    def work(first: int, stop: int, report: Any) -> None:
        numbers = np.arange(first, stop) if lockstep else np.array(first)
        carry, parts = begin(agent, starts[numbers], key, numbers), []
        for done in range(0, steps, STRETCH):
            count = min(STRETCH, steps - done)
            carry, record = on_one_core(_stretch, "lockstep")(world, agent, carry, count, lockstep)
            parts.append([np.asarray(x)[:count] for x in record])
            report(count / steps * (stop - first))
        whole = map(np.concatenate, zip(*parts, strict=True))
        records[first] = [x.swapaxes(0, 1) if lockstep else x[None] for x in whole]

    models = world, getattr(agent, "model", None)
    threads = thread_count(*(getattr(model, "code", "") for model in models))
    run_chunks(work, len(starts), 1024 if lockstep else 1, progress, "Episodes", threads)
    return list(map(np.concatenate, zip(*map(records.get, sorted(records)), strict=True)))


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
    batch, each = np.split(np.array(start.shape, int), [start.ndim - world.state_ndim])
    if not 0 < start.size * steps <= MAX_ENTRIES:
        kind = checks.TooLargeError if start.size else ValueError
        raise kind(f"{math.prod(batch):,} episodes of {steps:,} steps must make 1 to 2^28 numbers")
    dtype = checks.working_dtype() if world.state_ndim else jax.dtypes.canonicalize_dtype(int)
    starts = start.reshape(-1, *each).astype(dtype)
    ready = jax.tree.map(
        lambda x: (
            x.for_kernels(each[0]) if isinstance(x, Simulator) else checks.in_working_precision(x)
        ),
        (world, agent),
        is_leaf=lambda x: isinstance(x, Simulator),
    )
    if traced := checks.is_traced(ready, starts, key) or checks.under_jit():

        def one(start: tuple) -> tuple:
            carry = _begin(ready[1], start[0], key, start[1])
            return lax.scan(functools.partial(_advance, *ready), carry, length=steps)[1]

        lanes = None if jax.default_backend() == "cpu" else len(starts)
        records = lax.map(one, (starts, jnp.arange(len(starts))), batch_size=lanes)
    else:
        records = _on_host(*ready, starts, steps, key, progress)  # type: ignore[call-arg]
    states = (jnp if traced else np).concatenate([starts[:, None], records[0]], 1)
    episode = Episode(
        *(x.reshape(*batch, *x.shape[1:]) for x in (states, *records[1:])), world=world
    )  # type: ignore[misc]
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
