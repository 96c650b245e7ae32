"""The capacity of a channel that is known only by samples, with an error that covers their luck.

Capacity is convex in the channel, so that of the sampled rows is too high on average. The other
side comes from cross-validation: the weights and the decoder p(action | outcome) of one half of the
samples are scored on the other half. The truth lies between the two, up to their scatter, which
independent groups of samples show.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower.channels.bins import Alive, Bins
from jempower.channels.discrete import solve_table
from jempower.channels.problem import SENSITIVITY
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.xla import dot
from jempower.results import Result, Status, invalidate

DEFAULT_TOL = 0.01
GROUPS = 8
# Student's t for that many groups, which is exceeded 3 times in 1,000.
DEVIATIONS = 4.4
# An outcome that none of n samples met may still have a chance of this over n.
UNSEEN = 3.0


class Block(NamedTuple):
    """Some samples of every action."""

    outcomes: Any  # [action, sample, ...]
    alive: Alive
    roundoff: Array  # of an outcome, in deviations of the noise. NaN if one is no number.


def _with_unseen(error: Any, share: Any, xp: Any) -> Any:
    """An outcome that no sample met matters most where the others show no doubt at all."""
    chance = xp.minimum(2 * share, 1)
    return xp.maximum(error + UNSEEN * share, chance * (1 - xp.log(chance)))


def first_count(tol: Any, xp: Any = jnp) -> Any:
    """The fewest samples that can meet `tol`, as a power of two."""
    return 2 ** xp.ceil(xp.log2(xp.clip(16 / tol, 128, 4096))).astype(xp.int32)


def from_groups(
    whole: np.ndarray, each: np.ndarray, unseen: float
) -> tuple[np.ndarray, np.ndarray]:
    """A value and its error, from the capacities by all samples and by each group's alone.

    Args:
        unseen: The steps in a sequence, over the samples of each.
    """
    excess = each.mean(0) - whole
    # The bias falls as 1 / samples, or as its root where actions are nearly tied.
    low, high = np.maximum(excess, 0) / (GROUPS - 1), np.abs(excess) / (GROUPS**0.5 - 1)
    scatter = DEVIATIONS * each.std(0, ddof=1) / GROUPS**0.5
    return np.maximum(whole - low, 0), _with_unseen(high - low + scatter, unseen, np)


def next_count(miss: Any, count: Any, most: Any, xp: Any = jnp) -> Any:
    """The samples to go on to, if the error is `miss` times too large; or 0, to stop.

    It also stops if `most` could not be enough, even were the error to fall as 1 / samples.
    """
    factor = xp.where((miss > 2.5) & (4 * count <= most), 4, 2)
    return count * factor * ((miss > 1) & (2 * count <= most) & (miss * count <= 2 * most))


def information(rows: Float[Array, "action column"], weights: Float[Array, " action"]) -> Array:
    rows = rows / rows.sum(1, keepdims=True)
    return dot(weights, (rows * (safe_log(rows) - safe_log(dot(weights, rows)))).sum(1))


def rows_of(bins: Bins, block: Block) -> tuple[Bins, Array, Array]:
    """`bins.count`, with a first column for failure."""
    bins, counts, stray = bins.count(block.outcomes, block.alive)
    return bins, jnp.column_stack([(~block.alive).sum(1).astype(counts.dtype), counts]), stray


def _held_out(trained: Array, weights: Array, tests: Float[Array, "group action column"]) -> Array:
    """Each group's lower bound on the information, by the decoder of other samples."""
    mixture = dot(weights, trained)
    ratios = jnp.where(mixture > 1e-20, trained / (mixture + 1e-30), 1)
    # The decoder leaves room for as many surprises as there are.
    doubt = jnp.clip(dot(weights, (tests.mean(0) * (ratios < 0.01)).sum(1)), 1e-5, 0.5)
    return dot((tests * jnp.log((1 - doubt) * ratios + doubt)).sum(2), weights)


class _Tally(NamedTuple):
    bins: Any
    counts: Float[Array, "group action column"]
    stray: Array  # samples that found no bin of their own
    roundoff: Array


def _estimate(
    tally: _Tally, samples: Array, policy: Array | None, tol: Array
) -> tuple[Array, Array, Array, Array]:
    """The value, the error of sampling and that of the bins, and the weights."""
    columns = tally.counts.shape[2] - tally.bins.coarse_columns
    groups = tally.counts[..., :columns] * (GROUPS / samples)
    halves = groups.reshape(2, GROUPS // 2, *groups.shape[1:])
    tables = jnp.concatenate([halves.mean(1), groups.mean(0)[None]])
    if policy is None:
        solved = lax.map(lambda rows: solve_table(rows, tol / 20), tables)
        weights, whole, gap = solved.distribution, solved.value[2], solved.error[2]
    else:
        weights, whole, gap = jnp.stack([policy] * 3), information(tables[2], policy), 0
    scores = jax.vmap(_held_out)(tables[:2], weights[:2], halves[::-1])
    width = whole - scores.mean()
    # The sampled capacity is too high by a third of the width if its bias falls as 1 / samples, and
    # by up to all of it if near ties between the actions make that 1 / sqrt(samples).
    scatter = DEVIATIONS * scores.std(ddof=1) / GROUPS**0.5
    error = _with_unseen(gap + 2 / 3 * jnp.abs(width) + scatter, 1 / samples, jnp)
    change = 0 * whole
    if tally.bins.coarse_columns:
        coarse = jnp.column_stack([tally.counts[..., 0].sum(0), tally.counts[..., columns:].sum(0)])
        change = information(coarse, weights[2]) - whole
    stray = tally.stray / (samples * groups.shape[1]) * jnp.log(2.0 * groups.shape[1])
    return jnp.maximum(whole - width / 3, 0), error, tally.bins.error(change) + stray, weights[2]


def solve(
    draw: Callable[[Array, Array], Block],
    bins_for: Callable[[Block], Bins],
    *,
    most_blocks: int,
    policy: Array | None,
    tol: Array,
    is_last: bool,
) -> Result:
    """Sample until `tol` is met.

    Args:
        draw: `draw(group, number)` gives a block.
        bins_for: Makes the bins from a first block, which is then left out.
        most_blocks: In each group.
        policy: Fixed weights, to give their information instead.
        is_last: Whether there are no finer bins to go on to.
    """
    draw = jax.jit(draw)
    like = jax.eval_shape(draw, jnp.int32(0), jnp.int32(0))
    actions, size = like.alive.shape

    def add(number: Array, tally: _Tally) -> _Tally:
        """Block -1 makes the bins, inside the loop so that the model is compiled once."""
        first, group = number < 0, number % GROUPS
        block = draw(jnp.where(first, GROUPS, group), jnp.maximum(number, 0) // GROUPS)

        def count() -> _Tally:
            bins, rows, stray = rows_of(tally.bins, block)
            roundoff = jnp.maximum(tally.roundoff, block.roundoff)
            return _Tally(bins, tally.counts.at[group].add(rows), tally.stray + stray, roundoff)

        return lax.cond(first, lambda: tally._replace(bins=bins_for(block)), count)

    def round_(carry: tuple) -> tuple:
        tally, done, blocks, _ = carry
        tally = lax.fori_loop(done, blocks * GROUPS, add, tally)
        value, luck, coarse, weights = _estimate(tally, blocks * GROUPS * size, policy, tol)
        rounding = SENSITIVITY * jnp.minimum(tally.roundoff, 20)
        error = luck + jnp.minimum(coarse, np.log(actions)) + rounding
        # Coarse points show their own error only once the samples' luck no longer hides it.
        too_coarse = jnp.isinf(coarse) | ((coarse > tol / 2) & (coarse > luck / 4))
        status = jnp.select(
            [error <= tol, jnp.isnan(rounding), rounding > tol / 2, too_coarse & (not is_last)],
            [Status.CONVERGED, Status.DIVERGED, Status.PRECISION_LIMIT, Status.PLAN_TOO_SMALL],
            Status.SAMPLE_LIMIT,
        ).astype(jnp.int8)
        miss = luck / jnp.maximum(
            tol - coarse - rounding, jnp.maximum(tol / 4, (coarse > tol) * coarse)
        )
        more = next_count(miss, blocks, most_blocks) * (status == Status.SAMPLE_LIMIT)
        return tally, blocks * GROUPS, more.astype(jnp.int32), Result(value, error, status, weights)

    bins, rows, stray = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype),
        jax.eval_shape(lambda x: rows_of(bins_for(x), x), like),
    )
    tally, zero = _Tally(bins, jnp.stack([rows] * GROUPS), stray, jnp.zeros(())), jnp.zeros(())
    blank = Result(zero, zero, jnp.int8(0), jnp.zeros(actions))
    blocks = jnp.clip(first_count(tol) // (GROUPS * size), 1, most_blocks).astype(jnp.int32)
    first = tally, jnp.int32(-1), blocks, blank
    result = lax.while_loop(lambda carry: carry[2] > 0, round_, first)[3]
    return invalidate(result, result.status == Status.DIVERGED, Status.DIVERGED)
