"""Logged transitions: checks, scales, and the limits at which a state saturates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jempower import checks
from jempower.gp import posterior as gp
from jempower.gp.posterior import Periods
from jempower.numerics.angles import turns, wrap

FEWEST_ROWS, MOST_ROWS, MOST_INPUTS = 10, 2**24, 64
MOST_ACTIONS = 32


class Transitions(NamedTuple):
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
        return wrap(self.next_states - self.states, turns(periods))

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


def find_limits(data: Transitions, periods: Periods) -> np.ndarray:
    """[2, dim]: the extremes at which next states pile up, as clipped ones do; else infinity."""
    limits = np.full((2, len(periods)), np.inf) * [[-1], [1]]
    for k, period in enumerate(periods):
        # In steps of float32's rounding, since a log may mix precisions.
        grain = 4e-7 * max(np.abs(data.next_states[:, k]).max(), 1e-300)
        # Only arrivals count, since a system may also just rest at one value.
        moved = np.abs(data.next_states[:, k] - data.states[:, k]) > grain
        arrivals = np.unique(np.hstack([data.states, data.next_states])[moved], axis=0)
        values = np.sort(arrivals[:, len(periods) + k])
        firsts = np.flatnonzero(np.diff(values, prepend=-np.inf) > grain)
        values, counts = values[firsts], np.diff(firsts, append=len(values))
        if period or len(values) < 12:
            continue
        seen = np.concatenate([data.states[:, k], data.next_states[:, k]])
        for side, (end, beside, extreme) in enumerate(
            [(0, slice(1, 6), seen.min()), (-1, slice(-6, -1), seen.max())]
        ):
            # In a rounded column every value repeats, so the pile must stand out from those beside.
            if (
                abs(values[end] - extreme) <= 2 * grain
                and counts[end] >= 5 * counts[beside].max() - 3
            ):
                limits[side, k] = extreme
    return limits


def given_limits(limits: Sequence[Any], data: Transitions, periods: Periods) -> np.ndarray:
    """[2, dim], from a (low, high) or None for each dimension."""
    if len(limits) != len(periods):
        raise ValueError(f"limits must have {len(periods)} entries, got {len(limits)}")
    table = np.full((2, len(periods)), np.inf) * [[-1], [1]]
    for k, pair in enumerate(limits):
        if pair is not None:
            span = checks.as_floats(pair, "limits")
            if span.shape != (2,) or not span[0] < span[1] or periods[k]:
                raise ValueError(
                    f"limits[{k}] must be (low, high), or None as it is for an angle; got {pair}"
                )
            table[:, k] = span
    if (few := data.free(table).sum(0) < FEWEST_ROWS).any():
        raise ValueError(f"too few next states lie inside limits{checks.first_index(few)}")
    return table
