"""Explorers of worlds with numbered states: what they share, random search, and RDIA."""

import abc
import functools
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jempower import checks
from jempower.checks import as_key
from jempower.control.agents import Agent, Decision, best
from jempower.exploration import gains
from jempower.exploration.counts import Counts
from jempower.models import estimates
from jempower.models.tabular import TabularMDP
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import get, greatest, put, stored
from jempower.runtime.batching import only_if

MAX_PAIRS = MAX_CAPACITY = 2**27
NEVER = np.uint32(2**32 - 1)


class Explorer(Agent):
    """An agent that learns from each state that follows its last decision."""

    label = "explorer"  # in results and pictures

    @abc.abstractmethod
    def restart(self, memory: Any) -> Any:
        """Forget the last decision, so that the jump to a new episode is not learned.

        Give `step` an episode's final state first.
        """


class Memory(NamedTuple):
    counts: Counts
    own: Any  # what the kind of explorer keeps
    time: Int[Array, ""]  # steps since the start
    due: Int[Array, ""]  # the time of the next plan
    pair: Int[Array, ""]  # the last decision; or -1; or -2 less the state in which an episode ended
    restarts: Int[Array, " state"]  # where an episode began after one ended in each state, or -1
    key: Array


class TabularExplorer(Explorer):
    """It knows only the numbers of states and actions.

    `step` reuses the storage of the memory that it is given, so keep only the one that it returns.
    """

    num_states: int = eqx.field(static=True)
    num_actions: int = eqx.field(static=True)
    capacity: int = eqx.field(static=True)

    def _blank(self) -> Any:
        return None

    def _learn(self, own: Any, counts: Counts, pair: Array, after: Array, *before: Array) -> Any:
        """`before` are the earlier counts of the pair and of the transition."""
        return own

    def plan(self, memory: Memory, state: Array) -> tuple[Any, Array]:
        """Work that is done only now and then. Gives its own memory, and when it is next due."""
        return memory.own, jnp.asarray(NEVER)

    @abc.abstractmethod
    def choose(self, own: Any, state: Array, draws: Float[Array, "2"]) -> tuple[Array, Array]:
        """An action and its score, given two uniform numbers."""

    def observe(self, memory: Memory, pair: Array, after: Array) -> Memory:
        counts, *before = memory.counts.add(pair, after)
        own = self._learn(memory.own, counts, pair, after, *before)
        return memory._replace(counts=counts, own=own, time=memory.time + (memory.time < NEVER - 1))

    def init(self, key: Array | int = 0) -> Memory:
        counts = Counts.empty(self.num_states * self.num_actions, self.capacity)
        memory = Memory(
            counts,
            self._blank(),
            jnp.uint32(0),
            jnp.uint32(0),
            jnp.int32(-1),
            jnp.full(self.num_states, -1, jnp.int32),
            as_key(key),
        )
        return jax.tree.map(jnp.copy, memory)

    def restart(self, memory: Memory) -> Memory:
        ended = -2 - memory.pair // self.num_actions
        return memory._replace(pair=jnp.where(memory.pair >= 0, ended, memory.pair))

    @checks.standard_promotion()
    def step(self, memory: Memory, state: Any) -> tuple[Memory, Decision]:
        if not checks.is_traced(state):
            state = checks.whole_number(np.asarray(state)[()], "state", 0)
            if state >= self.num_states:
                raise ValueError(f"state must be below {self.num_states}, got {state}")
        return _step(checks.in_working_precision(self), memory, state)

    def counts(self, memory: Memory) -> Any:
        """The exact counts, as a `scipy.sparse` array of [state * actions + action, next state]."""
        if checks.is_traced(memory) or memory.time.ndim:
            raise TypeError("counts are read on the host, from one explorer's memory")
        return memory.counts.matrix(self.num_states)

    def model(self, memory: Memory, *, corrected: bool = True, **options: Any) -> TabularMDP:
        """What it has learned. Pairs that it never tried stay in place.

        Args:
            corrected: Whether to draw a state's actions together as far as chance explains their
                differences. The raw frequencies of few samples show empowerment that is not there.
            **options: As for `TabularMDP`, such as `layout`.
        """
        return TabularMDP(estimates.table(self.counts(memory), corrected), **options)


@functools.partial(jax.jit, donate_argnames="memory")
def _step(explorer: TabularExplorer, memory: Memory, state: Array) -> tuple[Memory, Decision]:
    state = jnp.asarray(state, jnp.int32)
    known = (state >= 0) & (state < explorer.num_states)
    # A loop of no turn or one, which unlike a branch updates the arrays in place.
    memory = jax.lax.while_loop(
        lambda memory: known & (memory.pair >= 0),
        lambda memory: explorer.observe(memory, memory.pair, state)._replace(
            pair=jnp.full_like(memory.pair, -1)
        ),
        memory,
    )
    ended = jnp.where(known & (memory.pair < -1), -2 - memory.pair, explorer.num_states)
    memory = memory._replace(restarts=memory.restarts.at[ended].set(state, mode="drop"))
    own, due = only_if(
        memory.time >= memory.due,
        lambda x: explorer.plan(*x),
        (memory, state),
        (memory.own, memory.due),
    )
    key, used = jax.random.split(memory.key)
    action, score = explorer.choose(own, state, jax.random.uniform(used, (2,)))
    pair = jnp.where(known, state * explorer.num_actions + action, -1).astype(jnp.int32)
    decision = Decision(action, action, jnp.where(known, score, jnp.nan))
    return memory._replace(own=own, due=due, pair=pair, key=key), decision


def sizes(num_states: Any, num_actions: Any, capacity: Any) -> tuple[int, int, int]:
    """The first arguments of a `TabularExplorer`, checked."""
    states = checks.whole_number(num_states, "num_states")
    actions = checks.whole_number(num_actions, "num_actions")
    room = min(max(2**20, 16 * states * actions), MAX_CAPACITY) if capacity is None else capacity
    room = min(checks.whole_number(room, "capacity"), states**2 * actions)
    if states * actions > MAX_PAIRS or room > MAX_CAPACITY:
        raise checks.TooLargeError(
            f"an explorer holds up to {MAX_PAIRS:,} pairs of state and action, and as many "
            f"distinct transitions; got {states * actions:,} and {room:,}"
        )
    return states, actions, room


def row_of(table: Float[Array, " pair"], state: Array, actions: int) -> Float[Array, " action"]:
    return jax.lax.dynamic_slice_in_dim(table, (state * actions).astype(jnp.uint32), actions)


def any_action(draw: Array, actions: int) -> Array:
    return jnp.minimum(draw * actions, actions - 1).astype(jnp.int32)


class Random(TabularExplorer):
    label = "random"

    def choose(self, own: None, state: Array, draws: Array) -> tuple[Array, Array]:
        return any_action(draws[0], self.num_actions), jnp.zeros(())


class Learned(NamedTuple):
    q: Float[Array, " pair"]
    entropies: Float[Array, " pair"]


class RDIA(TabularExplorer):
    gain: str = eqx.field(static=True)
    learning_rate: AnyArray
    discount: AnyArray
    randomness: AnyArray

    @property
    def label(self) -> str:  # type: ignore[override]
        return "rdia" if self.gain == "entropy" else f"rdia-{self.gain}"

    def _blank(self) -> Learned:
        return Learned(*jnp.zeros((2, self.num_states * self.num_actions)))

    def _learn(
        self, own: Learned, counts: Counts, pair: Array, after: Array, *before: Array
    ) -> Learned:
        (total, same), entropy, old = before, get(own.entropies, pair), get(own.q, pair)
        future = self.discount * greatest(row_of(own.q, after, self.num_actions))
        target = gains.GAINS[self.gain](total, same, entropy) + future
        new = (
            old + self.learning_rate * (target - old),
            entropy + gains.entropy_step(total, same, entropy),
        )
        return Learned(*(put(table, pair, x) for table, x in zip(own, stored(new), strict=True)))

    def choose(self, own: Learned, state: Array, draws: Array) -> tuple[Array, Array]:
        row = row_of(own.q, state, self.num_actions)
        random = draws[1] < self.randomness
        action = jnp.where(random, any_action(draws[0], self.num_actions), best(row, draws[0]))
        return action, get(row, action)


def random(num_states: int, num_actions: int, *, capacity: int | None = None) -> TabularExplorer:
    """An explorer that picks every action with the same chance, and counts what follows.

    Args:
        capacity: Room for this many distinct transitions. By default for all, up to a million or
            16 for each pair of state and action. `run` sets it to what its world needs.
    """
    return Random(*sizes(num_states, num_actions, capacity))


def rdia(
    num_states: int,
    num_actions: int,
    *,
    gain: Literal["probability", "entropy", "kl"] = "entropy",
    learning_rate: float = 0.5,
    discount: float = 0.9,
    randomness: float = 0.1,
    capacity: int | None = None,
) -> TabularExplorer:
    """Reinforcement driven information acquisition (Storck, Hochreiter and Schmidhuber, 1995).

    Q-learning whose reward is how much each step changed the count-based model. The defaults are
    the paper's.

    Args:
        gain: `probability_change`, `entropy_change` or `kl_change`.
        randomness: The chance of a random action.
        capacity: As for `random`.
    """
    if gain not in gains.GAINS:
        raise ValueError(f"gain must be one of {', '.join(gains.GAINS)}, got {gain!r}")
    rates = checks.scalars(
        {"learning_rate": learning_rate}, {"discount": discount, "randomness": randomness}
    )
    for name, rate in rates.items():
        if not checks.is_traced(rate) and not 0 <= rate <= 1 - 1e-9 * (name == "discount"):
            raise ValueError(f"{name} must lie between 0 and 1, got {rate}")
    return RDIA(*sizes(num_states, num_actions, capacity), gain=gain, **rates)  # type: ignore[misc]
