"""What every computation returns, and how a shortfall is reported."""

import dataclasses
import enum
from typing import Any

import equinox as eqx
import jax
import numpy as np

# Kernels return JAX arrays, and calls that finish on the host return NumPy arrays.
AnyArray = Any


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

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "the error is within tol",
    Status.ITERATION_LIMIT: "the solver ran out of iterations; loosen tol",
    Status.PRECISION_LIMIT: (
        "floating-point rounding exceeds tol; loosen tol, or use float64 "
        "(jax.enable_x64(), or --float64 on the command line)"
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
        "sequences were pruned, so the value is a lower bound; it is within tol of the capacity "
        "of those that were kept"
    ),
    Status.BUDGET_LIMIT: (
        "outcomes far from all that were kept had to be dropped; raise budget, or raise the noise"
    ),
}


# The statuses from the least grave to the gravest.
GRAVITY = np.array([0, 7, 8, 1, 2, 3, 4, 5, 6], np.int8)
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

    @property
    def converged(self) -> AnyArray:
        """Whether `error` is within the tolerance asked for. Never true of NaN."""
        return self.status == int(Status.CONVERGED)


class Result(Estimate):
    """A capacity, and the input that achieves it.

    Attributes:
        value: In nats. NaN if there is no answer.
        error: Its numerical error.
        status: Its `Status` number.
        distribution: The best weights over a channel's rows, or over `sequences`.
        sequences: For empowerment, one row of action indices for each weight.
        uncertainty: For a learned model, about how many nats its ignorance may hide.
    """

    distribution: AnyArray = None
    sequences: AnyArray = None
    uncertainty: AnyArray = None

    def __repr__(self) -> str:
        if isinstance(self.value, jax.core.Tracer) or np.shape(self.value) != ():
            return super().__repr__()
        doubt = "" if self.uncertainty is None else f", uncertainty={float(self.uncertainty):.2g}"
        return (
            f"Result(value={float(self.value):.6g}, error={float(self.error):.2g}, "
            f"status={Status(int(self.status)).name}{doubt})"
        )


def join(parts: list[Result]) -> Result:
    """Results for consecutive states as one. Shorter lists of sequences get weights of 0."""
    if parts[0].distribution is not None:
        most = max(part.distribution.shape[1] for part in parts)

        def widen(part: Result) -> Result:
            padding = (0, 0), (0, most - part.distribution.shape[1])
            weights, sequences = np.pad(part.distribution, padding), part.sequences
            sequences = None if sequences is None else np.pad(sequences, (*padding, (0, 0)), "edge")
            return dataclasses.replace(part, distribution=weights, sequences=sequences)

        parts = list(map(widen, parts))
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
