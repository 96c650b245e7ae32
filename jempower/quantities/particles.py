"""Open-loop empowerment of a random system, by pushing samples down the tree of sequences.

All sequences share each sample's noise, so what the actions cannot change adds exactly nothing.
"""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels import bins, sampled
from jempower.channels.mixture import FARTHEST
from jempower.numerics import envelope, hashing
from jempower.numerics.angles import turns
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray, PyTree, replaced
from jempower.numerics.xla import stored
from jempower.quantities import pruning, rounding, tree
from jempower.quantities.sequences import Sequences
from jempower.results import Result, Status, invalidate
from jempower.runtime import batching

# A state is given at most this many samples, and this many numbers in all their steps.
MOST_SAMPLES, MOST_WORK = 2**19, 2**32
# The numbers in a block of samples, and in all groups' counts.
BLOCK_ENTRIES, MOST_COUNTS = 2**18, 2**26
# Gaussian noise comes from a Sobol sequence, in its first dimensions and for this many samples.
SOBOL_DIMS, SOBOL_SAMPLES = 64, 2**13
GRADIENT_SAMPLES = 2**13


class Binning(NamedTuple):
    """The plan: a kind of bins, and their number, on each axis of a grid or in all."""

    kind: Any
    size: int


@functools.lru_cache(maxsize=4)
def _sobol(dims: int) -> np.ndarray:
    from scipy.stats import qmc

    points = qmc.Sobol(dims, bits=32, rng=0).random(SOBOL_SAMPLES)
    return (points * 2**32).astype(np.uint32)


def _normal(bits: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(((bits >> 9).astype(float) + 0.5) / 2**22 - 1)


class Particles(Quantity):
    """Each sequence's row is a histogram of its samples' outcomes, with one column for failure."""

    asked: Sequences
    sobol: AnyArray  # None if the model takes keys
    facts: Facts = eqx.field(static=True)
    actions: int = eqx.field(static=True)
    block: int = eqx.field(static=True)
    most_blocks: int = eqx.field(static=True)
    ladder: tuple[Binning, ...] = eqx.field(static=True)

    default_tol: ClassVar[float] = sampled.DEFAULT_TOL

    @classmethod
    def of(cls, asked: Sequences, model: Model, state: PyTree, facts: Facts) -> "Particles":
        actions, numbers = model.num_actions, tree.size_of(state)
        ladder = [Binning(bins.Slots, 255), Binning(bins.Slots, 8191)]
        dims = 1 if model.sensor_std is None else model.observed_size(state)
        if model.sensor_std is not None:
            ladder = [Binning(bins.Grid, n) for n in {1: (64, 512), 2: (48, 128)}.get(dims, ())]
            ladder += [Binning(bins.Points, n) for n in ((1024,) if dims > 2 else ()) + (8192,)]

        def columns(plan: Binning) -> int:
            return plan.size ** (dims if plan.kind is bins.Grid else 1) * sampled.GROUPS

        rows = nodes = 0 if asked.are_all else asked.count(actions)
        if asked.are_all:
            rows = tree.count_sequences(actions, asked.horizon, max(numbers, columns(ladder[0])))
        nodes = model.hold * (nodes * asked.horizon or max(2 * rows, asked.horizon))
        checks.require_room(rows * columns(ladder[0]), "the counts", "lower budget", MOST_COUNTS)
        ladder = [plan for plan in ladder if rows * columns(plan) <= MOST_COUNTS]
        block = 2 ** int(np.clip(math.log2(BLOCK_ENTRIES / (rows * max(numbers, 16))), 0, 7))
        most = min(MOST_SAMPLES, MOST_WORK // (nodes * max(numbers, facts.width, 16)))
        sobol = None
        if model.noisy:
            sobol = _sobol(min(asked.horizon * model.hold * numbers, SOBOL_DIMS))
            most = min(most, SOBOL_SAMPLES * sampled.GROUPS)
        most_blocks = 2 ** int(
            math.log2(max(most, 64, block * sampled.GROUPS) / block / sampled.GROUPS)
        )
        return cls(asked, sobol, facts, actions, block, most_blocks, tuple(ladder))

    @property
    def sequences(self) -> AnyArray:
        return tree.sequences(self.actions, self.asked.horizon) if self.asked.are_all else None

    def describe(self) -> dict[str, Any]:
        return self.asked.describe()

    def sizes(self) -> tuple[int, int]:
        return 8, 1

    def plans(self, problem: tuple, tol: float) -> tuple[Binning, ...]:
        return self.ladder

    def _noise(self, model: Model, state: PyTree, key: Array, block: Array) -> Array:
        """For each sample of a block, [step, dim] normal numbers, or else a key."""
        own = jax.random.fold_in(key, block)
        if self.sobol is None:
            return jax.random.split(own, self.block)
        steps, dims = self.asked.horizon * model.hold, self.sobol.shape[1]
        # A digital shift makes the groups independent, and leaves each one's points as even.
        bits = lax.dynamic_slice_in_dim(self.sobol, block * self.block, self.block)
        bits ^= jax.random.bits(key, (dims,), np.uint32)
        rest = jax.random.bits(own, (self.block, steps * len(state) - dims), np.uint32)
        return stored(_normal(jnp.hstack([bits, rest]))).reshape(self.block, steps, -1)

    def _draw(
        self, problem: tuple, kept: Array | None, group: Array, block: Array
    ) -> sampled.Block:
        model, state, key = problem

        def one(noise: Array) -> tree.Node:
            def move(state: PyTree, action: Array, time: Any) -> PyTree:
                if self.sobol is None:
                    return model.sample(state, action, jax.random.fold_in(noise, time))
                return model.perturbed(state, action, noise[time])

            if kept is None:
                return tree.expand(model, state, self.asked.horizon, move=move)
            return jax.vmap(lambda sequence: tree.follow(model, state, sequence, move))(kept)

        noise = self._noise(model, state, jax.random.fold_in(key, group), block)
        leaves = stored(jax.vmap(one, out_axes=1)(noise))
        alive, each = ~leaves.failed, lambda f, *xs: jax.vmap(jax.vmap(f))(*xs)
        broken = each(hashing.holds_nan, leaves.state)
        if model.sensor_std is None:
            outcomes = each(lambda x: hashing.hash_of(model.observe(x))[0], leaves.state)
            broken |= outcomes == hashing.NOT_A_NUMBER
            return sampled.Block(outcomes, alive, jnp.where((broken & alive).any(), jnp.nan, 0))
        seen = each(lambda x: tree.vector(model.observe(x)), leaves.state)
        outcomes = seen / model.sensor_std
        broken |= ~(jnp.abs(outcomes) < FARTHEST).all(-1)
        some = lax.stop_gradient(jax.tree.map(lambda x: x[:, 0], (leaves, seen)))
        roundoff = rounding.through_sensor(lax.stop_gradient(model), *some)
        roundoff *= (1 + self.asked.horizon * model.hold * self.facts.substeps) ** 0.5
        outcomes = jnp.where((alive & ~broken)[..., None], outcomes, 0)
        return sampled.Block(outcomes, alive, jnp.where((broken & alive).any(), jnp.nan, roundoff))

    def _bins(self, problem: tuple, plan: Binning, first: sampled.Block) -> bins.Bins:
        model, _, key = problem
        if plan.kind is bins.Slots:
            return bins.Slots(jnp.zeros(plan.size + 1, np.uint32))
        periods = model.observed_periods or (None,) * first.outcomes.shape[-1]
        geometry = turns(periods) / model.sensor_std, tuple(map(bool, periods))
        key = jax.random.fold_in(key, sampled.GROUPS + 1)
        return plan.kind.over(first.outcomes, first.alive, *geometry, plan.size, key)

    def solve(self, problem: tuple, plan: Binning, tol: Array, warm: None) -> tuple[Result, None]:
        (model, state, _), asked = problem, self.asked
        kept, met = asked.listed, Status.CONVERGED
        if asked.budget:  # Chosen on one path of the noise, which may hide their differences.
            kept = pruning.expand(model, state, asked.horizon, asked.budget, False)[1]
            met = Status.LOWER_BOUND
        result = sampled.solve(
            functools.partial(self._draw, problem, kept),
            functools.partial(self._bins, problem, plan),
            most_blocks=self.most_blocks,
            policy=asked.policy_of_sequences(self.actions),
            tol=tol,
            is_last=plan == self.ladder[-1],
        )
        status = jnp.where(result.status == Status.CONVERGED, met, result.status)
        result = replaced(result, status=status, sequences=kept)
        valid = ~hashing.holds_nan(state) & (
            model.sensor_std is None or jnp.all(model.sensor_std > 0)
        )
        return invalidate(result, ~valid, Status.INVALID_INPUT), None

    def lacks_gradient(self, problem: tuple, tol: Any) -> Any:
        model = problem[0]
        return (
            model.sensor_std is None or self.facts.jumps or (self.sobol is None and model.can_fail)
        )

    def with_gradient(self, problem: tuple, result: Result, tol: Array, plans: tuple) -> Result:
        floats, rest = eqx.partition(problem, eqx.is_inexact_array)
        live = floats, self.asked.policy_of_sequences(self.actions)
        return envelope.with_gradient(result, _gradient, live, rest, self, result.sequences)

    def _slopes(self, plan: Binning, operand: tuple) -> tuple[Any, Array]:
        """Along the samples' paths; and whether these bins were fine enough for that."""
        floats, weights, rest, kept = operand
        fixed = eqx.combine(floats[0], rest)
        first = self._draw(fixed, kept, jnp.int32(sampled.GROUPS), jnp.int32(0))

        def information(floats: Any) -> tuple[Array, Array]:
            problem, shares = (
                eqx.combine(floats[0], rest),
                weights if floats[1] is None else floats[1],
            )
            columns = self._bins(problem, plan, first)

            @jax.checkpoint
            def add(counts: Array, number: Array) -> tuple[Array, None]:
                block = self._draw(problem, kept, *jnp.divmod(number, sampled.GROUPS)[::-1])
                return counts + sampled.rows_of(columns, block)[1], None

            zeros = jnp.zeros(jax.eval_shape(sampled.rows_of, columns, first)[1].shape)
            blocks = min(GRADIENT_SAMPLES // self.block, self.most_blocks * sampled.GROUPS)
            counts = lax.scan(add, zeros, jnp.arange(blocks))[0]
            counts = counts[:, : counts.shape[1] - columns.coarse_columns]
            return sampled.information(counts, shares / shares.sum()), columns.error(
                jnp.zeros(())
            ) < 1e-3

        return jax.grad(information, has_aux=True)(floats)


def _gradient(floats: Any, weights: Array, rest: Any, method: Particles, kept: Any) -> Any:
    if method.ladder[0].kind is bins.Slots:
        return jax.tree.map(jnp.zeros_like, floats)
    found = None
    for plan in method.ladder[-2:] if method.ladder[0].kind is bins.Grid else method.ladder[-1:]:
        slopes, operand = functools.partial(method._slopes, plan), (floats, weights, rest, kept)
        found = batching.only_if(found is None or ~found[1], slopes, operand, found)
    return found[0]  # type: ignore[index]
