"""Numbering the states of a world outside JAX: by a search, or from a log."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jempower import checks
from jempower.models.sparse import compressed

MAX_STATES, MAX_PAIRS = 10**6, 2**27


class Listed(tuple):
    """States in the order of their numbers. JAX compares it at every call: by identity."""

    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__  # type: ignore[assignment]


def numbered(things: Iterable[Hashable]) -> tuple[np.ndarray, list[Hashable]]:
    """A number for each, and the distinct ones in the order of their first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(x, len(numbers)) for x in things], int), list(numbers)


def explore(
    step: Callable, start: Any, actions: Sequence[Any], terminal: Callable | None, limit: int
) -> tuple[list[Any], list, list]:
    """Breadth first. Gives the states, and for each state and action its successors and chances."""
    numbers: dict[Hashable, int] = {}
    states, successors, chances = [], [], []  # type: ignore[var-annotated]
    actions, limit = list(actions), checks.whole_number(limit, "max_states")

    def number(state: Any) -> int:
        try:
            if state is None or state != state:
                raise ValueError(f"a state cannot be {state}; does step return the next one?")
            hash(state)
        except (TypeError, ValueError) as error:
            if type(state).__hash__ is not None and not isinstance(error, TypeError):
                raise
            raise TypeError(
                f"a state must be hashable, such as a tuple; got {state!r:.60}"
            ) from None
        if isinstance(state, tuple) and any(x != x for x in state):
            raise ValueError(f"the state {state!r:.60} holds NaN")
        state = None if terminal is not None and terminal(state) else state
        if state not in numbers:
            if len(states) == limit:
                raise checks.TooLargeError(
                    f"the search passed max_states={limit:,}, at {state!r:.60}. Leave clocks and "
                    "scores out of the state, or raise the limit"
                )
            numbers[state] = len(states)
            states.append(state)
        return numbers[state]

    number(start)
    for own, state in enumerate(states):
        rows = [{own: 1.0} if state is None else step(state, action) for action in actions]
        rows = [x if isinstance(x, Mapping) else [(x, 1.0)] for x in rows]
        rows = [
            [x for x in row.items() if x[1] != 0] if isinstance(row, Mapping) else row
            for row in rows
        ]
        successors.append([[own if state is None else number(x) for x, _ in row] for row in rows])  # type: ignore[misc]
        chances.append([[chance for _, chance in row] for row in rows])  # type: ignore[misc]
    return states, successors, chances


def _codes(name: str, values: list[Any]) -> tuple[np.ndarray, list[Hashable] | None]:
    """Numbers from 0 are kept. Anything else is numbered, in sorted order if it has one."""
    values = [tuple(x) if isinstance(x, list) else x for x in values]
    if any(x != x or (isinstance(x, tuple) and any(y != y for y in x)) for x in values):
        raise ValueError(f"the {name} hold NaN")
    if all(isinstance(x, int | float | np.number) for x in values):
        if (np.mod(values, 1) != 0).any():
            raise ValueError(f"the {name} are not whole numbers; for continuous ones, use gp.fit")
        if min(values) >= 0 and max(values) < max(4 * len(values), 2**16):
            return np.array(values, int), None
    codes, distinct = numbered(values)
    try:
        order = sorted(range(len(distinct)), key=distinct.__getitem__)  # type: ignore[arg-type]
    except TypeError:
        return codes, distinct
    return np.argsort(order)[codes], [distinct[k] for k in order]


def count(states: Any, actions: Any, next_states: Any) -> tuple[Any, list[Hashable] | None]:
    """Sparse [pair, next state] counts, and what the states' numbers stand for."""
    columns = [
        x.tolist() if hasattr(x, "tolist") else list(x) for x in (states, actions, next_states)
    ]
    if len(lengths := {len(x) for x in columns}) > 1 or not columns[0]:
        raise ValueError(
            f"each transition needs a state, an action and a next state; got lengths {lengths}"
        )
    (places, listed), taken = (
        _codes("states", columns[0] + columns[2]),
        _codes("actions", columns[1])[0],
    )
    shape = (places.max() + 1) * (taken.max() + 1), places.max() + 1
    checks.require_room(shape[0], "the pairs of state and action", "number them densely", MAX_PAIRS)
    before, after = places.reshape(2, -1)
    pairs = before * (taken.max() + 1) + taken
    return compressed((np.ones(len(pairs), int), (pairs, after)), shape=shape), listed
