"""From transitions to a model."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jempower import checks
from jempower.gp import transitions
from jempower.gp.dynamics import Dynamics
from jempower.gp.excitation import require_excitation
from jempower.gp.model import LearnedModel, Recipe, learn
from jempower.gp.transitions import Transitions
from jempower.models.capture import Function
from jempower.models.functional import as_periods
from jempower.models.simulator import Simulator
from jempower.shortfalls import warn_once


def _region(data: Transitions, periods: Sequence[float | None]) -> list[Any]:
    """The range of the data on the first two axes that vary, and its median on the rest."""
    region: list[Any] = []
    for column, period in zip(data.states.T, periods, strict=True):
        if np.ptp(column) == 0 or sum(isinstance(span, tuple) for span in region) == 2:
            region.append(np.sort(column)[len(column) // 2])
        else:
            region.append((-period / 2, period / 2) if period else (column.min(), column.max()))
    return region


def _action_set(data: Transitions, given: Any, logged: np.ndarray) -> np.ndarray:
    if given is None:
        actions = transitions.distinct_actions(data)
        actions = actions.astype(int) if logged.dtype.kind in "iub" else actions
        return actions[:, 0] if logged.ndim == 1 else actions
    actions, controls = checks.as_array(given, "action_set"), data.actions.shape[1]
    if not actions.size or actions.shape[1:] not in [(controls,), *[()] * (controls == 1)]:
        expected = "[action]" if controls == 1 else f"[action, {controls}]"
        raise ValueError(f"action_set must have shape {expected}, got shape {actions.shape}")
    checks.require_finite(actions, "action_set")
    table = actions.reshape(-1, controls)
    if (unseen := (np.ptp(data.actions, axis=0) == 0) & (table != data.actions[0]).any(0)).any():
        raise ValueError(
            f"column {np.argmax(unseen)} of the logged actions never changes, so the log cannot "
            "show what the other values in action_set do"
        )
    return actions


def fit(
    states: Any,
    actions: Any,
    next_states: Any,
    *,
    sensor_std: Any,
    periods: Sequence[float | None] | None = None,
    action_set: Any = None,
    noise: Literal["measurement", "process"] = "measurement",
    limits: Sequence[tuple[float, float] | None] | None = None,
    max_centres: int = 1024,
    check_excitation: bool = True,
    **options: Any,
) -> LearnedModel:
    """Learn dynamics from transitions: one Gaussian process for each dimension's change.

    The model goes wherever a `Simulator` does. Its `.report` has held-out scores, and a warning
    names any reason to distrust it.

    Args:
        states: [row, dim], in any units. Rows should be in the order that they were logged.
        actions: [row] or [row, control]: the values that were applied.
        next_states: [row, dim].
        sensor_std: The resolution at which outcomes are told apart, as for a `Simulator`.
        periods: For each dimension, its period, or None. An angle must move less than half a turn
            in a step.
        action_set: The actions to plan with. By default the distinct logged ones, if they are few.
        noise: What the scatter in the data is. Noise of "measurement" is left out of predictions.
            "process" noise is the system's own, and is added at every step.
        limits: For each dimension, the `(low, high)` at which the system clips it, or None. By
            default they are found where next states pile up at an extreme.
        max_centres: The most inducing points. With no more rows than this, the posterior is exact.
        check_excitation: Whether to refuse a log whose actions are a function of the state.
        **options: As for `Simulator`: `names`, `units`, `region`, `name`, `hold`, `terminal`,
            `sensor` and `sensor_periods`.
    """
    data = Transitions.of(states, actions, next_states)
    dims, controls = data.states.shape[1], data.actions.shape[1]
    if noise not in ("measurement", "process"):
        raise ValueError(f"noise must be 'measurement' or 'process', got {noise!r}")
    recipe = Recipe.of(noise == "process", max_centres, limits is None)
    if taken := {"params", "process_std"} & set(options):
        raise TypeError(f"fit finds {min(taken)} itself")
    periods = as_periods(periods, "periods") or (None,) * dims
    if len(periods) != dims:
        raise ValueError(f"periods must have an entry for each of the {dims} dimensions: {periods}")
    transitions.require_enough(data)
    planned = _action_set(data, action_set, np.asarray(actions))
    options |= {"sensor_std": sensor_std, "periods": periods}
    options = {"region": _region(data, periods), "name": "learned model"} | options
    step = Dynamics(periods)
    Simulator(
        Function.built_in(step), planned, **options
    )  # A wrong option is refused before the work.
    if check_excitation:
        columns = ("action",) if controls == 1 else (f"action {k}" for k in range(controls))
        require_excitation(data, periods, tuple(columns))

    if limits is None:
        bounds = transitions.find_limits(data, periods)
    else:
        bounds = transitions.given_limits(limits, data, periods)
    names = tuple(options.get("names") or (f"x{k}" for k in range(dims)))
    parts = learn(data, periods, bounds, recipe, names)
    warn_once(parts["report"].remarks())
    return LearnedModel(step, planned, recipe=recipe, **parts, **options)
