"""Actions that make no difference to each other."""

from typing import Any

import numpy as np

from jempower import checks
from jempower.base import Model
from jempower.quantities.empowerment import one_state
from jempower.quantities.open_loop import OpenLoop
from jempower.runtime.executor import Executor


@checks.standard_promotion()
def equivalent_actions(
    model: Model, state: Any, horizon: int = 1, *, within: float = 0.01
) -> list[list[int]]:
    """The action indices, grouped by what is seen `horizon` steps after taking them at a state.

    Two actions share a group if, whatever actions follow, the observation at the horizon has the
    same distribution after either. Groups are in order of their first action.

    Args:
        within: For a simulator, how far an outcome may lie from that of its group's first action,
            in units of `sensor_std`.
    """
    state = one_state(model, state)
    if checks.is_traced(model, state):
        raise TypeError("equivalent_actions gives lists of varying length, and cannot be traced")
    model.require_list("equivalent_actions")
    within = float(checks.scalars({"within": within}, {})["within"])
    asked = Executor(OpenLoop(horizon), model, state)
    labels = asked.method.first_action_classes(asked.model, state, within)  # type: ignore[attr-defined]
    return [np.flatnonzero(labels == label).tolist() for label in dict.fromkeys(labels.tolist())]
