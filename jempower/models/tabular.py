"""Worlds with numbered states and actions."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int

from jempower import checks
from jempower.base import Model
from jempower.models import estimates, search
from jempower.models.layout import Layout
from jempower.models.search import Listed
from jempower.models.sparse import SparseRows
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray


def _integers(values: Any, name: str) -> AnyArray:
    array = checks.as_array(values, name)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    return array if checks.is_traced(array) else array.astype(int)


def _transition_name(actions: int) -> Any:
    return lambda row: "the successors of state {} under action {}".format(*divmod(row, actions))


def _from_dense(transitions: Any) -> tuple[SparseRows, int]:
    if hasattr(transitions, "tocsr"):
        raise TypeError("give sparse transitions as a list, with one matrix for each action")
    table = checks.as_array(transitions, "transitions")
    if table.ndim != 3 or not table.size or table.shape[0] != table.shape[2]:
        hint = ""
        if table.ndim == 3 and table.shape[1] == table.shape[2]:
            hint = ". If it is [action, state, next state], pass transitions.transpose(1, 0, 2)"
        elif table.ndim == 3 and table.shape[0] == table.shape[1]:
            hint = ". If it is [state, next state, action], pass transitions.transpose(0, 2, 1)"
        raise ValueError(
            f"transitions must have shape [state, action, next state], "
            f"got shape {table.shape}{hint}"
        )
    states, actions, _ = table.shape
    try:
        return SparseRows.from_dense(table.reshape(-1, states), _transition_name(actions)), actions
    except ValueError as error:
        for axis in (0, 1):
            if checks.are_distributions(np.moveaxis(table, axis, -1)).all():
                raise ValueError(
                    f"{error}. The table sums to 1 along axis {axis}, so its axes are in another "
                    "order than [state, action, next state]"
                ) from None
        raise


def _from_matrices(matrices: Any) -> SparseRows:
    from scipy import sparse

    parts = [sparse.csr_array(x) for x in matrices]
    if len(shapes := {x.shape for x in parts}) > 1 or len(set(parts[0].shape)) > 1:
        raise ValueError(f"each action's matrix must have shape [state, next state], got {shapes}")
    states = parts[0].shape[0]
    table = sparse.vstack(parts, "csr")[
        np.arange(len(parts) * states).reshape(-1, states).T.ravel()
    ]
    name = _transition_name(len(parts))
    return SparseRows.of(
        np.diff(table.indptr), table.indices, table.data.astype(float), states, name
    )


def _flatten(lists: Any, name: str) -> tuple[np.ndarray, AnyArray]:
    """The [state, action] lengths of nested lists that may be ragged, and all their entries."""
    if hasattr(lists, "shape") and lists.dtype != object:
        if lists.ndim != 3:
            raise ValueError(
                f"{name} must have shape [state, action, entry], got shape {lists.shape}"
            )
        return np.full(lists.shape[:2], lists.shape[2]), lists.ravel()
    try:
        lengths = [[len(row) for row in state] for state in lists]
    except TypeError:
        raise ValueError(
            f"{name}[state][action] must be a list for each state and action"
        ) from None
    if uneven := [s for s, row in enumerate(lengths) if len(row) != len(lengths[0])]:
        raise ValueError(
            f"every state needs the same actions, but {name} has {len(lengths[0])} for state 0 and "
            f"{len(lengths[uneven[0]])} for state {uneven[0]}"
        )
    return np.array(lengths, int), [entry for state in lists for row in state for entry in row]


def _sensor(sensor: Any, states: int) -> SparseRows:
    name = "the sensor's observations of state {}".format
    table = sensor.tocsr() if hasattr(sensor, "tocsr") else checks.as_array(sensor, "sensor")
    if table.ndim not in (1, 2) or table.shape[0] != states:
        raise ValueError(
            f"sensor must have shape [state, observation] or [state], with {states} states, "
            f"got shape {table.shape}"
        )
    if hasattr(table, "indptr"):
        values = table.data.astype(float)
        return SparseRows.of(np.diff(table.indptr), table.indices, values, table.shape[1], name)
    if table.ndim == 2:
        return SparseRows.from_dense(table, name)
    labels = _integers(table, "a sensor of shape [state]")
    if checks.is_traced(labels):
        raise TypeError("a traced sensor must have shape [state, observation]")
    labels = np.unique(labels, return_inverse=True)[1]
    return SparseRows.of(np.ones(states, int), labels, np.ones(states), int(labels.max()) + 1, name)


class TabularMDP(Model):
    """A Markov decision process without rewards. An immutable pytree, stored sparsely.

    Args:
        transitions: p(next state | state, action), of shape [state, action, next state]; or a list
            with one `scipy.sparse` matrix of shape [state, next state] for each action.
        sensor: p(observation | state), of shape [state, observation], dense or `scipy.sparse`;
            or one integer observation for each state. By default the state itself is seen.
        layout: Where the states lie in pictures.
        states: What each number stands for, if anything.
        name: The title of its maps.
    """

    state_ndim: ClassVar[int] = 0
    tabular: ClassVar[bool] = True

    transitions: SparseRows  # with a row for each state and action
    sensor: SparseRows | None
    layout: Layout | None
    listed: Listed | None = eqx.field(static=True)
    fanout: int = eqx.field(static=True)  # a bound on one state's distinct successors
    name: str = eqx.field(static=True)

    def __init__(
        self,
        transitions: Any,
        *,
        sensor: Any = None,
        layout: Layout | None = None,
        states: Sequence[Any] | None = None,
        name: str = "",
    ) -> None:
        if isinstance(transitions, SparseRows):
            rows, actions = transitions, (len(transitions.offsets) - 1) // transitions.outcomes
        elif isinstance(transitions, list | tuple) and any(
            hasattr(x, "tocsr") for x in transitions
        ):
            rows, actions = _from_matrices(transitions), len(transitions)
        else:
            rows, actions = _from_dense(transitions)
        self.transitions = rows
        ready = sensor is None or isinstance(sensor, SparseRows)
        self.sensor = sensor if ready else _sensor(sensor, rows.outcomes)
        if layout is not None and len(layout.cells) != rows.outcomes:
            raise ValueError(f"the layout has {len(layout.cells)} states, not {rows.outcomes}")
        self.layout, self.name = layout, name
        self.listed = states if isinstance(states, Listed | None) else Listed(states)
        if states is not None and len(states) != rows.outcomes:
            raise ValueError(f"states lists {len(states)} states, not {rows.outcomes}")
        if checks.is_traced(rows.offsets, rows.columns):
            self.fanout = min(actions * rows.width, rows.outcomes)
        else:
            self.fanout = int(np.diff(rows.pattern(actions).indptr).max())

    @classmethod
    def from_successors(
        cls, successors: Any, probabilities: Any = None, **options: Any
    ) -> "TabularMDP":
        """A world from what can follow each state and action. No dense table is made.

        Args:
            successors: `successors[state][action]` lists the possible next states, as an array
                or as ragged lists. Repeats are summed. Without `probabilities`, it is the one
                certain next state.
            probabilities: In the same arrangement.
            **options: As for `TabularMDP`.
        """
        if probabilities is None:
            successors = _integers(successors, "successors")
            if successors.ndim != 2:
                raise ValueError(
                    "without probabilities, successors must have shape [state, action], "
                    f"got shape {successors.shape}"
                )
            successors, probabilities = successors[..., None], np.ones((*successors.shape, 1))
        lengths, columns = _flatten(successors, "successors")
        other_lengths, values = _flatten(probabilities, "probabilities")
        if not lengths.size or lengths.shape != other_lengths.shape:
            raise ValueError(
                "successors and probabilities must have the same states and actions, at least one "
                f"of each; got {lengths.shape} and {other_lengths.shape}"
            )
        if (differ := lengths != other_lengths).any():
            raise ValueError(
                f"successors and probabilities differ in length at {checks.first_index(differ)}"
            )
        columns, values = (
            _integers(columns, "successors"),
            checks.as_floats(values, "probabilities"),
        )
        name = _transition_name(lengths.shape[1])
        return cls(SparseRows.of(lengths.ravel(), columns, values, len(lengths), name), **options)

    @classmethod
    def from_function(
        cls,
        step: Callable[[Any, Any], Any],
        start: Hashable,
        actions: Sequence[Any],
        *,
        terminal: Callable[[Any], bool] | None = None,
        sensor: Callable[[Any], Hashable] | None = None,
        max_states: int = search.MAX_STATES,
        **options: Any,
    ) -> "TabularMDP":
        """The states that a plain Python step can reach from `start`, which is number 0.

        Args:
            step: `step(state, action)` gives the next state, or a dict of next states' chances.
                States can be anything hashable. `.states` lists them.
            terminal: `terminal(state)`. All such states become one, `None`, which is never left.
            sensor: `sensor(state)` gives what counts, which can be anything hashable.
            max_states: The search is refused past this many.
        """
        states, successors, chances = search.explore(step, start, actions, terminal, max_states)
        if sensor is not None:
            options["sensor"] = search.numbered(
                [(x is None, x is None or sensor(x)) for x in states]
            )[0]
        return cls.from_successors(successors, chances, states=states, **options)

    @classmethod
    def from_transitions(
        cls, states: Any, actions: Any, next_states: Any, *, corrected: bool = True, **options: Any
    ) -> "TabularMDP":
        """The table that a log of discrete transitions shows. Pairs never tried stay in place.

        Args:
            states: For each transition, a number from 0, or anything hashable, or a row of
                integers. Unless they are numbers, `.states` lists them.
            actions: Likewise. Unless they are numbers, they are numbered in sorted order.
            corrected: Whether to draw a state's actions together as far as chance explains their
                differences. The raw frequencies of few samples show empowerment that is not there.
        """
        counts, listed = search.count(states, actions, next_states)
        return cls(estimates.table(counts, corrected), states=listed, **options)

    @classmethod
    def from_gymnasium(cls, env: Any, **options: Any) -> "TabularMDP":
        """The table `P` of a toy-text environment, such as FrozenLake, Taxi or CliffWalking.

        A state in which an episode can end becomes absorbing. Wrappers are ignored.
        """
        from jempower.models import toy_text

        successors, probabilities = toy_text.read_table(env)
        described = {
            "layout": toy_text.layout(env),
            "name": getattr(getattr(env, "spec", None), "id", ""),
        }
        return cls.from_successors(successors, probabilities, **described | options)

    @property
    def num_actions(self) -> int:
        return (len(self.transitions.offsets) - 1) // self.num_states

    @property
    def num_states(self) -> int:
        return self.transitions.outcomes

    @property
    def deterministic(self) -> bool:
        return self.transitions.width == 1 and (self.sensor is None or self.sensor.width == 1)

    def describe(self) -> dict[str, Any]:
        sizes = {"num_states": self.num_states, "num_actions": self.num_actions}
        return {"model": self.name, **sizes, "sensor": self.sensor is not None}

    def ready(self, state: Any) -> tuple["TabularMDP", Facts]:
        return self, Facts(one_precision=True)

    @property
    def default_states(self) -> np.ndarray:
        return np.arange(self.num_states)

    @property
    def states(self) -> Sequence[Any]:
        """What each state's number stands for. `.states.index(state)` gives the number."""
        return range(self.num_states) if self.listed is None else self.listed

    @property
    def actions(self) -> np.ndarray:
        return np.arange(self.num_actions)

    def __repr__(self) -> str:
        sizes = f"{self.num_states:,} states, {self.num_actions} actions"
        seen = "" if self.sensor is None else f", {self.sensor.outcomes:,} observations"
        return f"TabularMDP({self.name!r}, {sizes}{seen})"

    def stages(self, horizon: int) -> list[tuple[SparseRows, int]]:
        """The tables between a state and what is finally seen, each with its number of actions."""
        sensing = [] if self.sensor is None else [(self.sensor, 1)]
        return [(self.transitions, self.num_actions)] * horizon + sensing

    def replace(self, **changes: Any) -> "TabularMDP":
        """A copy with some of the constructor's arguments changed."""
        options = {key: getattr(self, key) for key in ("transitions", "sensor", "layout", "name")}
        options["states"] = self.listed
        return TabularMDP(**options | changes)

    def to_dense(self) -> np.ndarray:
        """The transitions as [state, action, next state]."""
        return self.transitions.matrix().toarray().reshape(self.num_states, self.num_actions, -1)

    @checks.standard_promotion()
    def sample(self, state: Any, action: Any, key: Array) -> Int[Array, ""]:
        """A next state, drawn with a `jax.random` key."""
        rows = checks.in_working_precision(self.transitions)
        return rows.draw(state * self.num_actions + action, jax.random.uniform(key))

    def state_at(self, row: int, column: int, panel: str | None = None) -> int:
        """The state drawn at this cell of a panel, by default the first that is drawn."""
        if self.layout is None:
            raise ValueError("this model has no layout")
        index = self.layout.panel_index(self.layout.featured[0] if panel is None else panel)
        found = np.flatnonzero((self.layout.cells == (index, row, column)).all(1))
        if not len(found):
            raise ValueError(f"no state lies at row {row}, column {column}")
        return int(found[0])

    def as_states(self, states: Any, name: str) -> AnyArray:
        """State numbers, checked."""
        states = _integers(states, name)
        if (
            not checks.is_traced(states)
            and (bad := (states < 0) | (states >= self.num_states)).any()
        ):
            raise ValueError(
                f"{name}{checks.first_index(bad)} is {states[bad][0]}, but the model's states are "
                f"0 to {self.num_states - 1}"
            )
        return states
