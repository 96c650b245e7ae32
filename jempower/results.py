"""What every computation returns: values with their errors and statuses."""

import enum
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jempower.numerics.pytrees import AnyArray, replaced

# A value that a learned model is more unsure of, in nats, rests on too little data.
MOST_UNCERTAINTY = 0.2


class Status(enum.IntEnum):
    """Why a value does or does not meet its tolerance. The numbers are stored in files."""

    CONVERGED = 0
    ITERATION_LIMIT = 1
    PRECISION_LIMIT = 2
    PLAN_TOO_SMALL = 3
    TOO_LARGE = 4
    INVALID_INPUT = 5
    DIVERGED = 6
    LOWER_BOUND = 7
    BUDGET_LIMIT = 8
    NO_SLOPE = 9
    SAMPLE_LIMIT = 10

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "the error is within tol",
    Status.ITERATION_LIMIT: "the solver ran out of iterations; loosen tol",
    Status.PRECISION_LIMIT: (
        "floating-point rounding exceeds tol; loosen tol, or use float64 "
        "(jax.enable_x64(), or --float64 on the command line). Calls outside jit have tried that "
        "already: there the dynamics are chaotic, or an outcome lies exactly on a threshold"
    ),
    Status.PLAN_TOO_SMALL: (
        "the integration is too coarse for tol; loosen tol or, under jit, pass a larger plan"
    ),
    Status.TOO_LARGE: (
        "the outcomes are too many to compare in memory; shorten the horizon, use fewer actions, "
        "or keep only some sequences with budget="
    ),
    Status.INVALID_INPUT: "the input is not valid; repeat the call outside jit to see the cause",
    Status.DIVERGED: (
        "the dynamics gave NaN or infinity; use a smaller time step, or mark such states "
        "with terminal="
    ),
    Status.LOWER_BOUND: (
        "the value is a lower bound, since not every input was tried; the error is that of the "
        "value of those that were"
    ),
    Status.BUDGET_LIMIT: (
        "outcomes far from all that were kept had to be dropped; raise budget, or raise the noise"
    ),
    Status.SAMPLE_LIMIT: (
        "the outcomes are too many for sampling to reach tol; give a sensor that keeps only what "
        "matters, raise sensor_std, or loosen tol"
    ),
    Status.NO_SLOPE: (
        "an action moves the state, but has no slope where power= linearises it; leave power= out "
        "to use the listed actions, or make the step smooth in the action"
    ),
}


# The statuses from the least grave to the gravest.
GRAVITY = np.array([0, 7, 8, 1, 2, 3, 10, 4, 9, 5, 6], np.int8)
RANKS = np.argsort(GRAVITY).astype(np.int8)


class AccuracyWarning(UserWarning):
    """Some values missed their tolerance, or tell nothing."""


class Estimate(eqx.Module):
    """Values with their errors.

    Attributes:
        value: In nats. NaN where there is no answer.
        error: The numerical error of `value`, in nats.
        status: A `Status` number for each value.
    """

    value: AnyArray
    error: AnyArray
    status: AnyArray

    __getattribute__ = object.__getattribute__  # as in `base.Model`

    @property
    def converged(self) -> AnyArray:
        """Whether `error` is within the tolerance asked for. Never true of NaN."""
        return self.status == int(Status.CONVERGED)

    @property
    def thin(self) -> AnyArray:
        """Where a learned model had too little data: `uncertainty` is over 0.2 nats."""
        if (uncertainty := getattr(self, "uncertainty", None)) is None:
            return np.zeros(np.shape(self.value), bool)
        return uncertainty > MOST_UNCERTAINTY


class Result(Estimate):
    """A capacity, and the input that achieves it.

    Attributes:
        value: In nats. NaN if there is no answer.
        error: Its numerical error.
        status: Its `Status` number.
        distribution: The best weights over a channel's rows, or over `sequences`.
        sequences: For empowerment, one row of action indices for each weight. With a `Box`, the
            actions themselves.
        uncertainty: For a learned model, about how many nats its ignorance may hide.
        ceiling: The log of the number of distinct outcomes, where that is known.
    """

    distribution: AnyArray = None
    sequences: AnyArray = None
    uncertainty: AnyArray = None
    ceiling: AnyArray = None

    def __repr__(self) -> str:
        if isinstance(self.value, jax.core.Tracer) or np.shape(self.value) != ():
            return super().__repr__()
        hidden = "" if self.uncertainty is None else f", uncertainty={float(self.uncertainty):.2g}"
        return (
            f"Result(value={float(self.value):.6g}, error={float(self.error):.2g}, "
            f"status={Status(int(self.status)).name}{hidden})"
        )


def invalidate(result: Result, where: ArrayLike, status: ArrayLike) -> Result:
    """NaN and `status` if `where` holds."""
    return replaced(
        result,
        value=jnp.where(where, jnp.nan, result.value),
        error=jnp.where(where, jnp.nan, result.error),
        status=jnp.where(where, status, result.status).astype(jnp.int8),
        distribution=jax.tree.map(lambda x: jnp.where(where, jnp.nan, x), result.distribution),
    )


def widened(array: np.ndarray, width: int, name: str) -> np.ndarray:
    """A batch's distributions padded with weights of 0, or its sequences with repeats."""
    padding = [(0, (width - array.shape[1]) * (k == 1)) for k in range(array.ndim)]
    return np.pad(array, padding, "edge" if name == "sequences" else "constant")  # type: ignore[call-overload]


def join(parts: list[Result]) -> Result:
    """Results for consecutive states as one. Shorter lists of sequences get weights of 0."""
    if parts[0].distribution is not None:
        most = max(part.distribution.shape[1] for part in parts)

        def widen(part: Result) -> Result:
            arrays = {
                key: x
                for key in ("distribution", "sequences")
                if (x := vars(part)[key]) is not None
            }
            return replaced(part, **{key: widened(x, most, key) for key, x in arrays.items()})

        parts = list(map(widen, parts))
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def unit_of(settings: Mapping[str, Any], bits: bool = False) -> tuple[str, float]:
    """The unit to show a map in, and the factor to it. Rewards have no form in bits."""
    if "reward" in settings and (settings["reward"], settings.get("weight", 1)) != ("None", 1):
        return "reward units", 1.0
    return ("bits", 1 / math.log(2)) if bits else ("nats", 1.0)
