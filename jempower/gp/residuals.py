"""What the residuals of a fit show: odd rows, a system with memory, and the kind of its noise."""

import numpy as np

from jempower.gp.conditioning import Residuals, mean_changes
from jempower.gp.limits import SIGNIFICANT
from jempower.gp.posterior import Periods, Posterior
from jempower.gp.transitions import Transitions

# More rows than this share are no exception, but part of the dynamics.
MOST_ODD = 0.04
MOST_LAGS, FEWEST_PAIRS, MOST_PAIRS = 4, 40, 4000
# The share of the residuals' variance that earlier actions, or whole steps, must explain to show
# memory. Noisy measurements alone let earlier steps explain up to a half.
BY_ACTIONS, BY_STEPS = 0.1, 0.6


def odd_rows(found: Residuals, used: np.ndarray) -> np.ndarray:
    """Rows that the others predict far worse than they predict one another."""
    scores = np.where(used, abs(found.scores), np.nan)
    excess = np.nan_to_num(scores / np.maximum(SIGNIFICANT, 12 * np.nanmedian(scores, 0))).max(1)
    worst = np.sort(excess)[::-1][int(MOST_ODD * len(excess))]
    return excess > max(worst, 1)


def _unexplained(causes: np.ndarray, effects: np.ndarray) -> np.ndarray:
    causes = np.column_stack([causes - causes.mean(0), np.ones(len(causes))])
    causes /= np.maximum(np.linalg.norm(causes, axis=0), 1e-300)
    left = effects - causes @ np.linalg.lstsq(causes, effects, 1e-7)[0]
    return (left**2).sum(0) / (len(causes) - causes.shape[1])


def lags_needed(
    data: Transitions, periods: Periods, errors: np.ndarray, resolution: np.ndarray
) -> int:
    """The fewest earlier steps that explain the errors, where that matters at this resolution.

    `errors` is NaN where a change was not used.
    """
    ages, known, controls = data.ages(periods), ~np.isnan(errors).any(1), data.actions.shape[1]
    steps = np.hstack([data.changes(periods), data.actions])
    for most in range(MOST_LAGS, 0, -1):
        rows = np.flatnonzero(known & (ages >= most))[:MOST_PAIRS]
        if len(rows) >= max(FEWEST_PAIRS, 5 * (most + 1) * steps.shape[1]):
            break
    else:
        return 0
    now, needed = data.take(rows).inputs(periods), 0
    for columns, share in (slice(-controls, None), BY_ACTIONS), (slice(None), BY_STEPS):
        past = [steps[rows - n - 1, columns] for n in range(most)]
        left = np.array(
            [_unexplained(np.hstack([now, *past[:n]]), errors[rows]) for n in range(most + 1)]
        )
        explained = left[0] - left
        chance = 4 * (2 * most * past[0].shape[1]) ** 0.5 / len(rows)
        shows = explained[-1] > np.maximum((share + chance) * left[0], (0.1 * resolution) ** 2)
        if shows.any():
            enough = (explained >= 0.9 * explained[-1])[:, shows].all(1)
            needed = min(needed or most, int(np.argmax(enough)))
    return needed


def process_std(
    data: Transitions, periods: Periods, posterior: Posterior, errors: np.ndarray
) -> np.ndarray:
    """[dim]: the part of the scatter that is the system's own, or NaN where the rows can't tell.

    With measurement noise v, process noise w and slopes A, a residual is w + v' - A v. Two in a row
    share a v, so their covariance is -A var(v).
    """
    known, dims = ~np.isnan(errors).any(1), errors.shape[1]
    rows = np.flatnonzero((data.ages(periods) > 0) & known & np.roll(known, 1))[:MOST_PAIRS]
    if len(rows) < FEWEST_PAIRS:
        return np.full(dims, np.nan)
    some, moves = data.take(rows), np.diag(1e-3 * data.states.std(0) + 1e-300)
    ends = [
        [mean_changes(posterior, periods, some._replace(states=some.states + x)) for x in (m, -m)]
        for m in moves
    ]
    slopes = np.stack([a - b for a, b in ends], -1) / (2 * moves.diagonal()) + np.eye(dims)
    own, total = slopes.diagonal(0, 1, 2), posterior.hyper.noise**2
    # As shares of the scatter, which the residuals overstate by the model's own errors.
    scaled = errors / np.sqrt(np.mean(errors[rows] ** 2, 0) + 1e-300)
    weight = (own**2).sum(0) + 1e-300
    measured = -total * (scaled[rows] * scaled[rows - 1] * own).sum(0) / weight
    doubt = total / np.sqrt(weight)
    measured = np.where(measured > 2.5 * doubt, measured, 0)
    gains = np.eye(dims) + (slopes**2).mean(0)
    rest = total - gains @ measured
    margin = 2.5 * np.sqrt(gains**2 @ (doubt * (measured > 0)) ** 2)
    found = np.sqrt(np.where(rest > margin, rest, 0))
    # The two pure kinds must lie well apart. A fit at its least noise has no scatter to share out.
    found[4 * doubt * gains.diagonal() > total] = np.nan
    return np.where(np.mean(errors[rows] ** 2, 0) < total / 2, 0, found)
