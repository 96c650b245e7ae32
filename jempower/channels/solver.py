"""The Blahut-Arimoto loop that every kind of channel shares.

For any weights p over the actions, with d[a] the divergence of action a's outcomes from the
mixture of all, sum(p * d) <= capacity <= max(d). The loop stops on the gap between the best of
these bounds, so its acceleration decides how soon the answer comes, and never whether it is right.
The two bounds need not come from the same weights.

The textbook update is mirror ascent with a step of 1. Longer steps and Nesterov's momentum speed it
up, and the momentum is restarted when the last move opposes the gradient.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jempower.numerics.arithmetic import tree_sum
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import at_least, dot, greatest
from jempower.results import Result, Status
from jempower.runtime import devices

MAX_ITERATIONS = 100_000
# Nesterov's method is stable up to a step of 4/3 over the curvature, which is at most 1.
STEP = 1.3
# An iteration is up to this many updates, and then one evaluation of the channel.
MOST_UPDATES = 12
# A gap of a few roundings may never close. One more is accepted after each so many iterations.
PATIENCE = 500
# The weight added for the upper bound is this much more than the surrogate predicts to be enough.
TOP_UP = 1.4


class Channel(Protocol):
    """All that the solver asks of a channel."""

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        """KL(outcomes of each action || the mixture with these weights), in nats."""
        ...


class Surrogate(Protocol):
    """A cheap stand-in for a channel, on which weights that are left out have no effect."""

    def guess(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        """It changes about as the divergences do, and by -log(c) if the weights are scaled by c."""
        ...

    def relief(self, weights: Array, guess: Array, added: Array) -> Float[Array, " action"]:
        """How far the guess at these weights falls, to first order, as those are added."""
        ...


class _WithBonus(NamedTuple):
    channel: Channel
    bonus: Float[Array, " action"]

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        return self.channel.divergences(weights) + self.bonus


class Bounds(NamedTuple):
    """The best bounds so far. `lower` is the information that `distribution` carries."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    distribution: Float[Array, " action"]
    divergences: AnyArray = None  # at `distribution`
    iterations: AnyArray = None

    @property
    def gap(self) -> Float[Array, ""]:
        return jnp.maximum(self.upper - self.lower, 0)

    @property
    def rounding(self) -> Float[Array, ""]:
        """How far floating-point arithmetic may have moved the bounds."""
        return jnp.finfo(self.lower.dtype).eps * (6 + 3 * jnp.abs(self.lower))


class _Search(NamedTuple):
    best: Bounds
    weights: Float[Array, " action"]
    velocity: Float[Array, " action"]  # of the log weights
    ascent: Float[Array, " action"]  # divergences less their mean: the gradient in the weights
    guess: Float[Array, " action"]  # what steers the updates, at these weights
    age: Float[Array, ""]  # updates since the momentum was last restarted
    trusted: Int[Array, ""]  # the most updates in an iteration
    steps: Int[Array, ""]  # updates in the next iteration
    change: Float[Array, ""]  # of the information, in the last iteration
    information: Float[Array, ""]


def _repeated(going: Callable, step: Callable, carry: tuple, most: int) -> tuple:
    """A while loop of at most so many trips. An accelerator asks the host at each trip of one."""
    if not devices.in_lockstep():
        return lax.while_loop(going, step, carry)

    def masked(_: Array, old: tuple) -> tuple:
        return jax.tree.map(lambda x, y: jnp.where(going(old), x, y), step(old), old)

    return lax.fori_loop(0, most, masked, carry)


def blahut_arimoto(
    channel: Channel,
    start: Float[Array, " action"],
    *,
    gap: ArrayLike,
    bonus: Float[Array, " action"] | None = None,
    surrogate: Surrogate | None = None,
    forecast: Float[Array, " action"] | None = None,
    max_iterations: ArrayLike = MAX_ITERATIONS,
    accelerate: bool = True,
    rounds: int | None = None,
) -> Bounds:
    """Raise the mutual information until the bounds on the capacity are within `gap`.

    The update is p <- p * exp(step * d), with Nesterov momentum on log p.

    Args:
        channel: Turns weights into divergences.
        start: Weights to start from, at any scale. Rows with weight 0 are left out for good,
            which is how padding and merged rows are hidden.
        gap: In nats.
        bonus: For each action, a number of nats that is added to d. The bounds are then on the
            greatest information plus mean bonus.
        surrogate: It steers the updates between two evaluations, and proposes weights for the upper
            bound. By default d itself steers.
        forecast: A guess at d - sum(p * d) for `start`, to climb by before the first evaluation.
        max_iterations: The most evaluations of the bounds.
        accelerate: If false, run the textbook update, and stop when the information changes by
            less than `gap`. That is no bound on the error.
        rounds: Run just so many iterations, and seek a good upper bound only in the last. Channels
            in lockstep then wait neither for one another nor for the host.
    """
    active = start > 0
    channel = channel if bonus is None else _WithBonus(channel, bonus)
    floor = jnp.finfo(start.dtype).eps ** 2

    def steer(weights: Array) -> Array:
        if surrogate is None:
            return channel.divergences(jnp.where(active, weights, 0))
        return surrogate.guess(weights)

    def upper_bound(
        weights: Array, guess: Array, ascent: Array, information: Array
    ) -> tuple[Array, Array]:
        """An upper bound, and a guess at how far above the information the best one would be.

        max(d) is set by the one worst action. Topping up the few that exceed the information
        costs every action only the weight that was added, which is a mean of their excesses.
        """
        worst = greatest(ascent)
        if surrogate is None:
            return information + worst, worst
        # Adding weight to one action also lowers the divergences of those that overlap it. So the
        # weight that a group needs is split among its actions, by their squared excesses.
        excess = at_least(ascent, 0)
        relief = surrogate.relief(weights, guess, excess**2)
        added = TOP_UP * excess * (excess**2 / at_least(relief, 1e-30))
        cost = tree_sum(added)

        def evaluate() -> Array:
            return greatest(
                jnp.where(active, channel.divergences((weights + added) / (1 + cost)), 0)
            )

        worthwhile = (cost < gap) & (worst > gap)
        upper = jnp.minimum(
            information + worst, lax.cond(worthwhile, evaluate, lambda: jnp.inf + cost)
        )
        return upper, jnp.where(worthwhile, upper - information, cost)

    def diameter(best: Bounds) -> Array:
        """The curvature is at most the squared Hellinger diameter of the rows, and so at most
        4 max(d): nearly useless channels can take long steps."""
        return 4 * best.upper if bonus is None and not rounds else jnp.ones_like(best.upper)

    def climb(search: _Search) -> tuple[Array, Array]:
        step = STEP / jnp.clip(diameter(search.best), 1e-6, 1) if accelerate else 1.0

        def update(ascent: Array, weights: Array, velocity: Array, age: Array) -> tuple:
            momentum = (age + 1) / (age + 4) * accelerate
            move = jnp.exp(momentum**2 * velocity + (1 + momentum) * step * ascent)
            # The cap keeps a weight finite when it comes back fast from the floor.
            weights = -at_least(-at_least(weights * move, floor), -1e4)
            return weights, momentum * velocity + step * ascent, age + 1

        position = update(search.ascent, search.weights, search.velocity, search.age)
        if not accelerate:
            return position[:2]
        offset, end = search.ascent - search.guess, search.age + search.steps
        # The weights are not normalised in between: their sum corrects itself like any other mode.
        if rounds:  # With no masks, which would move as much memory as the rest.
            return lax.fori_loop(
                1, MOST_UPDATES, lambda _, at: update(offset + steer(at[0]), *at), position
            )[:2]
        return _repeated(
            lambda at: at[2] < end,
            lambda at: update(offset + steer(at[0]), *at),
            position,
            MOST_UPDATES - 1,
        )[:2]

    def advance(search: _Search, closing: bool = True) -> _Search:
        weights, velocity = climb(search)
        velocity, weights = jnp.where(weights > floor, velocity, 0), jnp.where(active, weights, 0)
        weights /= tree_sum(weights)
        divergences = jnp.where(active, channel.divergences(weights), 0)
        information = tree_sum(weights * divergences)
        ascent = jnp.where(active, divergences - information, 0)

        guess = divergences if surrogate is None or not accelerate else surrogate.guess(weights)
        old, worst = search.best, greatest(ascent)
        upper, hoped = (
            upper_bound(weights, guess, ascent, information)
            if closing
            else (information + worst, worst)
        )
        better = (information >= old.lower) | (not accelerate)
        best = Bounds(
            lower=jnp.where(better, information, old.lower),
            upper=jnp.minimum(upper, old.upper),
            distribution=jnp.where(better, weights, old.distribution),
            divergences=jnp.where(better, divergences, old.divergences),
            iterations=old.iterations + 1,
        )
        # A drop in value would be the usual sign to restart, but in float32 it fires on rounding.
        uphill = dot(weights * ascent, velocity) >= 0
        # A surrogate that helped neither bound is trusted for half as long. The first update needs
        # none, so a poor surrogate cannot prevent convergence.
        helped = better | (best.upper < old.upper)
        trusted = jnp.where(
            helped, jnp.minimum(search.trusted + 1, MOST_UPDATES), (search.trusted + 1) // 2
        )
        age = jnp.where(uphill, search.age + search.steps, 0)
        # The gap falls about as 1 / age^2, which tells how many more updates it needs.
        needed = (age + 2) * (jnp.sqrt(jnp.clip(hoped, 0, best.gap) / gap) - 1) + 4
        steps = jnp.clip(needed, 1, trusted).astype(trusted.dtype)
        return _Search(
            best=best,
            weights=weights,
            velocity=jnp.where(uphill, velocity, 0),
            ascent=ascent,
            guess=guess,
            age=age,
            trusted=trusted,
            steps=MOST_UPDATES + 0 * steps
            if rounds
            else jnp.where(diameter(best) < 1, 1, steps),  # long steps would upset the sum
            change=jnp.abs(information - search.information),
            information=information,
        )

    def unfinished(search: _Search) -> Bool[Array, ""]:
        best = search.best
        if accelerate:
            reachable = jnp.clip(best.iterations / PATIENCE, 0.5, 8) * best.rounding
            far = best.gap > jnp.maximum(gap - best.rounding, reachable)
        else:
            far = search.change >= gap
        return (best.iterations == 0) | (far & (best.iterations < max_iterations))

    # Made from `start`, they are spread over devices and threads as it is.
    zeros, zero = 0 * start, jnp.zeros_like(total := start.sum())
    none = jnp.zeros_like(zero, dtype=int)
    ascent, steps = zeros, none
    if forecast is not None:
        ascent = jnp.where(active, forecast, 0)
        steps += jnp.where(jnp.greater(gap, 5e-3), MOST_UPDATES // 2, MOST_UPDATES)
    first = _Search(
        best=Bounds(zero - jnp.inf, zero + jnp.inf, zeros, zeros, none),
        weights=start / total,
        velocity=zeros,
        ascent=ascent,
        guess=zeros if forecast is None else steer(start / total),
        age=zero,
        trusted=none + MOST_UPDATES,
        steps=steps,
        change=zero,
        information=zero - jnp.inf,
    )

    if rounds:
        return advance(lax.fori_loop(1, rounds, lambda _, x: advance(x, False), first)).best

    return lax.while_loop(unfinished, advance, first).best


def blended(
    channel: Channel, guess: Float[Array, " action"], active: Bool[Array, " action"]
) -> Float[Array, " action"]:
    """Blend `guess` with uniform weights, so that the actions it left out can come back.

    The worse the guess, the more is blended in, up to a tenth.
    """
    guess = guess / guess.sum()
    divergences = jnp.where(active, channel.divergences(guess), 0)
    gap = divergences.max() - dot(guess, divergences)
    blend = jnp.clip(gap / 4, jnp.finfo(guess.dtype).eps, 0.1)
    return (1 - blend) * guess + blend * active / active.sum()


def conclude(
    bounds: Bounds, tol: ArrayLike, *, integration: ArrayLike = 0.0, rounding: ArrayLike = 0.0
) -> Result:
    """Add up the error and, if it exceeds `tol`, name its largest part."""
    rounding = bounds.rounding + rounding
    error = bounds.gap + integration + rounding
    status = jnp.select(
        [
            error <= tol,
            ~jnp.isfinite(error + bounds.lower),
            (integration >= rounding) & (bounds.gap <= tol),
            8 * rounding >= bounds.gap,
        ],
        [Status.CONVERGED, Status.INVALID_INPUT, Status.PLAN_TOO_SMALL, Status.PRECISION_LIMIT],
        Status.ITERATION_LIMIT,
    )
    return Result(jnp.maximum(bounds.lower, 0), error, status.astype(jnp.int8), bounds.distribution)
