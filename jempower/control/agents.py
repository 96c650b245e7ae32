"""What all agents share: an `init`/`step` pair, and a fair choice among scores."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jempower.base import Quantity
from jempower.checks import as_key, under_trace
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import at_least, greatest
from jempower.results import Status


class Decision(NamedTuple):
    """An agent's choice.

    Attributes:
        action: What to apply: an entry of a simulator's `actions`, or a table's action number.
        index: Its place among the model's actions, for a Gymnasium `Discrete` space. -1 for a
            continuous action.
        score: What the agent maximised, such as the successor's empowerment. NaN if no action had
            a score.
        error: The numerical error of that score.
        status: Its `Status`.
    """

    action: AnyArray
    index: AnyArray
    score: AnyArray
    error: AnyArray = 0.0
    status: AnyArray = 0


class Scoring(NamedTuple):
    """What an agent's scores are, for pictures and reports."""

    name: str = "score"
    unit: str = ""
    ahead: bool = False  # of the state that a decision leads to, not the one that it is made in

    @classmethod
    def of(cls, quantity: Quantity, ahead: bool = True) -> Self:
        return cls(quantity.label, quantity.unit, ahead)


class Agent(eqx.Module):
    """An immutable pytree. What it must remember goes in and out of `step`, so you own the loop.

    Start with `memory = agent.init(key)`, and repeat
    `memory, decision = agent.step(memory, state)`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # jax.jit hashes a bound method, and so its object. Arrays have no hash.
        cls.__hash__ = object.__hash__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        hidden = [field.name for field in dataclasses.fields(self) if not field.repr]
        shown = [
            f"{key}={x!r}"
            for key, x in vars(self).items()
            if isinstance(x, int | float | str) and key not in hidden
        ]
        model = [repr(x) for key, x in vars(self).items() if key == "model"]
        return f"{type(self).__name__}({', '.join(model + shown)})"

    def init(self, key: Array | int = 0) -> Any:
        """The memory to start with. `key`, a `jax.random` key or a seed, decides ties."""
        return as_key(key)

    @abc.abstractmethod
    def step(self, memory: Any, state: Any) -> tuple[Any, Decision]:
        """Choose an action at this state."""

    def _scoring(self) -> Scoring:
        return Scoring()

    def _spared(self) -> Self:
        """The same agent with decisions that are sparing even under a trace. See `sparingly`."""
        return self


def sparingly[Memory](decide: Callable[..., tuple[Memory, Decision]]) -> tuple[Memory, Decision]:
    """`decide(sparing=False)`, which is compiled only once a decision needs it.

    A sparing decision has only the first of the quantity's plans, and so compiles sooner.
    It is the same decision, unless its status is `PLAN_TOO_SMALL`.
    """
    if not under_trace():
        memory, decision = decide(sparing=True)
        if int(decision.status) != Status.PLAN_TOO_SMALL:
            return memory, decision
    return decide(sparing=False)


def best(scores: Float[Array, " action"], draw: Array, margin: ArrayLike = 0.0) -> Int[Array, ""]:
    """One of those within `margin` of the top score, picked by `draw` in [0, 1). NaN is lowest."""
    scores = at_least(scores, -jnp.inf)
    tied = (scores >= greatest(scores) - margin).astype(jnp.int32)
    wanted = jnp.minimum((draw * tied.sum()).astype(jnp.int32), tied.sum(dtype=jnp.int32) - 1)

    # A scalar loop, since a running sum costs a CPU far more.
    def skip(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, left = carry
        return index + 1, left - lax.dynamic_index_in_dim(tied, index, keepdims=False)

    end = lax.while_loop(lambda carry: carry[1] >= 0, skip, (jnp.uint32(0), wanted))[0]
    return end.astype(jnp.int32) - 1


def next_draw(key: Array) -> tuple[Array, Array]:
    """The key to keep, and a uniform number."""
    key, used = jax.random.split(key)
    return key, jax.random.uniform(used)
