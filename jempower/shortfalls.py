"""How values that missed their tolerance are counted and reported."""

import sys
import warnings

import numpy as np

from jempower import storage
from jempower.results import AccuracyWarning, Estimate, Status

INSIDE = "jempower.", "contextlib"
THIN = "the data is too thin to trust the value; log more transitions there, or raise sensor_std"


def census(estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """For each status, how many values have it, and their greatest error."""
    counts, worst = np.zeros(len(Status), int), np.zeros(len(Status))
    for status, error in storage.slabs(estimate.status, estimate.error):
        found = np.bincount(status, minlength=len(Status))
        counts += found
        for code in np.flatnonzero(found):
            worst[code] = np.maximum(worst[code], error[status == code].max())
    return counts, worst


def shortfalls(estimate: Estimate) -> list[str]:
    """One sentence for each way in which concrete values missed their tolerance.

    A lower bound is no shortfall, since it comes only to those who ask for one.
    """
    if np.size(estimate.status) <= storage.SLAB and not np.asarray(estimate.status).any():
        return []
    (counts, errors), sentences = census(estimate), []
    for code in map(Status, np.flatnonzero(counts).tolist()):
        if code in (Status.CONVERGED, Status.LOWER_BOUND):
            continue
        worst = errors[code]
        outcome = "no value" if np.isnan(worst) else f"an error of up to {worst:.2g} nats"
        outcome = "a value that the budget caps" if code == Status.BUDGET_LIMIT else outcome
        count = f"{counts[code]:,} of {counts.sum():,} states have"
        subject = "the result has" if counts.sum() == 1 else count
        sentences.append(f"{subject} {outcome}: {code.message}")
    return sentences


def warn_once(sentences: list[str]) -> None:
    """Issue one warning, attributed to the caller of a public function."""
    if sentences:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(INSIDE):
            frame, level = frame.f_back, level + 1
        warnings.warn(". Also, ".join(sentences), AccuracyWarning, stacklevel=level)
