"""What an explorer may know of a simulator."""

from jaxtyping import Array

from jempower.models.capture import Function
from jempower.models.simulator import Simulator

HIDDEN = (
    "step",
    "params",
    "process_std",
    "log",
    "report",
    "recipe",
    "support",
    "failure",
    "has_limits",
)


def outline_of(like: Simulator) -> Simulator:
    """All that an explorer may know of a system: everything but how it moves."""
    if not isinstance(like, Simulator):
        raise TypeError(
            f"expected a Simulator to take the actions and the sensor from, got {like!r:.60}"
        )
    like.require_list("an explorer")
    known = {key: x for key, x in like.options().items() if key not in HIDDEN}
    return Simulator(Function.built_in(_unknown), **known)


def _unknown(state: Array, action: Array) -> Array:
    return state
