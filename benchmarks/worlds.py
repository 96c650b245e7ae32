"""A map of gymnax's FourRooms, beside rollouts, a histogram and textbook Blahut-Arimoto.

The baseline's samples are doubled until its mean error is no greater than the map's, or up to
131,072. It runs one
thread for each core. Needs gymnax.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from common import machine, problems, reference, timed

import jempower as jem
from jempower.runtime.workers import run_chunks

HORIZON = 3
env, params, states, table = problems.four_rooms()
SEQUENCES = np.array(list(itertools.product(range(4), repeat=HORIZON)))


@functools.partial(jax.jit, static_argnums=2)
def by_rollouts(state, key, samples):
    def end(sequence, key):
        after, done = state, env.is_terminated(state, params)
        for action, own in zip(sequence, jax.random.split(key, HORIZON), strict=True):
            new = env.step_env(own, after, action, params)[1]
            after = jax.tree.map(functools.partial(jnp.where, done), after, new)
            done |= env.is_terminated(after, params)
        return after.pos[0] * 13 + after.pos[1]

    def row(one):
        ends = jax.vmap(end, (None, 0))(one[0], jax.random.split(one[1], samples))
        return jnp.bincount(ends, length=169) / samples

    rows = jax.lax.map(row, (SEQUENCES, jax.random.split(key, len(SEQUENCES))))
    entropies = jax.scipy.special.entr(rows).sum(1)

    def update(carry):
        divergences = -entropies - rows @ jnp.log(carry[0] @ rows + 1e-30)
        value, weights = carry[0] @ divergences, carry[0] * jnp.exp(divergences)
        return weights / weights.sum(), value, divergences.max() - value

    first = jnp.full(len(rows), 1 / len(rows)), 0.0, 1.0
    return jax.lax.while_loop(lambda carry: carry[2] > 1e-3, update, first)[1]


def baseline(samples):
    values = np.empty(len(table))

    def work(k, *_):
        values[k] = by_rollouts(jax.tree.map(lambda x: x[k], states), jax.random.key(k), samples)

    run_chunks(work, len(table), 1)
    return values


if __name__ == "__main__":
    print(machine())
    channels = (reference.sequence_channel(table, k, HORIZON) for k in range(len(table)))
    exact = np.array([reference.capacity(x)[0] for x in channels])
    world = jem.Environment.from_gymnax(env, params)
    run = functools.partial(jem.empowerment_map, world, states, HORIZON, progress=False)
    (result, cold), warm = timed(run), min(timed(run)[1] for _ in range(3))
    errors = np.abs(result.value - exact)
    print(
        f"map: cold {cold:.1f} s, warm {warm:.2f} s, mean error {errors.mean():.4f}, worst "
        f"{errors.max():.4f}, {(errors <= result.error).sum()} of {len(exact)} within .error"
    )
    for samples in 2 ** np.arange(13, 18):
        by_rollouts(jax.tree.map(lambda x: x[0], states), jax.random.key(0), int(samples))
        values, seconds = timed(functools.partial(baseline, int(samples)))
        own = np.abs(values - exact)
        print(
            f"{samples:,} rollouts: {seconds:.1f} s, mean error {own.mean():.4f}, worst "
            f"{own.max():.4f}; {seconds / warm:.0f} times the map's time",
            flush=True,
        )
        if own.mean() <= errors.mean():
            break
