"""The steps of a fit, from a log to a model's arrays."""

from typing import Any, NamedTuple

import numpy as np

from jempower import checks
from jempower.gp import failure
from jempower.gp.dynamics import Dynamics
from jempower.gp.posterior import MAX_CENTRES, Hyperparameters, Posterior
from jempower.gp.report import Report
from jempower.gp.support import Support
from jempower.gp.transitions import ODD, TERMINATED, UNSEEN, Transitions, as_bounds
from jempower.numerics import float64
from jempower.numerics.pytrees import AnyArray

FEWEST_STORED = 4096
MOST_ROUNDS = 3


class Recipe(NamedTuple):
    """How a model was made, so that it can be made again from more data."""

    process_noise: bool
    max_centres: int
    finds_limits: bool
    fail: tuple[tuple[float, float], ...] | None = None  # the bounds that were given

    @classmethod
    def of(
        cls, process_noise: bool, max_centres: Any, finds_limits: bool, fail: Any = None
    ) -> "Recipe":
        if (most := checks.whole_number(max_centres, "max_centres")) > MAX_CENTRES:
            raise checks.TooLargeError(f"max_centres can be at most {MAX_CENTRES:,}, got {most:,}")
        pairs = None if fail is None else tuple((float(a), float(b)) for a, b in fail)
        return cls(process_noise, most, finds_limits, pairs)


class Stored(NamedTuple):
    """The transitions, packed, and padded so that adding to them seldom changes their shape."""

    padded: Transitions
    marks: AnyArray
    count: AnyArray  # type: ignore[assignment]

    @classmethod
    def of(cls, data: Transitions, marks: np.ndarray) -> "Stored":
        count = len(data.states)
        spare = 0, max(FEWEST_STORED, 2 ** (count - 1).bit_length()) - count
        padded = Transitions(*(np.pad(x, (spare, (0, 0))) for x in data))
        return cls(float64.pack(padded), np.pad(marks, spare).astype(np.uint8), np.int32(count))


class Fit(NamedTuple):
    """A posterior with the log that it came from. `errors` are NaN where a change was not used."""

    dynamics: Dynamics
    recipe: Recipe
    data: Transitions
    marks: np.ndarray
    posterior: Posterior
    report: Report | None
    errors: AnyArray = None

    def parts(self, known: failure.Failure | None = None) -> dict[str, Any]:
        """The arguments that a `LearnedModel` takes from it. Failure is learned unless `known`."""
        periods, dims = self.dynamics.periods, self.data.states.shape[1]
        lagged, rows = self.data.with_past(self.dynamics.lags, periods)
        given = None if self.recipe.fail is None else np.transpose(self.recipe.fail)
        ends = self.data.next_states, self.marks & TERMINATED > 0
        return {
            "step": self.dynamics,
            "periods": periods,
            "recipe": self.recipe,
            "report": self.report,
            "params": float64.pack(self.posterior),
            "has_limits": bool(np.isfinite(self.posterior.limits).any()),
            "log": Stored.of(self.data, self.marks),
            "support": Support.of(lagged, periods, self.marks[rows] & ODD > 0),
            "failure": known or failure.learn(*ends, periods[:dims], given),
        }


def _tighter(limits: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(limits), limits, others)


@checks.standard_promotion()
def learn(
    data: Transitions,
    marks: np.ndarray,
    dynamics: Dynamics,
    recipe: Recipe,
    names: tuple[str, ...],
    known_limits: np.ndarray | None = None,
    start: Hyperparameters | None = None,
    fewest_centres: int = 0,
) -> Fit:
    """Fit the smooth dynamics to the rows that follow them, and explain the others where it can."""
    from jempower.gp import conditioning, hyperparameters, limits, residuals  # Late, for SciPy.

    periods = dynamics.periods
    lagged, rows = data.with_past(dynamics.lags, periods)
    seen = marks[rows] & UNSEEN == 0
    some, odd = lagged.take(seen), np.zeros(seen.sum(), bool)
    bounds = as_bounds(None, len(names), "") if known_limits is None else known_limits
    if recipe.finds_limits:
        bounds = _tighter(bounds, limits.piled_up(some, periods))

    def conditioned(hyper: Hyperparameters, used: np.ndarray) -> tuple:
        sizes = {"most_centres": recipe.max_centres, "fewest_centres": fewest_centres}
        return conditioning.condition(some, periods, hyper, bounds, used=used, test=True, **sizes)

    for round_ in range(MOST_ROUNDS + 1):
        smooth = limits.usable(some, bounds, None)
        used = smooth & ~odd[:, None]
        hyper, converged = hyperparameters.learn(some, periods, used, None if round_ else start)
        posterior, scores, found = conditioned(hyper, used)
        before, odd = odd, residuals.odd_rows(found, smooth)
        if round_ == MOST_ROUNDS or not (odd & ~before).any():
            break
        odd |= before
    if recipe.finds_limits:
        bounds = _tighter(bounds, limits.cut_short(some, periods, found, odd))
    reactions, unexplained = limits.react(some, periods, bounds, found)
    odd = (odd & some.free(bounds).all(1)) | unexplained
    before, used = used, limits.usable(some, bounds, reactions) & ~odd[:, None]
    if (used != before).any():
        posterior, scores, found = conditioned(hyper, used)
    posterior = posterior._replace(limits=bounds, reactions=reactions)

    marks, errors = marks & ~np.uint8(ODD), np.full(data.states.shape, np.nan)
    marks[rows[seen][odd]] |= ODD
    errors[rows[seen]] = np.where(used, found.errors, np.nan)
    if not seen.all():  # Where those steps ended shows where episodes fail.
        unseen, after = lagged.take(~seen), data.next_states.copy()
        changes = conditioning.mean_changes(posterior, periods, unseen)
        after[rows[~seen]] = np.clip(data.states[rows[~seen]] + changes, *bounds)
        data = data._replace(next_states=after)
    rmse, change_std, coverage = np.array(scores).T
    report = Report(rmse, change_std, coverage, hyper.noise, converged, np.int32(odd.sum()), names)
    return Fit(dynamics, recipe, data, marks, posterior, report, errors)


def again(old: Fit, search: bool) -> Fit:
    """With a posterior of all its data. With `search`, or new limits, everything is found anew."""
    from jempower.gp import conditioning, limits

    posterior, recipe, periods = old.posterior, old.recipe, old.dynamics.periods
    lagged, rows = old.data.with_past(old.dynamics.lags, periods)
    seen = old.marks[rows] & UNSEEN == 0
    some, bounds, size = lagged.take(seen), posterior.limits, posterior.weights.shape[1]
    if recipe.finds_limits:
        after = some.next_states
        beyond = np.array([bounds[0] - after.min(0), after.max(0) - bounds[1]])
        held = np.where(beyond <= posterior.hyper.noise, bounds, as_bounds(None, len(after.T), ""))
        bounds = _tighter(held, limits.piled_up(some, periods))
    if search or (bounds != posterior.limits).any():
        names = old.report.names if old.report else ("",) * bounds.shape[1]
        return learn(
            old.data, old.marks, old.dynamics, recipe, names, bounds, posterior.hyper, size
        )
    used = limits.usable(some, bounds, posterior.reactions)
    used &= (old.marks[rows[seen]] & ODD == 0)[:, None]
    sizes = {"most_centres": recipe.max_centres, "fewest_centres": size}
    found = conditioning.condition(some, periods, posterior.hyper, bounds, used=used, **sizes)[0]
    return old._replace(posterior=found._replace(reactions=posterior.reactions))
