"""Continuous actions."""

from typing import Any

import numpy as np

from jempower import checks
from jempower.numerics.pytrees import AnyArray


class Box:
    """Every action from `low` to `high`, which are scalars or vectors: a model's `actions`.

    Empowerment is then the capacity over all sequences in the box, with the full dynamics.
    """

    def __init__(self, low: Any, high: Any) -> None:
        low, high = checks.as_floats(low, "low"), checks.as_floats(high, "high")
        if max(low.ndim, high.ndim) > 1 or (low.ndim and high.ndim and low.shape != high.shape):
            raise ValueError(
                f"low and high must be scalars, or vectors of one length; got shapes {low.shape} "
                f"and {high.shape}"
            )
        self.low: AnyArray = low + 0 * high
        self.high: AnyArray = high + 0 * low
        if not checks.is_traced(low, high) and not np.all(np.isfinite(self.low) & (low <= high)):
            raise ValueError(f"a Box needs finite bounds, low <= high; got {low} and {high}")

    def __repr__(self) -> str:
        return f"Box({checks.one_line(self.low)}, {checks.one_line(self.high)})"

    def at(self, places: AnyArray) -> AnyArray:
        """The actions at places from -1 to 1."""
        actions = (self.low * (1 - places) + self.high * (1 + places)) / 2
        return actions.clip(self.low, self.high)
