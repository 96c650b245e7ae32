"""Transitions from a CSV log: one in each row, or a time series in episodes."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jempower.gp.columns import Columns, split_unit
from jempower.gp.failure import bounds_between
from jempower.shortfalls import warn_once

NEXT_NAMES = ("next_{}", "{}_next", "{}'")
EPISODE_NAMES, TIME_NAMES = (
    ("episode", "episode_id"),
    ("time", "t", "timestamp", "timestep", "step"),
)
END_NAMES = "terminated", "truncated", "done"
# A step counts as regular within this share of the usual one.
JITTER = 0.05
# More transitions than this share, with a cell missing, show a wrong column or a broken log.
MOST_MISSING = 0.2


class Log(NamedTuple):
    """The arguments of `fit`, and how they were read."""

    states: np.ndarray
    actions: np.ndarray
    next_states: np.ndarray
    names: tuple[str, ...]  # of the state's columns, as the file has them, without units
    units: tuple[str, ...]
    description: str
    terminated: np.ndarray | None
    periods: tuple[float | None, ...]

    def __repr__(self) -> str:
        return f"Log({self.description})"


def _too_many(missing: np.ndarray) -> bool:
    return missing.sum() > max(MOST_MISSING * len(missing), 2)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _next_columns(table: Columns, state: list[str]) -> list[str]:
    """Each state column's partner, or none at all."""
    bare = [split_unit(name)[0] for name in state]
    found = [next(filter(table.has, (f.format(name) for f in NEXT_NAMES)), "") for name in bare]
    if any(found) and not all(found):
        lacking = bare[found.index("")]
        raise ValueError(
            f"{table.path} has the column {next(filter(None, found))!r} but no 'next_{lacking}'; "
            "name the next state's columns with next_state=, or --next"
        )
    return list(filter(None, found))


def _times(table: Columns, name: str) -> np.ndarray:
    cells = table.texts(name)
    if not cells.str.match(r"\d{4}-\d\d-\d\d").any():
        return table.numbers(name)
    import pandas

    stamps = pandas.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    table.require(name, stamps.notna().to_numpy(), "is no ISO 8601 time")
    return (stamps - stamps.min()).dt.total_seconds().to_numpy()


def _in_file_order(table: Columns, episodes: np.ndarray, name: str) -> np.ndarray:
    known = np.flatnonzero(episodes >= 0)
    starts = known[np.diff(episodes[known], prepend=-1) != 0]
    firsts = np.unique(episodes[starts], return_index=True)[1]
    if len(again := np.delete(starts, firsts)):
        cause = "an earlier episode comes back, so the order of its rows needs a time column"
        raise table.fault(again[0], name, cause)
    rows = np.flatnonzero((np.diff(episodes) == 0) & (episodes[1:] >= 0))
    return np.array([rows, rows + 1])


def _in_time_order(
    table: Columns, episodes: np.ndarray, times: np.ndarray, name: str
) -> tuple[np.ndarray, str]:
    order = np.lexsort((times, episodes))
    order = order[(episodes[order] >= 0) & ~np.isnan(times[order])]
    pairs = np.array([order[:-1], order[1:]])[:, np.diff(episodes[order]) == 0]
    steps = times[pairs[1]] - times[pairs[0]]
    for first, second in pairs[:, steps == 0].T:
        if not table.cells.iloc[first].equals(table.cells.iloc[second]):
            cause = f"the time and the episode are those of line {table.lines[first]} again"
            raise table.fault(second, name, cause)
    pairs, steps = pairs[:, steps > 0], steps[steps > 0]
    if not len(steps):
        return pairs, ""
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    # Times that are printed with few decimals step by one unit more or less.
    units = (
        10.0**-k
        for k in range(7)
        if np.allclose(times, times.round(k), 1e-15, 1e-9, equal_nan=True)
    )
    unit = next(units, 0)
    regular = abs(steps - usual) <= max(JITTER * usual, 1.01 * unit * (5 * unit <= usual))
    if regular.mean() < 0.5:
        raise ValueError(
            f"{table.path}, column {name!r}: the steps run from {steps.min():g} to "
            f"{steps.max():g}, and a model needs one length of step. Resample the log"
        )
    if np.sum(~regular) > 1 + 0.1 * len(steps):
        warn_once(
            [
                f"{np.sum(~regular):,} of {len(steps):,} steps "
                f"in {name!r} are irregular, and left out"
            ]
        )
    skipped = f"; {np.sum(~regular):,} gaps or irregular steps left out" * (not regular.all())
    return pairs[:, regular], f", steps of {usual:.6g} in {name!r}{skipped}"


def _series(
    table: Columns, episode: str | bool | None, time: str | None, used: list[int], ends: Any
) -> tuple[np.ndarray, str]:
    """[2, transition]: the rows before and after each step. `ends` flags episodes' last rows."""

    def usual(names: tuple[str, ...]) -> str | None:
        return next((n for n in names if table.has(n) and table.index(n) not in used), None)

    episode = usual(EPISODE_NAMES) if episode is None or episode is True else episode
    if episode is None and ends is None:
        raise ValueError(
            f"{table.path} has no next_ columns and no 'episode' column. Name the next state's "
            "columns with --next, or the episodes' with --episode; for one unbroken run, give "
            "--episode none (in Python, next_state=, episode= or episode=False)"
        )
    episodes = np.zeros(len(table.lines), int) if ends is None else np.cumsum(ends) - ends
    if episode:
        labels = table.texts(episode).str.casefold()
        episodes = labels.where(labels != "").factorize()[0]
    count = episodes.max(initial=-1) + 1
    counted = f"{count:,} episode{'s' * int(count != 1)}"
    time = time or usual(TIME_NAMES)
    times = _times(table, time) if time else np.zeros(len(episodes))
    lacking = (episodes < 0) | np.isnan(times)
    if _too_many(lacking):
        row = int(lacking.argmax())
        cause = f"the cell is empty or NaN, as it is in {lacking.sum():,} of {len(lacking):,} rows"
        raise table.fault(row, str(episode if episodes[row] < 0 else time), cause)
    counted += f" ({lacking.sum():,} rows without a time or episode left out)" * bool(lacking.any())
    if time:
        pairs, remark = _in_time_order(table, episodes, times, time)
        return pairs, counted + remark
    return _in_file_order(table, episodes, str(episode)), counted + ", in the order of the rows"


def _endings(table: Columns, terminated: str | bool | None) -> tuple[Any, Any]:
    """For each row, whether it marks a failure, and whether any end. None without such columns."""
    found = {name: table.flags(name) for name in END_NAMES if table.has(name)}
    failed = None if terminated is False else found.get("terminated")
    if isinstance(terminated, str):
        failed = found["named"] = table.flags(terminated)
    if failed is None and terminated is not False and "done" in found:
        failed = found["done"] & np.logical_not(found.get("truncated", False))
        if "truncated" not in found and failed.any():
            raise ValueError(
                f"{table.path} has a column 'done', which may mark failures or only time limits. "
                "Give --terminated done or --terminated none (in Python, 'done' or False)"
            )
    return failed, np.any([*found.values()], 0) if found else None


def _failed_steps(
    failed: np.ndarray, pairs: np.ndarray, states: np.ndarray, acted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, str]:
    """A series' pairs, where -1 is a next state that was not logged; and which of them failed.

    A flag on an episode's last row may say that its state has failed, or that its action did.
    """
    last = failed & ~np.isin(np.arange(len(failed)), pairs[0])
    known = ~np.isnan(states).any(1)
    if not acted[last].all() or not bounds_between(states[known], last[known])[1].any():
        return pairs, (failed & ~last)[pairs[0]] | last[pairs[1]], ""
    pairs = np.hstack([pairs, [np.flatnonzero(last), np.full(last.sum(), -1)]])
    order = np.append(np.arange(len(pairs[0]) - last.sum()), np.zeros(last.sum()))
    places = np.zeros(len(failed))
    places[pairs[1, : -last.sum()]] = order[: -last.sum()] + 0.5
    order[-last.sum() :] = places[last]  # Each comes after the step that led to it.
    pairs = pairs[:, np.argsort(order, kind="stable")]
    return pairs, failed[pairs[0]], ", whose last states are not logged"


def _joined(state: list[str], angles: Mapping[str, Sequence[str]], table: Columns) -> list[tuple]:
    """For each dimension: a column's name, or an angle's with those of its cosine and sine."""
    dims: list[tuple] = [(name,) for name in state]
    for angle, pair in angles.items():
        if isinstance(pair, str) or len(pair) != 2:
            raise ValueError(f"the angle {angle!r} needs two columns, its cosine and its sine")
        own = set(map(table.index, pair))
        places = [
            k
            for k, (x, *more) in enumerate(dims)
            if not more and (x == angle or (table.has(x) and table.index(x) in own))
        ]
        if not places:
            raise ValueError(f"the state has neither {angle!r} nor its columns, {', '.join(pair)}")
        dims = [
            (angle, *pair) if k == places[0] else x
            for k, x in enumerate(dims)
            if k not in places[1:]
        ]
    return dims


def read_log(
    path: str | os.PathLike,
    *,
    state: str | Sequence[str],
    action: str | Sequence[str],
    next_state: str | Sequence[str] | None = None,
    episode: str | bool | None = None,
    time: str | None = None,
    terminated: str | bool | None = None,
    angles: Mapping[str, Sequence[str]] | None = None,
) -> Log:
    """Read transitions from a CSV file, for `fit`. Columns are named in any letter case.

    If the file has columns for the next state, each row is a transition. Otherwise it is a time
    series, in which a row's action leads to the next row of its episode.

    Args:
        state: The state's columns.
        action: The action's columns.
        next_state: The next state's columns. By default `next_NAME`, `NAME_next` or `NAME'`.
        episode: The column that tells episodes apart, or False for one unbroken run. By default
            "episode".
        time: A column of numbers or ISO 8601 times. A step more than 5% off the usual one is no
            transition. By default "time", "t", "timestamp", "timestep" or "step", if there is one.
        terminated: The column that marks failures, or False for none. By default "terminated".
        angles: For each angle's name, the state's columns that hold its cosine and its sine.
    """
    state, controls, angles = _names(state), _names(action), angles or {}
    if not state or not controls:
        raise ValueError("name at least one column for the state, and one for the action")
    table = Columns(path, [*state, *controls, *(x for pair in angles.values() for x in pair)])
    series = next_state is None and (episode is not None or time is not None)
    if next_state is not None and (episode is not None or time is not None):
        raise ValueError("give either the next state's columns, or those of episode and time")
    dims = _joined(state, angles, table)
    if any(name in angles for name in state):
        state = [x for dim in dims for x in dim[len(dim) > 1 :]]
    used = [table.index(name) for name in (*state, *controls)]
    after = [] if series else _names(next_state or _next_columns(table, state))
    used += map(table.index, after)
    if len(set(used)) < len(used):
        raise ValueError(f"the column {table.headings[max(used, key=used.count)]!r} is named twice")
    if after and len(after) != len(state):
        raise ValueError(f"the state has {len(state)} columns, but the next state has {len(after)}")

    def states_in(names: list[str]) -> np.ndarray:
        found = {k: table.numbers(name) for k, name in zip(used, names, strict=False)}
        columns: list = [[found.get(table.index(x)) for x in dim[len(dim) > 1 :]] for dim in dims]
        return np.column_stack(
            [x[0] if len(x) == 1 else _angle(dim, *x) for dim, x in zip(dims, columns, strict=True)]
        )

    (failed, ends), states = _endings(table, terminated), states_in(state)
    actions, ending = np.column_stack([table.numbers(name) for name in controls]), ""
    if after:
        pairs, how = np.tile(np.arange(len(states)), (2, 1)), "one in each row"
    else:
        pairs, how = _series(table, episode, time, used, ends)
        if failed is not None:
            pairs, failed, ending = _failed_steps(failed, pairs, states, ~np.isnan(actions).any(1))
    later = np.where(
        pairs[1, :, None] < 0, np.nan, (states_in(after) if after else states)[pairs[1]]
    )
    states, actions = states[pairs[0]], actions[pairs[0]]
    kept = ~np.isnan(np.hstack([states, actions])).any(1) & (
        ~np.isnan(later).any(1) | (pairs[1] < 0)
    )
    lost = np.sum(~kept)
    if _too_many(~kept):
        name = max([*state, *controls, *after], key=lambda x: np.isnan(table.numbers(x)).sum())
        cause = (
            f"the cell is empty or NaN, as are cells of {lost:,} of the {len(kept):,} transitions"
        )
        raise table.fault(int(np.isnan(table.numbers(name)).argmax()), name, cause)
    how += f"; {lost:,} with an empty cell or NaN left out" * bool(lost)
    if failed is not None and (failed := failed[kept]).any():
        how += f"; {failed.sum():,} end in failure{ending}"
    names, units, periods = zip(
        *(
            (name, "rad", 2 * math.pi)
            if pair
            else (
                split_unit(table.headings[table.index(name)])[0],
                table.units[table.index(name)],
                None,
            )
            for name, *pair in dims
        ),
        strict=True,
    )
    arrays = states[kept], (actions[:, 0] if len(controls) == 1 else actions)[kept], later[kept]
    return Log(*arrays, names, units, f"{kept.sum():,} transitions: {how}", failed, periods)


def _angle(names: tuple, cosines: Any, sines: Any) -> np.ndarray:
    if cosines is None or sines is None:
        raise ValueError(f"the state must have both {names[1]!r} and {names[2]!r}")
    radii = np.hypot(cosines, sines)
    if np.mean(abs(radii - 1) > 0.2) > 0.1:
        raise ValueError(
            f"{names[1]!r} and {names[2]!r} are not the cosine and the sine of an angle"
        )
    return np.arctan2(sines, cosines)
