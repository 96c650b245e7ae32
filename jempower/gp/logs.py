"""Transitions from a CSV log: one in each row, or a time series in episodes."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jempower.gp.columns import Columns, split_unit
from jempower.shortfalls import warn_once

NEXT_NAMES = ("next_{}", "{}_next", "{}'")
EPISODE_NAMES, TIME_NAMES = (
    ("episode", "episode_id"),
    ("time", "t", "timestamp", "timestep", "step"),
)
# A step counts as regular within this share of the usual one.
JITTER = 0.05


class Log(NamedTuple):
    """The arguments of `fit`, and how they were read."""

    states: np.ndarray
    actions: np.ndarray
    next_states: np.ndarray
    names: tuple[str, ...]  # of the state's columns, as the file has them, without units
    units: tuple[str, ...]
    description: str

    def __repr__(self) -> str:
        return f"Log({self.description})"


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
    if not cells or not re.match(r"\d{4}-\d\d-\d\d", cells[0]):
        return table.numbers(name)
    import pandas

    stamps = pandas.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    if stamps.hasnans:
        bad = int(np.argmax(stamps.isna()))
        raise table.fault(bad, name, f"{cells[bad]!r:.40} is no ISO 8601 time")
    return (stamps - stamps[0]).total_seconds().to_numpy()


def _in_file_order(table: Columns, episodes: np.ndarray, name: str) -> np.ndarray:
    starts = np.flatnonzero(np.diff(episodes, prepend=-1))
    firsts = np.unique(episodes[starts], return_index=True)[1]
    if len(again := np.delete(starts, firsts)):
        cause = "an earlier episode comes back, so the order of its rows needs a time column"
        raise table.fault(again[0], name, cause)
    rows = np.flatnonzero(np.diff(episodes) == 0)
    return np.array([rows, rows + 1])


def _in_time_order(table: Columns, episodes: np.ndarray, name: str) -> tuple[np.ndarray, str]:
    times = _times(table, name)
    order = np.lexsort((times, episodes))
    pairs = np.array([order[:-1], order[1:]])[:, np.diff(episodes[order]) == 0]
    steps = times[pairs[1]] - times[pairs[0]]
    for first, second in pairs[:, steps == 0].T:
        if table.rows[first] != table.rows[second]:
            cause = f"the time and the episode are those of line {table.lines[first]} again"
            raise table.fault(second, name, cause)
    pairs, steps = pairs[:, steps > 0], steps[steps > 0]
    if not len(steps):
        return pairs, ""
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    # Times that are printed with few decimals step by one unit more or less.
    units = (
        10.0**-k for k in range(7) if np.allclose(times, times.round(k), rtol=1e-15, atol=1e-9)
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
    table: Columns, episode: str | bool | None, time: str | None, used: list[int]
) -> tuple[np.ndarray, str]:
    """[2, transition]: the rows before and after each step."""

    def usual(names: tuple[str, ...]) -> str | None:
        return next((n for n in names if table.has(n) and table.index(n) not in used), None)

    episode = usual(EPISODE_NAMES) if episode is None or episode is True else episode
    if episode is None:
        raise ValueError(
            f"{table.path} has no next_ columns and no 'episode' column. Name the next state's "
            "columns with --next, or the episodes' with --episode; for one unbroken run, give "
            "--episode none (in Python, next_state=, episode= or episode=False)"
        )
    labels = (
        [text.casefold() for text in table.texts(episode)] if episode else [""] * len(table.rows)
    )
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    episodes = np.array([numbers[label] for label in labels], int)
    counted = f"{len(numbers):,} episode{'s' * (len(numbers) != 1)}"
    if time := time or usual(TIME_NAMES):
        pairs, remark = _in_time_order(table, episodes, time)
        return pairs, counted + remark
    return _in_file_order(table, episodes, str(episode)), counted + ", in the order of the rows"


def read_log(
    path: str | os.PathLike,
    *,
    state: str | Sequence[str],
    action: str | Sequence[str],
    next_state: str | Sequence[str] | None = None,
    episode: str | bool | None = None,
    time: str | None = None,
) -> Log:
    """Read transitions from a CSV file. Columns are named in any letter case.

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
    """
    state, controls = _names(state), _names(action)
    if not state or not controls:
        raise ValueError("name at least one column for the state, and one for the action")
    table = Columns(path, [*state, *controls])
    series = next_state is None and (episode is not None or time is not None)
    if next_state is not None and (episode is not None or time is not None):
        raise ValueError("give either the next state's columns, or those of episode and time")
    used = [table.index(name) for name in (*state, *controls)]
    after = [] if series else _names(next_state or _next_columns(table, state))
    used += map(table.index, after)
    if len(set(used)) < len(used):
        raise ValueError(f"the column {table.headings[max(used, key=used.count)]!r} is named twice")
    if after and len(after) != len(state):
        raise ValueError(f"the state has {len(state)} columns, but the next state has {len(after)}")

    def numbers(names: list[str], rows: np.ndarray | None = None) -> np.ndarray:
        return np.column_stack([table.numbers(name, rows) for name in names])

    states = numbers(state)
    if after:
        actions, next_states, how = numbers(controls), numbers(after), "one in each row"
    else:
        (before, later), how = _series(table, episode, time, used)
        states, actions, next_states = states[before], numbers(controls, before), states[later]
    names, units = zip(*(split_unit(table.headings[k]) for k in used[: len(state)]), strict=True)
    actions = actions[:, 0] if len(controls) == 1 else actions
    return Log(states, actions, next_states, names, units, f"{len(states):,} transitions: {how}")
