"""Finding the sequences in a box of actions that carry the capacity.

A fixed number of sequences is kept. Each in turn moves up the slope of its own divergence, while
Blahut-Arimoto updates their weights, and those that carry least make room for fresh ones. Slopes in
the actions are finite differences, so the step needs no gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jempower.base import Model
from jempower.channels import climbing
from jempower.channels.mixture import FARTHEST
from jempower.channels.plans import Plan
from jempower.numerics.angles import turns, wrap
from jempower.numerics.xla import stored
from jempower.quantities import pruning, rounding, tree

Places = Float[Array, "row input"]  # a sequence's actions, from -1 at the box's low end to 1
# The first sequences are the most spread of so many times as many.
POOL = 6
# The moves for each time that the slopes in the actions are found, and fresh sequences come in.
MOVES, FRESH_SHARE = 3, 1 / 8
DIFFERENCE = 0.01
# An outcome moves by this times its gradient, by momentum, and by at most so many deviations.
STEP, MOMENTUM, LONGEST = 3.0, 0.5, 0.7


class Effort(NamedTuple):
    rows: int
    sweeps: int
    plan: Plan


class Found(NamedTuple):
    places: Places
    missed: Float[Array, ""]  # an estimate, in nats
    too_coarse: Bool[Array, ""]


class _Crowd(NamedTuple):
    places: Places
    seen: Float[Array, "row dim"]
    alive: Bool[Array, " row"]
    weights: Float[Array, " row"]
    velocity: Float[Array, "row dim"]
    reach: Float[Array, " row"]  # the share of a full move that its slopes can be trusted for


def _random(key: Array, count: int, horizon: int, controls: int) -> Places:
    """Sequences that are saturated and held to varying degrees, since those go furthest."""
    values, holds, (gains, keeps) = (
        jax.random.uniform(k, shape)
        for k, shape in zip(
            jax.random.split(key, 3),
            [(horizon, count, controls)] * 2 + [(2, count, 1)],
            strict=True,
        )
    )
    values = ((2 * values - 1) / (0.1 + gains)).clip(-1, 1)

    def hold(last: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return (jnp.where(now[1] < keeps * (1 - 2 / max(horizon, 2)), last, now[0]),) * 2

    return lax.scan(hold, values[0], (values, holds))[1].swapaxes(0, 1).reshape(count, -1)


def _least_squares(slopes: Float[Array, "input row dim"], wanted: Array) -> Places:
    """Moves in the inputs that move the outcomes as wanted, by conjugate gradients."""
    left, found = wanted, jnp.zeros(slopes.shape[:2])
    direction, last = found, jnp.ones(len(wanted))
    for _ in range(min(*slopes.shape[::2], 3)):
        gradient = (slopes * left).sum(2) - 0.01 * found
        size = (gradient**2).sum(0) + 1e-20
        direction, last = gradient + size / last * direction, size
        effect = (slopes * direction[..., None]).sum(0)
        length = size / ((effect**2).sum(1) + 0.01 * (direction**2).sum(0) + 1e-20)
        found, left = found + length * direction, left - length[:, None] * effect
    return found.T


def _moved(places: Places, slopes: Array, wanted: Array) -> tuple[Places, Array]:
    """The places in the box whose outcomes have moved about as wanted, and that move."""

    def again(_: int, carry: tuple) -> tuple:
        now, free, moved = carry
        change = _least_squares(slopes * free.T[..., None], wanted - moved)
        # It goes only as far as the first face, along which the rest then goes on.
        room = jnp.where(change != 0, (jnp.sign(change) - now) / change, jnp.inf)
        share = room.min(1, keepdims=True).clip(max=1)
        hit = room <= 1.001 * share + 1e-6
        after = jnp.where(hit, jnp.sign(change), now + share * change).clip(-1, 1)
        return after, free & ~hit, moved + (slopes * (after - now).T[..., None]).sum(0)

    blocked = (abs(places) == 1) & ((slopes * wanted).sum(2).T * places > 0)
    found = lax.fori_loop(0, 3, again, (places, ~blocked, 0 * wanted))
    return found[0], found[2]


def as_actions(model: Model, places: Places, horizon: int) -> Array:
    """[row, step, ...]"""
    return model.box.at(places.reshape(len(places), horizon, *model.actions.shape[1:]))


def search(
    model: Model, state: Array, key: Array, horizon: int, effort: Effort, std: Array, images: int
) -> Found:
    """For the dynamics without noise, seen through noise of deviations `std`."""
    rows, controls, periods = effort.rows, model.actions[0].size, model.observed_periods
    inputs, fresh = horizon * controls, int(FRESH_SHARE * rows)

    @jax.jit
    def outcomes(places: Places) -> tuple[Array, Array]:
        actions = stored(as_actions(model, places, horizon))
        ends = jax.vmap(lambda sequence: tree.follow(model, state, sequence))(actions)
        seen = rounding.observed(model, ends)
        alive = ~ends.failed & (abs(seen / std) < FARTHEST).all(1)
        return stored((jnp.where(alive[:, None], seen, 0), alive))

    def in_groups(places: Array) -> tuple[Array, Array]:
        """So that the dynamics are compiled for one size."""
        return lax.map(outcomes, places)

    def apart(seen: Array, others: Array) -> Array:
        return wrap(seen - others, turns(periods)) / std

    def spread_out() -> _Crowd:
        places = _random(jax.random.fold_in(key, effort.sweeps), POOL * rows, horizon, controls)
        seen, alive = (
            x.reshape(len(places), *x.shape[2:]) for x in in_groups(places.reshape(POOL, rows, -1))
        )
        # Those on the box's faces are the likelier to lie on the border of what can be reached.
        merit, columns = alive * (0.1 + (abs(places) == 1).mean(1)) ** 2, stored(seen.T)

        def squares_from(row: Array) -> Array:
            offsets = (
                wrap(columns - columns[:, row, None], turns(periods)[..., None]) / std[:, None]
            )
            return merit * sum(x**2 for x in offsets)

        chosen = pruning.farthest_first(squares_from, len(places), rows)[0]
        # Failure is an outcome too, so the last row keeps one that fails.
        chosen = chosen.at[-1].set(jnp.where(alive.all(), chosen[-1], jnp.argmin(alive)))
        return _Crowd(
            places[chosen],
            seen[chosen],
            alive[chosen],
            jnp.zeros(rows),
            0 * seen[:rows],
            jnp.ones(rows),
        )

    def renewed(crowd: _Crowd, key: Array) -> tuple[_Crowd, Array]:
        """With the lightest rows replaced: by random ones, or by others with a few actions so."""
        lightest = lax.top_k(-crowd.weights[:-1], fresh)[1]
        keys = jax.random.split(key, 3)
        parents = crowd.places[jax.random.randint(keys[0], (fresh,), 0, rows)]
        changed = (
            jax.random.uniform(keys[1], parents.shape)
            < np.linspace(1 / inputs, 1, fresh)[:, None] ** 2 + 0.5 / inputs
        )
        children = jnp.where(changed, _random(keys[2], fresh, horizon, controls), parents)
        wanted = crowd.weights.any() & (crowd.weights[lightest] < 0.3 / rows)
        places = crowd.places.at[lightest].set(
            jnp.where(wanted[:, None], children, crowd.places[lightest])
        )
        new = jnp.zeros(rows, bool).at[lightest].set(wanted)
        return crowd._replace(
            places=places,
            weights=crowd.weights * ~new,
            velocity=crowd.velocity * ~new[:, None],
            reach=jnp.where(new, 1, crowd.reach),
        ), new

    def sweep(crowd: _Crowd, key: Array) -> tuple[_Crowd, tuple]:
        crowd, new = renewed(crowd, key)
        nudges = jnp.where(crowd.places > 0, -DIFFERENCE, DIFFERENCE)
        seen, alive = in_groups(crowd.places + np.eye(inputs + 1, inputs, -1)[:, None] * nudges)
        effects = apart(seen[1:], seen[0]) * (alive[1:] / nudges.T)[..., None]

        def move(crowd: _Crowd, _: None) -> tuple[_Crowd, climbing.Slopes]:
            active = crowd.alive | (~crowd.alive.any() & (np.arange(rows) == 0))
            found = climbing.slopes(
                crowd.seen, active, crowd.weights, periods, std, images, effort.plan
            )
            wanted = STEP * found.gradients + MOMENTUM * crowd.velocity
            longest = LONGEST * crowd.reach
            wanted *= (longest / jnp.maximum(jnp.linalg.norm(wanted, axis=1), longest))[:, None]
            places, foreseen = _moved(crowd.places, effects, wanted * crowd.alive[:, None])
            seen, alive = outcomes(places)
            moved = apart(seen, crowd.seen)
            sound = jnp.linalg.norm(moved - foreseen, axis=1) <= 0.3 * longest
            sound &= alive & crowd.alive & ((moved * found.gradients).sum(1) >= 0)
            after = _Crowd(
                jnp.where(sound[:, None], places, crowd.places),
                jnp.where(sound[:, None], seen, crowd.seen),
                crowd.alive,
                found.weights,
                moved * sound[:, None],
                jnp.clip(crowd.reach * jnp.where(sound, 2, 0.4), 1e-3, 1),
            )
            return after, found

        crowd, found = lax.scan(move, crowd._replace(seen=seen[0], alive=alive[0]), length=MOVES)
        # What the fresh rows would add, if each stood for a spot that no row covers.
        excess = jnp.clip(found.excess[0], 0, 3) * new
        unseen = (jnp.expm1(excess) - excess).sum() * jnp.exp(-found.information[0])
        return crowd, (found.information[-1], unseen, found.too_coarse.any())

    crowd, (values, unseen, coarse) = lax.scan(
        sweep, spread_out(), jax.random.split(key, effort.sweeps)
    )
    # What is left to gain is taken to be no more than the last half of the search gained.
    half = effort.sweeps // 2
    missed = 1.5 * jnp.maximum(values[-1] - values[half - 1], 0) + unseen[half:].mean()
    # If the rows are barely enough to hold the value, more would raise it, as measured here.
    spare = rows * jnp.exp(-values[-1])
    missed += 0.12 * jnp.exp(-1.3 * spare) + jnp.maximum(jnp.log(2 / spare), 0)
    return Found(crowd.places, missed, coarse.any())
