"""The search for the best weights over Gaussian outcomes, by any integrator."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jempower.channels import solver
from jempower.channels.lattice import Lattice
from jempower.channels.mixture import Mixture
from jempower.channels.solver import Bounds
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.linalg import UNROLLED_DIMS
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import dot
from jempower.runtime import batching, devices

# The least share of tol that the solver's gap is given.
NARROW_GAP = 0.1
# Channels whose first guesses differ by less than this, summed, have similar answers.
SIMILAR = 0.1
# States in lockstep all take this many iterations, which suffice for about 19 in 20 on a lattice.
# The others go on by themselves, in up to so many groups.
ROUNDS, LATE_GROUPS = 5, 32


class Integrator(Protocol):
    """A way to turn Gaussian outcomes into a channel that the solver can evaluate."""

    @property
    def too_coarse(self) -> AnyArray:
        """Whether not even its error could be trusted."""

    def room_for_gap(self, tol: Array) -> Array:
        """What will probably be left of `tol` after the integration error."""

    def channel(self) -> Any: ...

    def refine(self, channel: Any, bounds: Bounds, tol: Array) -> tuple[Bounds, Array]:
        """The solver's bounds, corrected, and the integration error that is left in them."""


class WarmStart(NamedTuple):
    """A solved channel's answer, for a similar one to start from. Zeros if there is none."""

    even: Float[Array, " action"]  # its own first guess, by which similar channels are known
    weights: Float[Array, " action"]
    offsets: Float[Array, " action"]  # what the surrogate failed to predict of its divergences


class Overlap(NamedTuple):
    """A surrogate for Gaussian outcomes, by how much of the weight each row competes with.

    An accelerator computes the matrix again at each use, sooner than it could read it.
    """

    source: Mixture | Array | Callable[[Array], Array]  # The last is the product itself.

    @classmethod
    def of(cls, mixture: Mixture) -> "Overlap":
        afresh = devices.in_lockstep() and mixture.shared and mixture.dims <= UNROLLED_DIMS
        return cls(mixture if afresh else mixture.overlap())

    def guess(self, weights: Array) -> Array:
        return -safe_log(self.times(weights))

    def relief(self, weights: Array, guess: Array, added: Array) -> Array:
        return self.times(added) * jnp.exp(guess)

    def times(self, weights: Array) -> Array:
        if callable(self.source):
            return self.source(weights)
        if not isinstance(self.source, Mixture):
            return dot(weights, self.source)
        # Without the barrier, XLA would move the matrix out of the loop, and so store it.
        same = lax.optimization_barrier((self.source, weights))[0]
        return (same.overlap().T * weights).sum(1)


def evened(active: Array, overlap: Overlap | None) -> Array:
    """Weights that are even over outcomes, not over actions. `active` holds ones and zeros."""
    start = active if overlap is None else active / jnp.maximum(overlap.times(active), 1)
    return start / start.sum()


class Attempt(NamedTuple):
    """What a run of the solver found, and where the next would begin."""

    gap: Float[Array, ""]  # for the next, or 0 if there is no call for one
    weights: Float[Array, " action"]
    forecast: Float[Array, " action"] | None
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    error: Float[Array, ""]  # of the integration


class Search(NamedTuple):
    """Runs of the solver, each corrected by the integrator, until the error is within `tol`."""

    integrator: Integrator
    overlap: Overlap | None
    room: Float[Array, ""]  # what rounding leaves of `tol`
    tol: Float[Array, ""]  # If it is infinite, the search gives up at once.

    def first(self, even: Array, warm: WarmStart | None) -> Attempt:
        """From the warm start if it is of a similar channel, and else by the surrogate alone."""
        gap = jnp.maximum(self.integrator.room_for_gap(self.room), NARROW_GAP * self.tol)
        start, forecast, nothing = even, None, [jnp.zeros_like(gap)] * 3
        if self.overlap is None:
            return Attempt(gap, start, forecast, *nothing)
        if warm is not None:
            similar = jnp.abs(even - warm.even).sum() < SIMILAR
            start = jnp.where(similar & (even > 0), 0.85 * warm.weights + 0.15 * even, even)
        guess = self.overlap.guess(start)
        forecast = guess - dot(start, guess)
        if warm is not None:
            forecast = jnp.where(similar, warm.offsets + guess, forecast)
        return Attempt(gap, start, forecast, *nothing)

    def attempt(self, channel: Any, last: Attempt, rounds: int | None = None) -> Attempt:
        gap = last.gap
        found = solver.blahut_arimoto(
            channel,
            last.weights,
            gap=jnp.where(gap > 0, gap, jnp.inf),  # Under vmap, those that are done come along.
            surrogate=self.overlap,
            forecast=last.forecast,
            rounds=rounds,
        )
        bounds, error = self.integrator.refine(channel, found, self.room)
        # If the integration took more than was foreseen, a narrower gap can make up for it.
        left = self.room - error - 2 * found.rounding
        narrower = (bounds.gap > left) & (left > NARROW_GAP * self.tol / 2) & (gap > left)
        following = jnp.where(narrower, 0.8 * left, 0)
        if rounds:
            unfinished = (bounds.gap > left) & (found.gap + found.rounding > gap)
            following = jnp.where(unfinished, gap, following)
        forecast = None if last.forecast is None else found.divergences - found.lower
        return Attempt(following, found.distribution, forecast, bounds.lower, bounds.upper, error)

    def attempts(self, channel: Callable[[], Any], first: Attempt) -> Attempt:
        return lax.while_loop(lambda x: x.gap > 0, lambda x: self.attempt(channel(), x), first)

    def _in_lockstep(self, channel: Any, even: Array) -> Attempt:
        first = self.first(even, None)
        last = self.attempt(channel, first, ROUNDS)
        # From the start, since a weight that was driven near 0 is slow to come back.
        arrays, rest = eqx.partition((self, first._replace(gap=last.gap)), eqx.is_array)

        def go_on(arrays: tuple) -> Attempt:
            search, first = eqx.combine(arrays, rest)
            channel = search.integrator.channel()
            return search.attempts(lambda: channel, first)

        return batching.only_if(last.gap > 0, go_on, arrays, last, LATE_GROUPS)

    def run(self, even: Array, warm: WarmStart | None) -> tuple[Attempt, WarmStart | None]:
        """The last attempt, and the next warm start."""
        channel, is_lattice = self.integrator.channel(), isinstance(self.integrator, Lattice)
        if is_lattice and self.overlap is not None and devices.in_lockstep():
            return self._in_lockstep(channel, even), warm
        last = self.attempts(lambda: channel, self.first(even, warm))
        if self.overlap is None or warm is None:
            return last, warm
        offsets = last.forecast - self.overlap.guess(last.weights)
        return last, WarmStart(jnp.where(self.tol < jnp.inf, even, 0), last.weights, offsets)
