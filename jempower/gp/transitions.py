"""Logged transitions: checks, scales, and which of them follow one another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jempower import checks
from jempower.gp import posterior as gp
from jempower.gp.posterior import Periods
from jempower.numerics.angles import turns, wrap

FEWEST_ROWS, MOST_ROWS, MOST_INPUTS = 10, 2**24, 64
MOST_ACTIONS = 32
# The bits of a row's mark: its episode failed; it is unlike the rest; no next state was logged.
TERMINATED, ODD, UNSEEN = 1, 2, 4


class Transitions(NamedTuple):
    """A state may go on with its past, which the next state then lacks."""

    states: np.ndarray  # [row, dim]
    actions: np.ndarray  # [row, control]
    next_states: np.ndarray  # [row, dim]

    @classmethod
    def of(cls, states: Any, actions: Any, next_states: Any) -> "Transitions":
        """Checked copies in float64. A vector is one column."""
        arrays = []
        for name, values in zip(cls._fields, (states, actions, next_states), strict=True):
            array = checks.as_floats(values, name)
            if checks.is_traced(array):
                raise TypeError("a model is fitted on the host, so its data cannot be traced")
            if array.ndim not in (1, 2) or array.shape[1:] == (0,):
                raise ValueError(f"{name} must have shape [row, column], got shape {array.shape}")
            checks.require_finite(array, name)
            arrays.append(np.array(array[:, None] if array.ndim == 1 else array))
        data = cls(*arrays)
        if len(data.actions) != len(data.states) or data.states.shape != data.next_states.shape:
            shapes = ", ".join(f"{name} {x.shape}" for name, x in data._asdict().items())
            raise ValueError(
                f"each transition needs a state, an action and a next state; got shapes {shapes}"
            )
        inputs = data.states.shape[1] + data.actions.shape[1]
        if len(data.states) > MOST_ROWS or inputs > MOST_INPUTS:
            raise checks.TooLargeError(
                f"{len(data.states):,} transitions with {inputs:,} state and action columns are "
                f"past the limits of {MOST_ROWS:,} and {MOST_INPUTS}. Rows are transitions"
            )
        return data

    def take(self, rows: Any) -> "Transitions":
        return Transitions(*(x[rows] for x in self))

    def inputs(self, periods: Periods) -> np.ndarray:
        """[row, feature]"""
        return np.hstack([gp.features(self.states, periods, np), self.actions])

    def changes(self, periods: Periods) -> np.ndarray:
        """[row, dim]. An angle takes the shorter way round."""
        dims = self.next_states.shape[1]
        return wrap(self.next_states - self.states[:, :dims], turns(periods[:dims]))

    def ages(self, periods: Periods) -> np.ndarray:
        """For each row, how many of those just before it lead up to it without a break."""
        dims, rows = self.next_states.shape[1], np.arange(len(self.states))
        jumps = wrap(self.states[1:, :dims] - self.next_states[:-1], turns(periods[:dims]))
        starts = np.append(True, (abs(jumps) > 1e-5 * spread(self.next_states)).any(1))
        return rows - np.maximum.accumulate(rows * starts)

    def with_past(self, lags: int, periods: Periods) -> tuple["Transitions", np.ndarray]:
        """The rows that have so many steps before them, and their numbers.

        Each state is followed by the change and the action of each of those steps, latest first.
        """
        if not lags:
            return self, np.arange(len(self.states))
        rows = np.flatnonzero(self.ages(periods) >= lags)
        steps = np.hstack([self.changes(periods), self.actions])
        states = np.hstack([self.states[rows], *(steps[rows - n - 1] for n in range(lags))])
        if len(rows) < FEWEST_ROWS or states.shape[1] > MOST_INPUTS:
            raise ValueError(
                f"lags={lags} needs {FEWEST_ROWS} rows whose earlier steps are the rows just "
                f"before them, and at most {MOST_INPUTS} inputs; "
                f"got {len(rows)} and {states.shape[1]}"
            )
        return self.take(rows)._replace(states=states), rows

    def free(self, limits: np.ndarray) -> np.ndarray:
        """[row, dim]: whether the change is seen whole, and was not cut short by a limit."""
        after = self.next_states
        # Noisy measurements of a state at its limit scatter as far inside it as outside.
        beyond = np.maximum(limits[0] - after, after - limits[1]).max(0)
        least = 1e-6 * np.abs(after).max(0)
        margin = np.maximum(np.minimum(3 * beyond, 0.05 * np.ptp(after, axis=0)), least)
        return (after > limits[0] + margin) & (after < limits[1] - margin)

    def scales(self, periods: Periods) -> np.ndarray:
        """[input]: the spread of each dimension and action. An angle's is across the circle."""
        raw = spread(np.hstack([self.states, self.actions]))
        for k, period in enumerate(periods):
            if period:
                circle = gp.features(self.states[:, [k]], [period], np)
                raw[k] = np.sqrt(circle.var(0).sum()) if np.ptp(circle, axis=0).max() > 1e-12 else 1
        return raw


def spread(columns: np.ndarray) -> np.ndarray:
    """Standard deviations. A column that is constant, but for rounding, gets its size or 1."""
    size = np.abs(columns).max(0)
    return np.where(columns.std(0) > 1e-13 * size, columns.std(0), np.where(size > 0, size, 1.0))


def require_enough(data: Transitions) -> None:
    rows = np.hstack(data)
    distinct = len(np.unique(rows[:1000], axis=0))
    if distinct < FEWEST_ROWS and (distinct := len(np.unique(rows, axis=0))) < FEWEST_ROWS:
        raise ValueError(
            f"too few rows: a fit needs at least {FEWEST_ROWS} distinct transitions, got {distinct}"
        )


def distinct_actions(data: Transitions) -> np.ndarray:
    """The logged actions as [action, control], if they are few."""
    actions = np.unique(data.actions, axis=0)
    if len(actions) > min(MOST_ACTIONS, max(len(data.actions) // 2, 8)):
        raise ValueError(
            f"the log has {len(actions):,} distinct actions in {len(data.actions):,} rows, so they "
            "seem continuous. Name those to plan with: action_set=[...], or --action-set"
        )
    return actions


def marks_of(terminated: Any, count: int) -> np.ndarray:
    """Each row's mark, from flags that may be None."""
    flags = np.zeros(count, bool) if terminated is None else np.asarray(terminated)
    if flags.shape != (count,) or not np.isin(flags, (0, 1)).all():
        raise ValueError(
            f"terminated must be true or false for each of the {count:,} rows, got {flags!r:.60}"
        )
    return flags.astype(np.uint8) * TERMINATED


def as_bounds(pairs: Sequence[Any] | None, dims: int, name: str) -> np.ndarray:
    """[2, dim], from a (low, high) or None for each dimension."""
    if pairs is not None and len(pairs) != dims:
        raise ValueError(f"{name} must have {dims} entries, got {len(pairs)}")
    table = np.full((2, dims), np.inf) * [[-1], [1]]
    for k, pair in enumerate(() if pairs is None else pairs):
        if pair is not None:
            span = checks.as_floats(pair, name)
            if span.shape != (2,) or not span[0] < span[1]:
                raise ValueError(f"{name}[{k}] must be (low, high) or None, got {pair}")
            table[:, k] = span
    return table
