"""From transitions to a model."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jempower import checks
from jempower.gp import transitions
from jempower.gp.dynamics import Dynamics
from jempower.gp.excitation import require_excitation
from jempower.gp.learning import Fit, Recipe, learn
from jempower.gp.logs import Log
from jempower.gp.model import LearnedModel
from jempower.gp.support import circles
from jempower.gp.transitions import Transitions
from jempower.models.box import Box
from jempower.models.capture import Function
from jempower.models.functional import as_periods
from jempower.models.simulator import Simulator
from jempower.shortfalls import warn_once

# Process noise of this share of the resolution costs about 0.05 nats in three steps.
MATTERS = 0.2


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
    if isinstance(given, Box):
        return _action_set(data, [given.low, given.high], logged)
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


def _past(data: Transitions, actions: np.ndarray, lags: int, options: dict) -> dict[str, Any]:
    """The options of a state that goes on with its past."""
    dims, table = data.states.shape[1], actions.reshape(len(actions), -1)
    controls = ["action"] if table.shape[1] == 1 else [f"action{k}" for k in range(table.shape[1])]
    step = [*(f"{name}_change" for name in options["names"]), *(f"{x}_lag" for x in controls)]
    rest = [*np.zeros(dims), *np.clip(0, table.min(0), table.max(0))]
    changed: dict[str, Any] = {
        "names": [*options["names"], *(f"{x}{n + 1}" for n in range(lags) for x in step)]
    }
    if options["region"] is not None:
        changed["region"] = [*options["region"], *rest * lags]
    if units := options.get("units"):
        changed["units"] = [*units, *[*units, *[""] * len(controls)] * lags]
    for key in "terminal", "sensor":
        if function := options.get(key):
            changed[key] = lambda state, function=function: function(state[:dims])
    return options | changed


def _process_std(fit: Fit, resolution: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """The system's share of the scatter, or a refusal if that matters and the log can't tell."""
    from jempower.gp import residuals

    scatter = fit.posterior.hyper.noise
    found = np.full(len(scatter), np.nan)
    if not fit.dynamics.lags:
        found = residuals.process_std(fit.data, fit.dynamics.periods, fit.posterior, fit.errors)
    if (open_ := np.isnan(found) & (scatter > MATTERS * resolution)).any():
        k = np.argmax(open_)
        raise ValueError(
            f"{names[k]} scatters by {scatter[k]:.2g} in a step, which matters at this sensor_std, "
            "and the log does not show whether that is the system's noise or the measurements'. "
            "Give noise='process' or noise='measurement' (--process-noise, --measurement-noise)"
        )
    return np.nan_to_num(found)


def _checked(states: Any, actions: Any, after: Any, terminated: Any) -> tuple[Transitions, Any]:
    """The transitions and their marks. A step that failed needs no next state."""
    if actions is None or after is None:
        raise TypeError("fit takes states, actions and next_states, or a log from read_log")
    unseen: Any = False
    if terminated is not None and np.shape(states) == np.shape(after) and np.ndim(after):
        after = checks.as_floats(after, "next_states")
        unseen = np.isnan(after).reshape(len(after), -1).all(1)
        unseen &= transitions.marks_of(terminated, len(after)) > 0
        after = np.where(unseen, np.transpose(states), after.T).T
    data = Transitions.of(states, actions, after)
    marks = transitions.marks_of(terminated, len(data.states))
    return data, marks | np.uint8(transitions.UNSEEN) * unseen


def fit(
    states: Any,
    actions: Any = None,
    next_states: Any = None,
    *,
    sensor_std: Any,
    periods: Sequence[float | None] | None = None,
    terminated: Any = None,
    fail: Sequence[tuple[float, float] | None] | None = None,
    lags: int | None = None,
    action_set: Any = None,
    noise: Literal["measurement", "process"] | None = None,
    limits: Sequence[tuple[float, float] | None] | None = None,
    max_centres: int = 1024,
    check_excitation: bool = True,
    **options: Any,
) -> LearnedModel:
    """Learn dynamics from transitions: one Gaussian process for each dimension's change.

    The model goes wherever a `Simulator` does. Its `.report` has held-out scores, and a warning
    names any reason to distrust it.

    Args:
        states: [row, dim], in any units. Rows should be in the order that they were logged. Or a
            log from `read_log`, which also gives `terminated`, `periods`, `names` and `units`.
        actions: [row] or [row, control]: the values that were applied.
        next_states: [row, dim]. A row of NaN is allowed where `terminated` is true.
        sensor_std: The resolution at which outcomes are told apart, as for a `Simulator`.
        periods: For each dimension, its period, or None. An angle must move less than half a turn
            in a step.
        terminated: [row]: whether the step ended in failure. A time limit is none.
        fail: For each dimension, the `(low, high)` outside which a state has failed, or None.
        lags: The earlier steps that the next state depends on. By default they are found, where
            rows follow one another.
        action_set: The actions to plan with, or a `Box`. By default the logged ones, if few.
        noise: What the scatter in the data is. Noise of "measurement" is left out of predictions.
            "process" noise is the system's own, and is added at every step. By default the split is
            found, where rows follow one another; otherwise, if it matters, you are asked.
        limits: For each dimension, the `(low, high)` at which the system clips it, or None. By
            default they are found where next states pile up or stop short at an extreme.
        max_centres: The most inducing points. Fewer are used if they fix every row to within a
            tenth of the noise.
        check_excitation: Whether to refuse a log whose actions are a function of the state.
        **options: As for `Simulator`: `names`, `units`, `region`, `name`, `hold`, `terminal`,
            `sensor` and `sensor_periods`.
    """
    from jempower.gp import limits as clipping  # Late, for SciPy's sake.
    from jempower.gp import residuals

    if isinstance(log := states, Log):
        states, actions, next_states = log.states, log.actions, log.next_states
        terminated = log.terminated if terminated is None else terminated
        periods = log.periods if periods is None else periods
        options = {"names": log.names, "units": log.units} | options
    data, marks = _checked(states, actions, next_states, terminated)
    dims, controls = data.states.shape[1], data.actions.shape[1]
    if noise not in (None, "measurement", "process"):
        raise ValueError(f"noise must be 'measurement' or 'process', got {noise!r}")
    if lags not in (None, 0):
        lags = checks.whole_number(lags, "lags")
    bounds = None if fail is None else transitions.as_bounds(fail, dims, "fail").T
    recipe = Recipe.of(noise == "process", max_centres, limits is None, bounds)
    if taken := {"params", "process_std"} & set(options):
        raise TypeError(f"fit finds {min(taken)} itself")
    periods = as_periods(periods, "periods") or (None,) * dims
    if len(periods) != dims:
        raise ValueError(f"periods must have an entry for each of the {dims} dimensions: {periods}")
    transitions.require_enough(data.take(marks & transitions.UNSEEN == 0))
    planned = _action_set(data, action_set, np.asarray(actions))
    options = {"region": _region(data, periods), "name": "learned model"} | options
    options["sensor_std"] = sensor_std
    # A wrong option is refused before the work.
    outline = Simulator(Function.built_in(Dynamics(periods)), planned, periods=periods, **options)
    if check_excitation:
        columns = ("action",) if controls == 1 else (f"action {k}" for k in range(controls))
        require_excitation(data, periods, tuple(columns))
    known = None if limits is None else clipping.given(limits, data, periods)
    names = outline.names or tuple(f"x{k}" for k in range(dims))

    def with_lags(lags: int) -> Fit:
        dynamics = Dynamics((*periods, *[None] * (lags * (dims + controls))), lags)
        return learn(data, marks, dynamics, recipe, names, known)

    # Through a sensor, any scatter that is not small beside the steps may show.
    resolution = (
        outline.sensor_std if outline.sensor is None else 0.1 * data.changes(periods).std(0)
    )
    found, remarks = with_lags(lags or 0), []
    if lags is None and (needed := residuals.lags_needed(data, periods, found.errors, resolution)):
        found = with_lags(needed)
        remarks.append(
            f"earlier steps explain the residuals, as with a delay or a hidden state, so "
            f"lags={needed} is used, and the state goes on with its past. Choose by lags= or --lags"
        )
    std = found.posterior.hyper.noise * (noise == "process")
    std = _process_std(found, resolution, names) if noise is None else std
    options["process_std"] = np.pad(std, (0, len(found.dynamics.periods) - dims))
    if found.dynamics.lags:
        options = _past(data, planned, found.dynamics.lags, options | {"names": names})
    for a, b in circles(data.states):
        remarks.append(
            f"{names[a]} and {names[b]} are the cosine and the sine of one angle, and most pairs "
            "on a grid are impossible. Join them, with --angle NAME=COS:SIN or read_log(angles=)"
        )
    model = LearnedModel(
        actions=action_set if isinstance(action_set, Box) else planned, **options | found.parts()
    )
    assert model.report is not None
    warn_once(remarks + model.report.remarks())
    return model
