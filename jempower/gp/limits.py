"""Where a system clips its state, and what that does to the other dimensions.

A pendulum that meets its top speed also turns less, and a car that meets a wall also stops. So a
row at a limit tells nothing of the smooth dynamics, in any dimension that reacts to that limit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jempower import checks
from jempower.gp.conditioning import Residuals
from jempower.gp.posterior import Periods
from jempower.gp.transitions import FEWEST_ROWS, Transitions, as_bounds

# A residual of this many deviations is no accident.
SIGNIFICANT = 4.5


def _grain(data: Transitions) -> np.ndarray:
    """float32's rounding, since a log may mix precisions."""
    return 4e-7 * np.maximum(np.abs(data.next_states).max(0), 1e-300)


def _extremes(data: Transitions) -> np.ndarray:
    seen = np.vstack([data.states[:, : data.next_states.shape[1]], data.next_states])
    return np.array([seen.min(0), seen.max(0)])


def piled_up(data: Transitions, periods: Periods) -> np.ndarray:
    """[2, dim]: the extremes at which next states pile up, as clipped ones do; else infinity."""
    dims, extremes = data.next_states.shape[1], _extremes(data)
    limits = as_bounds(None, dims, "")
    for k, grain in enumerate(_grain(data)):
        # Only arrivals count, since a system may also just rest at one value.
        moved = np.abs(data.next_states[:, k] - data.states[:, k]) > grain
        arrivals = np.unique(np.hstack([data.next_states, data.states])[moved], axis=0)
        values = np.sort(arrivals[:, k])
        firsts = np.flatnonzero(np.diff(values, prepend=-np.inf) > grain)
        values, counts = values[firsts], np.diff(firsts, append=len(values))
        if periods[k] or len(values) < 12:
            continue
        # In a rounded column values repeat by chance, so a pile must stand out from those beside.
        rounded = np.mean(counts[1:-1] > 1) > 0.01
        for side, (end, beside) in enumerate([(0, slice(1, 6)), (-1, slice(-6, -1))]):
            least = 5 * counts[beside].max() + 2 if rounded else 2
            if abs(values[end] - extremes[side, k]) <= 2 * grain and counts[end] >= least:
                limits[side, k] = extremes[side, k]
    return limits


def cut_short(data: Transitions, periods: Periods, found: Residuals, odd: np.ndarray) -> np.ndarray:
    """[2, dim]: the extremes at which odd rows stopped, although they should have gone on."""
    extremes, signs = _extremes(data), np.array([[-1], [1]])
    there = abs(data.next_states[odd, None] - extremes) <= 2 * _grain(data)
    short = -signs * found.scores[odd, None] > SIGNIFICANT
    plain = np.array([not period for period in periods[: extremes.shape[1]]])
    return np.where((there & short).any(0) & plain, extremes, signs * np.inf)


def given(limits: Sequence[Any], data: Transitions, periods: Periods) -> np.ndarray:
    """[2, dim], from a (low, high) or None for each dimension."""
    table = as_bounds(limits, data.next_states.shape[1], "limits")
    for k in np.flatnonzero(np.isfinite(table).any(0)).tolist():
        if periods[k]:
            raise ValueError(f"limits[{k}] must be None, since that dimension is an angle")
    if (few := data.free(table).sum(0) < FEWEST_ROWS).any():
        raise ValueError(f"too few next states lie inside limits{checks.first_index(few)}")
    return table


def _met(data: Transitions, limits: np.ndarray) -> np.ndarray:
    """[row, side, dim]: whether a step ended at that limit."""
    gaps = abs(data.next_states[:, None] - limits)
    return ~data.free(limits)[:, None] & (gaps <= gaps[:, ::-1])


def usable(data: Transitions, limits: np.ndarray, reactions: np.ndarray | None) -> np.ndarray:
    """[row, dim]: the changes that no limit touched. Without `reactions`, any may have been."""
    free = data.free(limits)
    if reactions is None:
        whole = free.all(1, keepdims=True)
        return free & whole if whole.sum() >= max(FEWEST_ROWS, len(free) / 4) else free
    touched = _met(data, limits).reshape(len(free), -1) @ reactions.any(0).reshape(limits.size, -1)
    return free & ~touched if (free & ~touched).sum(0).min() >= FEWEST_ROWS else free


def react(
    data: Transitions, periods: Periods, limits: np.ndarray, found: Residuals
) -> tuple[np.ndarray, np.ndarray]:
    """The `Posterior.reactions` that explain the rows at a limit, and the rows that none does.

    `found` is of a fit without those rows.
    """
    met, dims = _met(data, limits), limits.shape[1]
    expected = data.next_states - found.errors
    reactions, odd = np.zeros((2, 2, dims, dims)), np.zeros(len(met), bool)
    for side, j in np.argwhere(met.any(0)):
        for k in range(dims):
            if not len(rows := np.flatnonzero(met[:, side, j] & ~met[:, :, k].any(1))):
                continue
            causes = np.array([limits[side, j] - expected[rows, j], expected[rows, k]])
            causes = causes[: 1 if periods[k] else 2] / found.stds[rows, k]
            scores = found.scores[rows, k]
            sizes = causes @ scores / np.maximum((causes**2).sum(1), 1e-300)
            left = scores - sizes[:, None] * causes
            stops = not periods[k] and not data.next_states[rows, k].any()
            kind = 1 if stops else np.argmin((left**2).sum(1).round(6))
            if scores @ scores - left[kind] @ left[kind] > max(SIGNIFICANT**2, scores @ scores / 2):
                reactions[kind, side, j, k] = -1 if stops else sizes[kind]
                scores = np.where(abs(left[kind]) > 0.2 * abs(scores), left[kind], 0)
            odd[rows] |= abs(scores) > 2 * SIGNIFICANT
    for side, j in np.argwhere(
        np.isfinite(limits) & ~met.any(0)
    ):  # It is taken to mirror the other.
        reactions[:, side, j] = reactions[:, 1 - side, j]
    return reactions, odd
